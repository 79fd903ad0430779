"""Sweeps that are not of a level street from a car's roof, and drives with faults in them."""

from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from recipes import sceneflow
from recipes.io.clouds import read_rows
from recipes.models.flow.motions import transform
from tests.helpers import ROOT, attempt, call, failure, refusal, results
from tests.recipes.drive_helpers import FREE, flows, mean_error, scenes, simulated, trajectory, write_sweeps

INPUTS = ROOT / "tests" / "inputs" / "sweeps"


def assert_as_good_as_level(truth, to_file=None):
    (flow,), (scene,), moving = flows(), scenes(), truth["moving"]
    flow = flow if to_file is None else flow @ np.linalg.inv(to_file).T
    assert mean_error(flow, truth["flow"], ~moving) < 0.007 and mean_error(flow, truth["flow"], moving) < 0.03
    assert scene["moving"][moving].mean() > 0.97 and scene["ground"][truth["ground"]].mean() > 0.98


@pytest.mark.many_cases
@pytest.mark.parametrize("name", ["tilted", "upside-down", "map-coordinates"])
def test_the_frame_is_found_from_the_sweeps(name):
    call(sceneflow, *FREE, INPUTS / name / "sweeps")
    assert_as_good_as_level(np.load(INPUTS / name / "truth.npz"))


def test_a_cameras_axes_are_found_and_feet_are_refused_until_they_are_named():
    to_file = np.array([[0, -1, 0], [0, 0, -1], [1, 0, 0]]) / 0.3048
    write_sweeps(read_rows(x) @ to_file.T for x in sorted((INPUTS / "tilted" / "sweeps").iterdir()))
    assert "metres_per_unit=0.3048" in refusal(sceneflow, *FREE, "sweeps") and not Path("out").exists()
    call(sceneflow, *FREE, "sweeps", metres_per_unit=0.3048)
    assert_as_good_as_level(np.load(INPUTS / "tilted" / "truth.npz"), to_file)


def test_the_sensors_own_vehicle_rides_with_it():
    call(sceneflow, *FREE, INPUTS / "own-vehicle" / "sweeps")
    (flow,), (scene,), truth = flows(), scenes(), np.load(INPUTS / "own-vehicle" / "truth.npz")
    assert mean_error(flow, 0, truth["own"]) < 0.01 and scene["ground"][truth["own"]].mean() < 0.01
    assert mean_error(flow, truth["flow"], ~truth["own"] & ~truth["moving"]) < 0.01


def test_a_tunnel_names_the_direction_that_it_leaves_free_and_takes_its_poses():
    folder, truth = INPUTS / "tunnel", np.load(INPUTS / "tunnel" / "truth.npz")
    assert "1.0, 0.0, 0.0], as in a tunnel" in failure(sceneflow, *FREE, folder / "sweeps")
    assert not scenes()[0]["valid"]
    call(sceneflow, *FREE, folder / "sweeps", poses=folder / "true_poses.txt")
    assert mean_error(flows()[0], truth["flow"], ~truth["moving"]) < 0.05 and scenes()[0]["valid"]


@pytest.mark.many_cases
@pytest.mark.parametrize("fault", ["few points", "no points", "empty file", "far away"])
def test_a_drive_goes_on_past_a_bad_sweep_and_marks_its_pairs(fault):
    pairs, poses = simulated()
    bad = write_sweeps(x.source for x in pairs[:6]) / "000002.npy"
    spoilt = {"few points": pairs[2].source[:20], "no points": np.zeros((0, 3)), "far away": pairs[2].source + 5e6}
    np.save(bad, spoilt[fault]) if fault in spoilt else bad.write_bytes(b"")
    assert "000002.npy" in failure(sceneflow, *FREE, "sweeps")
    assert [*results("run")["failed"]] == ["000001", "000002"]
    assert [bool(x["valid"]) for x in scenes()] == [True, False, False, True, True]
    np.testing.assert_allclose(trajectory(), poses[:6], atol=0.05)
    assert mean_error(flows()[3], pairs[3].flow, ~pairs[3].moving) < 0.02


def test_a_missing_number_is_marked_and_its_pair_spans_both_steps():
    pairs, poses = simulated()
    (write_sweeps(x.source for x in pairs[:6]) / "000002.npy").unlink()
    assert "000001: a sweep is missing" in failure(sceneflow, *FREE, "sweeps")
    np.testing.assert_allclose([x["seconds"] for x in scenes()], [0.1, 0.2, 0.1, 0.1])
    np.testing.assert_allclose(trajectory(), poses[[0, 1, 3, 4, 5]], atol=0.04)


def test_a_drive_in_a_maps_coordinates_has_flow_only_where_objects_move():
    (pairs, poses), offset = simulated(), np.array([441547.5, 5121946.5, 345])
    write_sweeps(transform(x.source.astype(float), pose) + offset for x, pose in zip(pairs[:5], poses, strict=False))
    call(sceneflow, *FREE, "sweeps")
    for flow, scene, pair in zip(flows(), scenes(), pairs, strict=False):
        assert mean_error(flow, 0, ~pair.moving) < 0.003 and scene["moving"][pair.moving].mean() > 0.8


