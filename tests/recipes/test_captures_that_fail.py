"""Captures with a trait that other tools' users have met, from the photos to the scores."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from recipes import nerf, splats
from recipes.data.photos.axes import with_axes
from recipes.data.photos.captures import PhotoSpec, read_capture
from recipes.data.photos.transforms import read_cameras
from recipes.models.lenses import Lens
from tests.colmap import require_colmap
from tests.helpers import ROOT, call, failure, results

CAPTURES = ROOT / "tests" / "inputs" / "captures"
SMALL_GRID = {"steps": 300, "batch_size": 1024, "grid__resolution": 48, "grid__growth_steps": 100, "eval_every": None}


def capture_of(data, **settings):
    return read_capture(PhotoSpec(data=data, **settings), Path("run"))


def with_poses(capture, change):
    shutil.copytree(CAPTURES / capture, "data")
    content = json.loads(Path("data/transforms.json").read_text())
    poses = change(np.array([frame["transform_matrix"] for frame in content["frames"]]))
    for frame, pose in zip(content["frames"], poses, strict=True):
        frame["transform_matrix"] = pose.tolist()
    Path("data/transforms.json").write_text(json.dumps(content))
    return "data"


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("name", "axes"), [("opencv-axes", "opencv"), ("rational-lens", "opengl"), ("wide-fisheye", "opengl")]
)
def test_the_photos_tell_the_axes_for_cameras_that_look_inward_or_outward(name, axes):
    given, flipped = capture_of(CAPTURES / name), capture_of(with_poses(name, lambda poses: poses * [1, -1, -1, 1]))
    assert given.camera_axes == axes and {given.camera_axes, flipped.camera_axes} == {"opengl", "opencv"}
    np.testing.assert_allclose(*([view.camera.camera_to_world for view in x.train] for x in (given, flipped)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lego", "fox", "captures/room", "captures/monstree", "captures/sceaux"])
def test_and_so_do_real_ones(real_data, name):
    require_colmap()
    capture = capture_of(real_data / name)
    assert [with_axes(x, None).camera_axes for x in (capture, with_axes(capture, "opencv"))] == ["opengl", "opencv"]


@pytest.mark.slow
def test_cameras_for_predict_have_the_axes_of_the_data_unless_they_say_otherwise():
    data = CAPTURES / "opencv-axes"
    call(nerf, "--spec", "demo", "--run", "run", data=data, **SMALL_GRID | {"steps": 20})
    call(nerf, "prepare", "--run", "run", "--output", "ours")
    for file, output in ((data / "transforms.json", "a"), ("ours/transforms.json", "b")):
        call(nerf, "predict", "--spec", "demo", "--run", "run", "--input", file, "--output", output, **SMALL_GRID)
        np.testing.assert_array_equal(Image.open(f"{output}/000.png"), Image.open("run/renders/000.png"))


def test_k5_and_k6_make_k4_a_term_of_the_denominator():
    keys = json.loads((file := CAPTURES / "rational-lens" / "transforms.json").read_text())
    lens, k = read_cameras(file, (1, 1))[0][1].lens, [keys[f"k{n}"] for n in range(1, 7)]
    assert (lens.radial, lens.denominator) == (tuple(k[:3]), tuple(k[3:]))
    u, _ = Lens(radial=lens.radial, denominator=lens.denominator).project(*torch.tensor([0.5, 0, 1]))
    assert u == pytest.approx(0.5 * np.polyval([*k[2::-1], 1], 0.25) / np.polyval([*k[:2:-1], 1], 0.25))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "psnr"), [("opencv-axes", 33.5), ("rational-lens", 26)])
def test_they_score_as_the_same_views_do_without_the_trait(name, psnr):
    call(nerf, "--spec", "demo", "--run", "run", data=CAPTURES / name, **SMALL_GRID)
    assert results("run")["metrics"]["psnr"] > psnr


@pytest.mark.slow
def test_splats_learn_a_fisheyes_rim_beyond_ninety_degrees():
    call(splats, "--spec", "fast", "--run", "run", data=CAPTURES / "wide-fisheye", steps=500)
    view = capture_of(CAPTURES / "wide-fisheye").test[0]
    errors = np.asarray(Image.open(view.image).convert("RGB"), float) - Image.open("run/renders/000.png")
    behind = (view.camera.rays().directions.numpy() @ view.camera.forward < 0).reshape(errors.shape[:2])
    rim = behind & (np.asarray(Image.open(view.mask).convert("L")) > 127)
    assert rim.sum() > 300 and 10 * np.log10(255**2 / np.mean(errors[rim] ** 2)) > 30


@pytest.mark.slow
def test_masks_let_a_turntable_be_placed():
    require_colmap()
    views = capture_of(CAPTURES / "turntable", holdout_every=None).train
    turns = Rotation.from_matrix([view.camera.camera_to_world[:, :3] for view in views])
    np.testing.assert_allclose(np.degrees((turns[:-1].inv() * turns[1:]).magnitude()), [9] * 19, atol=0.4)


def test_a_model_whose_points_were_replaced_keeps_its_poses_and_has_no_false_tracks():
    require_colmap()
    capture = capture_of(CAPTURES / "colmap-edited-points")
    assert (len(capture.train), len(capture.test), len(capture.points.positions)) == (21, 3, 600)
    assert not any(map(len, capture.points.seen_in.values()))


@pytest.mark.slow
def test_a_scene_that_does_not_explain_its_photos_fails_in_every_command():
    data = with_poses("rational-lens", np.random.default_rng(0).permutation)
    settings = SMALL_GRID | {"steps": 100, "batch_size": 256, "video_frames": 0, "resolution": 16}
    for command in ("train", "train", "evaluate", "predict"):
        told = failure(nerf, command, "--spec", "demo", "--run", "run", data=data, **settings)
        assert "the model: it does not explain its own" in told
    assert "does not explain" in results("run")["failed"]["the model"] and results("run")["metrics"]
    assert "does not explain" in Path("run/report.html").read_text()
    call(nerf, "--spec", "demo", "--run", "good", data=CAPTURES / "rational-lens", **settings)
