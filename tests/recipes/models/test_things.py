"""The solver on scenes that are built here by hand. Up is +y, and the sensor stands still at the origin."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from recipes.data.sweeps.toy_streets import toy_street
from recipes.models.flow import label_free
from recipes.models.flow.alignment import Registration
from recipes.models.flow.label_free import LabelFreeSpec
from recipes.models.flow.motions import flow_of, homogeneous
from recipes.models.flow.scene import Scene

CAR, WALKER, PLACE = np.array([0.9, 0.7, 2.2]), np.array([0.25, 0.8, 0.2]), np.array([5.0, -0.8, 9])


def box(random, halves, count=1500):
    """Points on the upright sides."""
    points, sides = random.uniform(-1, 1, (count, 3)), 2 * (random.random(count) < halves[0] / halves[::2].sum())
    points[np.arange(count), sides] = random.choice([-1, 1], count)
    return points * halves + random.normal(0, 0.01, (count, 3))


def solved(source, target, known=None, guess=None):
    source, target = source.astype(np.float32), target.astype(np.float32)
    registration = Registration.between(source, target, False, np.eye(4) if known is None else known, refine=False)
    flow = label_free.solve(source, target, LabelFreeSpec(), registration=registration, guess=guess)
    return flow, Scene.of(registration, flow)


def moved(points, heading, distance, degrees=0):
    turn = Rotation.from_euler("y", degrees, degrees=True)
    return PLACE + turn.apply(points) + distance * np.array([np.sin(heading), 0, np.cos(heading)])


@settings(max_examples=12)
@given(st.floats(0, 6.28), st.floats(0.2, 3), st.floats(-6, 6))
def test_a_car_is_followed_whichever_way_it_goes_and_turns(heading, distance, degrees):
    first, second = (box(np.random.default_rng(seed), CAR) for seed in (0, 1))
    flow = solved(PLACE + first, moved(second, heading, distance, degrees))[0]
    assert np.linalg.norm(PLACE + first + flow - moved(first, heading, distance, degrees), axis=1).mean() < 0.025


@pytest.mark.parametrize("seed", range(3))
def test_both_images_of_a_fast_thing_go_its_whole_way(seed):
    random, step = np.random.default_rng(seed), np.array([0, 0, 2.0])
    images = [PLACE + box(random, np.array([1.2, 0.7, 0.02]), 400) + k * step / 2 for k in range(4)]
    flow = solved(np.vstack(images[:2]), np.vstack(images[2:]))[0]
    assert np.linalg.norm(flow - step, axis=1).mean() < 0.05


def test_a_guess_is_made_rigid_and_fitted_and_is_dropped_where_nothing_moved():
    random, aside = np.random.default_rng(0), np.array([-9, 0, 0])
    source = np.vstack([PLACE + box(random, CAR), PLACE + aside + box(random, CAR)])
    target = np.vstack([moved(box(random, CAR), 1, 2.5), PLACE + aside + box(random, CAR)])
    truth = moved(np.zeros(3), 1, 2.5) - PLACE
    guess = truth + np.array([0.15, 0, -0.1]) + random.normal(0, 0.2, source.shape)
    flow = solved(source, target, guess=guess)[0]
    assert np.abs(flow[:1500] - truth).max() < 0.04 and not flow[1500:].any()
    assert np.linalg.norm(solved(source, target, guess=0 * guess)[0][:1500] - truth, axis=1).min() > 1


def test_the_scene_numbers_what_moves_by_size_and_gives_the_rest_the_motion_of_the_poses():
    random, poses = np.random.default_rng(0), homogeneous(Rotation.from_euler("y", 0.03).as_matrix(), [0, 0, -1])
    things = [
        (WALKER, 300, [-8, 0, 0], [0.15, 0, 0]),
        (CAR, 1500, [0, 0, 0], [0, 0, 1]),
        (CAR, 900, [0, 0, -18], [0] * 3),
    ]
    source = np.vstack([PLACE + at + box(random, size, count) for size, count, at, _ in things])
    target = np.vstack([PLACE + at + step + box(random, size, count) for size, count, at, step in things])
    flow, scene = solved(source, target + flow_of(target, poses), poses)
    assert scene.object_id.tolist() == [1] * 300 + [0] * 1500 + [-1] * 900
    assert np.array_equal(scene.moving, scene.object_id >= 0) and not scene.residual_flow[1800:].any()
    np.testing.assert_allclose(flow[1800:], flow_of(source[1800:], poses), atol=1e-5)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_sweep_that_is_bent_by_the_sensors_sway_does_not_set_the_street_moving(seed):
    street = toy_street(seed, beams=32, columns=700, length=24, ground=True)
    street = replace(street, target=street.source).rows(*[~street.moving] * 2)
    x, _, z = street.target.T
    bent = Rotation.from_rotvec(np.outer(0.01 * np.sin(2 * np.arctan2(x, z) + 1), [0, 1, 0])).apply(street.target)
    registration = Registration.between(street.source, bent, True, None)
    flow = label_free.solve(street.source, bent, LabelFreeSpec(), registration=registration)
    assert Scene.of(registration, flow).moving.mean() < 0.005
