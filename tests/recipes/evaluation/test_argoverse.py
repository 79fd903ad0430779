from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from recipes.data.sweeps.pairs import TO_MODEL_AXES
from recipes.evaluation import argoverse
from recipes.models.flow.motions import flow_of, homogeneous
from recipes.models.flow.pair import Pair

OF_THE_PACKAGES = {
    "threeway_epe": 0.13108429,
    "threeway_background_static": 0.00758665,
    "threeway_foreground_static": 0.11936242,
    "threeway_foreground_dynamic": 0.2663038,
    "bucketed_static": 0.10922583,
    "bucketed_dynamic": 0.45445449,
    "bucketed_car": 0.48209703,
    "bucketed_other_vehicles": 0.42167422,
    "bucketed_pedestrian": 0.48479543,
    "bucketed_wheeled_vru": 0.42925127,
}
"""What av2 0.3.6 (`compute_metrics`, `results_to_dict`) and bucketed-scene-flow-eval 2.0.25 give for `made_up`."""


def made_up(seed):
    """A pair with z up and every class, speed and range; and a prediction for it."""
    random, count = np.random.RandomState(seed), 3000 * (1 + seed)
    source = random.uniform([-60, -60, 0], [60, 60, 3], (count, 3))
    classes = random.randint(31, size=count) * (random.rand(count) < 0.6)
    own = random.randn(count, 3) * [1, 1, 0.05] * (random.rand(count) ** 3 * (classes > 0))[:, None] * 1.5
    ego_motion = homogeneous(Rotation.from_euler("z", 0.02 * seed).as_matrix(), [-0.9, 0.1, 0])
    flow, moving = flow_of(source, ego_motion) + own, np.linalg.norm(own, axis=1) >= 0.05
    pair = Pair(source, source, flow, moving, ego_motion=ego_motion, classes=classes, ground=source[:, 2] < 0.5)
    return pair, flow - 0.3 * own + random.randn(count, 3) * 0.002 * (1 + classes[:, None]) * (1 + seed)


def scores_of(cases):
    axes = TO_MODEL_AXES["z"]
    return argoverse.scores([argoverse.tally(pair.turned(axes), flow @ axes.T, 0 * flow) for pair, flow in cases])


@pytest.mark.parametrize("posed", [True, False])
def test_the_scores_are_those_of_argoverses_own_packages(posed):
    cases = [(pair if posed else replace(pair, ego_motion=None), flow) for pair, flow in map(made_up, range(3))]
    found = {name: x for name, x in scores_of(cases).items() if not name.endswith(("_icp", "_zero"))}
    assert found == pytest.approx(OF_THE_PACKAGES, rel=1e-5)


def test_the_sensors_motion_alone_leaves_all_of_each_speed_as_error():
    pair, _ = made_up(1)
    assert scores_of([(pair, flow_of(pair.source, pair.ego_motion))])["bucketed_dynamic"] == pytest.approx(1, abs=1e-4)


def test_without_classes_or_without_moving_points_no_such_score_is_made_up():
    pair, flow = made_up(0)
    assert argoverse.tally(replace(pair, classes=None), flow, flow) is None
    still = pair.classes == 0
    assert {"threeway_epe", "bucketed_dynamic"}.isdisjoint(scores_of([(pair.rows(still, still), flow[still])]))
