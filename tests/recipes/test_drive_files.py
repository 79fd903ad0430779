"""The trajectory, the tracks and the map of a drive without poses."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
import trimesh
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

from recipes import sceneflow
from recipes.models.flow.motions import flow_of, transform
from tests.helpers import call
from tests.recipes.drive_helpers import FREE, scenes, simulated, trajectory, write_sweeps


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("drive")):
        call(sceneflow, *FREE, write_sweeps(x.source for x in simulated()[0]))
    return folder


def test_the_trajectory_is_written_in_kittis_form_and_in_tums(done):
    found, truth, tum = trajectory(done / "out"), simulated()[1], np.loadtxt(done / "out" / "poses.tum")
    assert np.linalg.norm(truth[-1, :3, 3]) > 3
    np.testing.assert_allclose(found, truth, atol=0.04)
    np.testing.assert_allclose(tum[:, :4], np.column_stack([np.arange(10) / 10, found[:, :3, 3]]), atol=1e-9)
    np.testing.assert_allclose(Rotation.from_quat(tum[:, 4:]).as_matrix(), found[:, :3, :3], atol=1e-9)


def test_each_track_has_a_box_around_its_points_and_their_velocity(done):
    table, (pairs, poses) = np.genfromtxt(done / "out" / "tracks.csv", delimiter=",", names=True), simulated()
    found, errors = scenes(done / "out"), []
    for row in table:
        pair, pose = pairs[index := int(row["sweep"])], poses[index]
        rows = found[index]["track_id"] == row["track_id"]
        assert rows.sum() == row["points"] and row["time"] == pytest.approx(index / 10)
        arms = transform(pair.source[rows], pose) - [row[x] for x in "xyz"]
        sides = np.abs(Rotation.from_euler("z", -row["yaw"]).apply(arms)).max(axis=0)
        np.testing.assert_allclose(2 * sides[:2], [row["length"], row["width"]], atol=0.15)
        own = (pair.flow - flow_of(pair.source, pair.ego_motion))[rows] @ poses[index + 1, :3, :3].T
        errors.append(np.linalg.norm(10 * np.median(own, axis=0) - [row[f"v{x}"] for x in "xyz"]))
    assert np.hypot(table["vx"], table["vy"]).max() > 3 and np.median(errors) < 0.3
    assert np.bincount(table["track_id"].astype(int)).max() == 9


def test_the_map_has_the_still_world_and_no_trails(done):
    world = cKDTree(trimesh.load(done / "out" / "map.ply").vertices)
    pairs, poses = simulated()
    points = np.vstack([transform(pair.source, pose) for pair, pose in zip(pairs[:-1], poses, strict=False)])
    moving, ground = (np.concatenate([getattr(pair, name) for pair in pairs[:-1]]) for name in ("moving", "ground"))
    is_mapped, near = world.query(points)[0] < 0.2, np.linalg.norm(points, axis=1) < 30
    assert is_mapped[near & ~moving].mean() > 0.97 and is_mapped[near & moving & ~ground].mean() < 0.05


@pytest.mark.slow
def test_the_report_plays_the_drive_and_can_be_paused_and_stepped(done, visit):
    page = visit(Path(done, "run", "report.html"))
    page.locator(".player output", has_not_text="000000").wait_for()  # It starts by itself.
    page.click("text=Pause")
    page.locator(".player input").fill("4")
    for button, name in (("Next", "000005"), ("Back", "000004"), ("Back", "000003")):
        page.click(f"button:text('{button}')")
        page.wait_for_timeout(150)
        assert page.inner_text(".player output") == name
        assert page.locator("[data-frame]:not([display])").get_attribute("data-frame") == name
    assert page.locator("[data-frame='000003'] .box").count() and "still world" in page.inner_text(".legend")
