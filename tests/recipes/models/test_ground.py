"""The ground of a sweep, and the frame that it gives."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from recipes.models.flow.ground import GROUND_THICKNESS, heights_above_ground
from recipes.models.flow.levelling import Level
from recipes.synthetic.lidar import SENSORS, Drive
from recipes.synthetic.toy_streets import SENSOR_HEIGHT, toy_street

STREET = toy_street(11, beams=32, columns=700, length=24, ground=True).source
HEIGHTS = STREET[:, 1] + SENSOR_HEIGHT


def echoes(kind):
    random = np.random.default_rng(0)
    if kind == "scattered":
        return random.uniform([-6, -4, -15], [6, -2.3, 15], (20, 3))
    if kind == "a car mirrored in a puddle":
        return random.uniform([-1, -3.2, 6], [1, -2.2, 8], (200, 3))
    return np.array([[0.5, -5, 6]])


@pytest.mark.parametrize("kind", ["one", "scattered", "a car mirrored in a puddle"])
@pytest.mark.parametrize("slope", [0, 0.06])
def test_the_ground_is_found_on_a_slope_and_despite_echoes_below_it(kind, slope):
    points = np.vstack([STREET, echoes(kind)])
    found = heights_above_ground(points + np.outer(slope * points[:, 2], [0, 1, 0]))[: len(STREET)] <= GROUND_THICKNESS
    assert found[HEIGHTS < 0.03].mean() > 0.99 and found[HEIGHTS > 0.6].mean() < 0.01


@pytest.fixture(scope="module", params=["beams16", "beams32"])
def sweep(request):
    return Drive(1, request.param).sweep(0).points, SENSORS[request.param].frame_height


@given(st.integers(0, 999), st.sampled_from([1, 1 / 0.3048, 1000]))
def test_up_and_the_sensors_height_are_found_however_it_is_mounted_and_in_any_unit(sweep, seed, unit):
    turn = Rotation.random(random_state=seed)
    level = Level.of(unit * turn.apply(sweep[0]), has_ground=True)
    assert (level.frame[:3, :3] @ turn.apply([0, 1, 0]))[1] > np.cos(np.radians(4))
    assert level.height / unit == pytest.approx(sweep[1], abs=0.15)


def test_a_cloud_whose_ground_was_taken_out_is_not_laid_on_a_wall():
    np.testing.assert_allclose(Level.of(STREET[HEIGHTS > 0.3], has_ground=True).frame[:3, :3], np.eye(3), atol=0.05)