def test_a_sensor_that_is_carried_by_hand_is_levelled_anew_in_each_sweep():
    pairs, poses = simulated()
    turns = Rotation.from_rotvec(np.outer(np.arange(5), [0.05, -0.06, 0.03]) + np.array([0, 0.4, 0])).as_matrix()
    call(sceneflow, *FREE, write_sweeps(x.source @ turn for x, turn in zip(pairs, turns, strict=False)))
    np.testing.assert_allclose(trajectory()[:, :3, 3], poses[:5, :3, 3] @ turns[0], atol=0.04)
    for scene, pair in zip(scenes(), pairs, strict=False):
        assert (scene["moving"] & pair.moving).sum() > 0.8 * (scene["moving"] | pair.moving).sum()


def test_the_trajectory_that_was_written_beside_the_sweeps_is_not_taken_for_their_poses_or_a_sweep():
    write_sweeps((x.source for x in simulated()[0][:3]), "drive/velodyne")
    Path("drive/calib.txt").write_text("Tr: 0 -1 0 0 0 0 -1 0 1 0 0 0")
    call(sceneflow, *FREE, "drive/velodyne", "--output", "drive")
    first = trajectory("drive")
    assert "motion from" not in call(sceneflow, *FREE, "drive/velodyne", "--output", "drive")
    np.testing.assert_array_equal(trajectory("drive"), first)


def in_a_corridor(places, ends, beams):
    """Sweeps from these places along x, 1.2 m over the floor. `ends` are of all sweeps, or of each."""
    random, (up, around) = np.random.default_rng(0), np.meshgrid(np.radians(beams), np.arange(900) * np.pi / 450)
    rays = np.stack([np.cos(up) * np.cos(around), np.cos(up) * np.sin(around), np.sin(up)], -1).reshape(-1, 3) + 1e-12
    for behind, ahead in np.array(ends) - places[:, None]:
        ranges = (np.array([[behind, -1, -1.2], [ahead, 1.2, 1.4]])[:, None] / rays).max(axis=0).min(axis=1)
        yield (rays * random.normal(ranges, 0.01)[:, None])[ranges < 40]


@pytest.mark.parametrize("count", [2, 5])
def test_a_corridors_walls_are_not_its_ground_and_do_not_go_along_with_the_sensor(count):
    call(sceneflow, *FREE, write_sweeps(in_a_corridor(np.arange(count) / 10, (-15, 20), np.linspace(-22, 22, 32))))
    for scene, file in zip(scenes(), sorted(Path("sweeps").iterdir()), strict=False):
        assert scene["moving"].mean() < 0.001 and np.mean(np.load(file)[scene["ground"], 2] < -0.9) > 0.98
        np.testing.assert_allclose(scene["ego_motion"][:3, 3], [-0.1, 0, 0], atol=0.02)


@pytest.mark.parametrize("beams", [np.linspace(-15, 15, 16), np.linspace(-22, 22, 64)])
def test_the_sensor_is_not_said_to_stand_in_a_corridor_without_ends(beams):
    failure(sceneflow, *FREE, write_sweeps(in_a_corridor(np.arange(6) / 10, (-100, 100), beams)))
    assert not any(x["valid"] for x in scenes())


def test_the_drift_of_a_bare_stretch_does_not_land_in_a_pair_that_is_valid():
    steps, ends = np.array([0.3, 0.3, 0.4, 0.5, 0.6, 0.6, 0.6]), [(-15, 20)] * 3 + [(-99, 99)] * 2 + [(-15, 20)] * 3
    clouds = in_a_corridor(np.append(0, steps.cumsum()), ends, np.linspace(-22, 22, 32))
    failure(sceneflow, *FREE, write_sweeps(clouds))
    valid, found = (np.array([x[name] for x in scenes()]) for name in ("valid", "ego_motion"))
    assert valid[[0, -1]].all()
    np.testing.assert_allclose(found[valid, 0, 3], -steps[valid], atol=0.03)


def test_a_first_sweep_of_part_of_a_turn_does_not_spoil_the_next_pairs():
    pairs, _ = simulated()
    first = pairs[0].source[np.abs(np.arctan2(*pairs[0].source.T[1::-1]) + 1.6) < 0.3]
    attempt(sceneflow, *FREE, write_sweeps([first, *(x.source for x in pairs[1:5])]))
    for scene, pair in zip(scenes()[1:], pairs[1:], strict=False):
        assert scene["valid"] and np.abs(scene["ego_motion"] - pair.ego_motion).max() < 0.02


def test_a_sweep_that_was_recorded_twice_is_marked():
    clouds = [simulated()[0][k].source for k in (0, 1, 2, 2, 4, 5)]
    assert "000002: the next sweep is a copy of it" in failure(sceneflow, *FREE, write_sweeps(clouds))


def test_another_drives_trajectory_and_map_make_way_with_its_flows():
    clouds = [x.source for x in simulated()[0]]
    call(sceneflow, *FREE, write_sweeps(clouds[:3], "first"))
    call(sceneflow, *FREE, write_sweeps(clouds[4:6], "second"))
    assert sorted(x.name for x in Path("out").iterdir() if "old" not in x.name) == ["000000.npy", "000000.scene.npz"]
    assert Path("out/poses.txt.old-1").is_file()
