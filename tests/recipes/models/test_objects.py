"""The solver on scenes that are built here by hand. Up is +y, and the sensor stands still at the origin."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from recipes.models.flow import label_free
from recipes.models.flow.alignment import Registration
from recipes.models.flow.drive import follow
from recipes.models.flow.levelling import Level
from recipes.models.flow.motions import flow_of, homogeneous, transform
from recipes.models.flow.objects import LabelFreeSpec
from recipes.models.flow.placing import Scan
from recipes.synthetic.toy_streets import toy_street

CAR, WALKER, PLACE = np.array([0.9, 0.7, 2.2]), np.array([0.25, 0.8, 0.2]), np.array([5.0, -0.8, 9])
STILL = np.eye(4)


def box(random, halves, count=1500):
    """Points on the upright sides."""
    points, sides = random.uniform(-1, 1, (count, 3)), 2 * (random.random(count) < halves[0] / halves[::2].sum())
    points[np.arange(count), sides] = random.choice([-1, 1], count)
    return points * halves + random.normal(0, 0.01, (count, 3))


def solved(source, target, has_ground=False, poses=(None, None)):
    scans = [Scan(source, 0, pose=poses[0]), Scan(target, 0.1, pose=poses[1])]
    return next(follow(lambda _: iter(scans), Level.of(source, has_ground), LabelFreeSpec()))


def among_houses(source, target, motion=STILL):
    """The flow and the scene of some objects, whose poses are known. The houses follow them in the scene's rows."""
    first, second = (np.vstack([x, houses(np.random.default_rng(k))]) for k, x in enumerate([source, target]))
    outcome = solved(first, transform(second, motion), poses=(motion, STILL))
    return outcome.flow[: len(source)], outcome.scene


def houses(random):
    return np.vstack([box(random, np.array([3, 2.5, 3])) + np.array([x, 1, z]) for x in (-22, 22) for z in (-20, 20)])


def moved(points, heading, distance, degrees=0):
    turn = Rotation.from_euler("y", degrees, degrees=True)
    return PLACE + turn.apply(points) + distance * np.array([np.sin(heading), 0, np.cos(heading)])


@settings(max_examples=12)
@given(st.floats(0, 6.28), st.floats(0.2, 3), st.floats(-6, 6))
def test_a_car_is_followed_whichever_way_it_goes_and_turns(heading, distance, degrees):
    first, second = (box(np.random.default_rng(seed), CAR) for seed in (0, 1))
    flow = among_houses(PLACE + first, moved(second, heading, distance, degrees))[0]
    assert np.linalg.norm(PLACE + first + flow - moved(first, heading, distance, degrees), axis=1).mean() < 0.025


@pytest.mark.parametrize("seed", range(3))
def test_both_images_of_a_fast_object_go_its_whole_way(seed):
    random, step = np.random.default_rng(seed), np.array([0, 0, 2.0])
    images = [PLACE + box(random, np.array([1.2, 0.7, 0.02]), 400) + k * step / 2 for k in range(4)]
    flow = among_houses(np.vstack(images[:2]), np.vstack(images[2:]))[0]
    assert np.linalg.norm(flow - step, axis=1).mean() < 0.05


def test_a_guess_is_made_rigid_and_fitted_and_is_dropped_where_nothing_moved():
    random, aside = np.random.default_rng(0), np.array([-9, 0, 0])
    source = np.vstack([PLACE + box(random, CAR), PLACE + aside + box(random, CAR)])
    target = np.vstack([moved(box(random, CAR), 1, 2.5), PLACE + aside + box(random, CAR)])
    truth = moved(np.zeros(3), 1, 2.5) - PLACE
    guess = truth + np.array([0.15, 0, -0.1]) + random.normal(0, 0.2, source.shape)
    still = Registration.between(source, target, False, STILL, refine=False)
    flow, unguessed = (label_free.pseudo_labels(still, target, False, x, LabelFreeSpec()) for x in (guess, 0 * guess))
    assert np.abs(flow[:1500] - truth).max() < 0.04 and not flow[1500:].any()
    assert np.linalg.norm(unguessed[:1500] - truth, axis=1).min() > 1


def test_the_scene_numbers_what_moves_by_size_and_gives_the_rest_the_motion_of_the_poses():
    random, poses = np.random.default_rng(0), homogeneous(Rotation.from_euler("y", 0.03).as_matrix(), [0, 0, -1])
    objects = [
        (WALKER, 300, [-8, 0, 0], [0.15, 0, 0]),
        (CAR, 1500, [0, 0, 0], [0, 0, 1]),
        (CAR, 900, [0, 0, -18], [0] * 3),
    ]
    source = np.vstack([PLACE + at + box(random, size, count) for size, count, at, _ in objects])
    target = np.vstack([PLACE + at + step + box(random, size, count) for size, count, at, step in objects])
    flow, scene = among_houses(source, target, poses)
    assert scene.object_id[:2700].tolist() == [1] * 300 + [0] * 1500 + [-1] * 900
    assert np.array_equal(scene.moving, scene.object_id >= 0) and not scene.residual_flow[1800:].any()
    np.testing.assert_allclose(flow[1800:], flow_of(source[1800:], poses), atol=1e-5)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_sweep_that_is_bent_by_the_sensors_sway_does_not_set_the_street_moving(seed):
    street = toy_street(seed, beams=32, columns=700, length=24, ground=True)
    street = replace(street, target=street.source).rows(*[~street.moving] * 2)
    x, _, z = street.target.T
    bent = Rotation.from_rotvec(np.outer(0.01 * np.sin(2 * np.arctan2(x, z) + 1), [0, 1, 0])).apply(street.target)
    assert solved(street.source, bent, has_ground=True).scene.moving.mean() < 0.005


def driven(places, hidden=()):
    """Outcomes for cars at [T, cars, 3] places. The first car is not in the `hidden` sweeps."""
    scans, random = [], np.random.default_rng(0)
    for k, cars in enumerate(places):
        points = [at + box(random, CAR, 700) for at in cars[k in hidden :]]
        scans.append(Scan(np.vstack([*points, houses(random)]), k / 10, pose=STILL))
    return list(follow(lambda _: iter(scans), Level.of(scans[0].points, False), LabelFreeSpec()))


def test_a_car_keeps_its_track_while_it_waits_and_while_it_is_hidden():
    steps = np.array([0.4] * 4 + [0.3, 0.2, 0.1] + [0] * 4 + [0.1, 0.2, 0.3] + [0.4] * 7)
    outcomes = driven(PLACE + np.outer(np.append(0, steps.cumsum()), [0, 0, 1])[:, None], hidden=(16, 17))
    seen = [k for k in range(len(steps)) if k not in (16, 17)]
    assert {np.median(outcomes[k].scene.track_id[:700]) for k in seen} == {0}
    assert not outcomes[8].scene.moving.any() and (outcomes[8].scene.object_id < 0).all()
    errors = [np.abs(outcomes[k].flow[:700] - [0, 0, steps[k]]).max() for k in seen if k != 15]
    assert np.median(errors) < 0.02 and max(errors) < 0.11


def test_a_car_that_overtakes_another_keeps_its_own_speed_and_track():
    steps, starts = np.array([[0, 0, 0.6], [0, 0, 1.2]]), PLACE + np.array([[0, 0, -10], [2.7, 0, -18]])
    for outcome in driven(starts + np.arange(15)[:, None, None] * steps):
        assert np.abs(outcome.flow[:1400].reshape(2, 700, 3) - steps[:, None]).max() < 0.06
        assert np.median(outcome.scene.track_id[:700]) != np.median(outcome.scene.track_id[700:1400])
