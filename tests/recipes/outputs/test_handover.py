"""Splats as SPZ and as a page."""

import gzip
import shutil
import struct
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from recipes import splats
from recipes.io.spz import write_spz
from recipes.legacy.splats import read_checkpoint
from recipes.models.radiance.rendering import Scene
from recipes.models.splats.editing import moved, seen_by
from recipes.models.splats.formulas import Gaussians
from recipes.models.splats.model import Splats, balls
from recipes.models.splats.plain import arms
from recipes.outputs.handover import Handover
from recipes.outputs.upright import level_up
from tests.helpers import call, refusal
from tests.recipes.outputs import test_viewer as viewer
from tests.recipes.outputs.test_viewer import page  # noqa: F401

SCENE = Scene(1, 9e3, viewer.PLACE.tolist(), [1e3] * 3, True, [40, 30], [1, 1], origin=viewer.PLACE.tolist())
CAMERAS = [viewer.camera_at(x) for x in (-0.8, 0.1, 0.9)]


def scattered(count, degree, size):
    random = torch.Generator().manual_seed(0)
    values = [torch.randn(rows, count, generator=random) for rows in (3, 3, 4, 1, 3, 3 * (degree + 1) ** 2 - 3)]
    return Gaussians(
        0.4 * size * values[0], 0.5 * values[1] + np.log(size / 12), *values[2:4], 0.5 * values[4], 0.2 * values[5]
    )


def three_balls(*others):
    """The viewer's, and more at other places."""
    places = torch.tensor(np.repeat(np.vstack([viewer.BALLS - viewer.PLACE, *others]), 4, axis=0)).float()
    colors = torch.eye(3).repeat(3, 1).repeat_interleave(4, dim=0)[: len(places)]
    return Splats(SCENE, balls(places, torch.full([len(places)], 75.0), colors, torch.full([len(places)], 0.6), 0))


@settings(max_examples=8)
@given(st.integers(0, 3), st.tuples(*[st.floats(-180, 180)] * 3))
def test_a_camera_that_is_moved_along_sees_the_same_picture(degree, turn):
    model = Splats(SCENE, scattered(60, degree, 1e3))
    handed = Handover.of(model, CAMERAS, turn, None)
    there = Splats(replace(SCENE, near=1e-3, origin=[0.0] * 3), handed.splats)
    assert handed.frame.scale == 1e-3
    torch.testing.assert_close(there(handed.frame.camera(CAMERAS[1])).color, model(CAMERAS[1]).color, atol=0.02, rtol=0)


def test_it_is_upright_faces_its_cameras_and_lacks_what_they_did_not_see_or_what_is_cropped():
    behind, beyond = (x * (CAMERAS[1].position - viewer.PLACE) for x in (3, -1))
    model = three_balls(behind, np.add(beyond, [1500, 0, 0]))
    handed = Handover.of(model, CAMERAS, (0, 0, 0), None)
    middle = handed.frame.camera(CAMERAS[1])
    assert handed.splats.positions.shape[1] == 16 and handed.splats.positions[1, 0] == pytest.approx(0.6, abs=1e-3)
    assert middle.position[2] > 10 * abs(middle.position[0])
    assert Handover.of(model, CAMERAS, (0, 0, 0), 1.5).splats.positions.shape[1] == 12
    assert Handover.of(model, CAMERAS, (0, 0, 90), None).splats.positions[0, 0] == pytest.approx(-0.6, abs=1e-3)


def test_a_blob_of_which_the_photos_show_only_a_fringe_is_dropped():
    model = three_balls([0, 0, 0], [0, 0, 0])
    model.scales.data[:, 12:] = np.log(400)
    camera = CAMERAS[1]
    beside = (
        camera.position + 4e3 * camera.forward + (4e3 * camera.cx / camera.fx + 1300) * camera.camera_to_world[:, 0]
    )
    model.positions.data[:, 16:] = torch.tensor(beside - viewer.PLACE)[:, None]
    assert seen_by(model, [camera]).tolist()[12:] == [True] * 4 + [False] * 4
    assert torch.autograd.grad(model(camera).color.sum(), model.opacities)[0][0, 16] != 0


