import numpy as np
import pytest
from scipy.spatial import cKDTree

from recipes.models.flow.motions import flow_of
from recipes.synthetic.lidar import SENSORS, Drive
from recipes.synthetic.rays import cast
from recipes.synthetic.streets import CAR, Part, new_street


def test_a_ray_meets_the_nearest_of_a_box_a_ball_and_the_road():
    parts = np.array([Part(0, 1, 20, 9, 9, 1), Part(0, 1, 10, 1, 1, 1, 1), Part(8, 1, 0, 1, 1, 1)])
    aims = np.array([[0, 0, 1], [0.6, 0, 10], [0.28, 0, 0.96], [0, -0.6, -0.8], [0, 0.6, -0.8], [1, 0, 0]])
    rays = (aims / np.linalg.norm(aims, axis=1, keepdims=True))[:, None]
    velocities = np.array([[0, 0, 0], [0, 0, 0], [2.0, 0, 0]])  # The last is met a quarter of a sweep later.
    distances, met = cast(np.array([0.0, 1, 0]), rays, np.full(6, 0.25), parts, np.zeros(3), velocities, 0)
    along = 10 * rays[1, 0, 2]
    np.testing.assert_allclose(distances[:, 0], [9, along - (along**2 - 99) ** 0.5, 19 / 0.96, 1 / 0.6, np.inf, 7.5])
    assert met[:, 0].tolist() == [1, 1, 0, -1, -1, 2]


def test_a_sweep_lies_on_its_sensors_rings_and_is_the_same_every_time():
    points = Drive(0, "beams16").sweep(1).points
    elevations = np.degrees(np.arctan2(points[:, 1], np.hypot(points[:, 0], points[:, 2])))
    assert np.abs(elevations[:, None] - SENSORS["beams16"].elevations).min(axis=1).max() < 0.3
    np.testing.assert_array_equal(Drive(0, "beams16").sweep(1).points, points)


@pytest.mark.parametrize("sensor", ["beams32", "twin32"])
def test_the_labels_lay_what_moves_on_the_next_sweep(sensor):
    pair = Drive(1, sensor).pair()
    own = np.linalg.norm(pair.flow - (rigid := flow_of(pair.source, pair.ego_motion)), axis=1)
    assert own[pair.classes == 0].max() < 1e-4 and np.array_equal(pair.moving, own >= 0.05)
    fast, tree = (own > 0.5) & ~pair.ground, cKDTree(pair.target)
    labelled, unmoved = (tree.query((pair.source + flow)[fast])[0] for flow in (pair.flow, rigid))
    assert labelled.mean() < 0.15 and (labelled > 0.3).mean() < (unmoved > 0.3).mean() / 2


def test_cars_go_every_way_and_turn():
    streets = [new_street(np.random.default_rng(seed)) for seed in range(8)]
    _, _, headings, speeds, turns = np.vstack([x.courses[x.classes == CAR] for x in streets]).T
    assert np.bincount((headings[speeds > 0] % (2 * np.pi) // (np.pi / 3)).astype(int), minlength=6).min() > 0
    assert turns.min() < -np.radians(3) and turns.max() > np.radians(3)