@settings(max_examples=5)
@given(st.floats(-7, 7), st.floats(-7, 7))
def test_a_floor_is_levelled_and_a_bush_is_not_taken_for_one(roll, pitch):
    random, up = np.random.default_rng(0), np.array([0.0, 0, 1])
    bush = random.normal(0, 0.4, (2000, 3))
    floor = random.uniform(-1, 1, (600, 3)) * [1, 1, 0.003] - up
    tilt = Rotation.from_euler("xy", [roll, pitch], degrees=True)
    assert level_up(tilt.apply(np.vstack([bush, floor])), up, 1) @ tilt.apply(up) > np.cos(np.radians(0.2))
    assert level_up(tilt.apply(bush), up, 1) is up


def test_the_bytes_are_those_that_the_format_states():
    columns = [[1, -2, 0.5], [-10, 0, 1], [0.6, 0, -0.8, 0], [0], [0, 1, -1], [0.5, 0, 0, 0, -0.5, 0, 0, 0, 0.26]]
    write_spz(Path("a.spz"), *(np.array(x, np.float32)[:, None] for x in columns))
    content = gzip.decompress(Path("a.spz").read_bytes())
    assert struct.unpack("<4sIIBBBB", content[:16]) == (b"NGSP", 3, 1, 1, 16, 0, 0)
    assert [int.from_bytes(content[k : k + 3], "little", signed=True) for k in (16, 19, 22)] == [65536, -131072, 32768]
    assert list(content[25:32]) == [128, 128, 166, 89, 0, 160, 176]
    assert int.from_bytes(content[32:36], "little") == 1 << 30 | 1 << 9 | 434  # y is the largest, and w is then −0.6.
    assert list(content[36:]) == [192, 128, 128, 128, 64, 128, 128, 128, 160]


@pytest.mark.skipif(not shutil.which("splat-transform"), reason="PlayCanvas's splat-transform is not on the path")
def test_another_program_reads_them_as_the_same_splats():
    ours = scattered(200, 2, 1)
    write_spz(Path("a.spz"), *(x.numpy() for x in ours))
    subprocess.run(["splat-transform", "a.spz", "a.ply"], check=True, capture_output=True)
    theirs = Splats.like(SCENE, read_checkpoint(Path("a.ply")).model).gaussians
    theirs = moved(Gaussians(*(x.detach() for x in theirs)), np.zeros(3), np.diag([1.0, -1, -1]), 1)  # Its y is down.
    for name, tolerance in (("positions", 1e-4), ("scales", 0.04), ("colors", 0.02), ("harmonics", 0.07)):
        torch.testing.assert_close(getattr(theirs, name), getattr(ours, name), atol=tolerance, rtol=0)
    torch.testing.assert_close(arms(theirs) @ arms(theirs).mT, arms(ours) @ arms(ours).mT, atol=1e-3, rtol=0.1)


def test_predict_writes_both_and_refuses_a_crop_that_leaves_nothing(tiny_spec):
    call(splats, *tiny_spec(splats), "--run", "run", steps=2)
    for name in ("scene.SPZ", "scene.html"):
        assert f"Splats: {name}" in call(splats, "predict", "--run", "run", "--output", name, turn="[0, 90, 0]")
    assert gzip.decompress(Path("scene.SPZ").read_bytes()).startswith(b"NGSP")
    assert "Raise crop" in refusal(splats, "predict", "--run", "run", "--output", "none.spz", crop=1e-6)


@pytest.mark.slow
def test_the_page_opens_at_a_photo_with_no_server_and_draws_near_splats_over_far_ones(page):  # noqa: F811
    behind_the_blue = 1.15 * viewer.BALLS[2] - 0.15 * CAMERAS[1].position - viewer.PLACE
    model = three_balls(behind_the_blue)
    model.colors.data[:, 12:] = 2  # White.
    Handover.of(model, CAMERAS, (0, 0, 0), None).write_page(Path("a.html"), CAMERAS[1], 4e3, 1.0)
    page.goto(Path("a.html").resolve().as_uri())
    expected = viewer.projected(viewer.camera_at(0.1, viewer.WIDTH, viewer.HEIGHT))
    viewer.until(lambda: np.abs(viewer.balls_in(viewer.screen(page)) - expected).max() < 2, seconds=25)
