"""Poses in map coordinates give what the same capture gives at zero."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh

from recipes import nerf
from recipes.commands.places import choose_scene
from recipes.data.photos.captures import read_capture
from recipes.data.photos.pixels import Pixels
from recipes.data.photos.placement import origin_of
from recipes.data.photos.views import View
from recipes.models.cameras import Camera, Cameras
from recipes.models.radiance.rendering import Scene
from recipes.outputs.fusion import fuse
from recipes.outputs.images import Render
from recipes.synthetic import toy_scene
from tests.helpers import TINY, call, losses, results

OFFSET = np.array([441547.37, 5121946.81, 345.6])


def moved(photos, offset=OFFSET):
    shutil.copytree(photos, "far")
    for file in Path("far").glob("*.json"):
        content = json.loads(file.read_text())
        for frame in content["frames"]:
            frame["transform_matrix"] = (frame["transform_matrix"] + np.outer([*offset, 0], [0, 0, 0, 1])).tolist()
        file.write_text(json.dumps(content))
    return Path("far")


def camera(pose, side=8):
    return Camera(pose[:3], side, side, 1.5 * side, 1.5 * side, side / 2, side / 2)


def test_rays_keep_a_micrometre_on_a_map_without_float64():
    places = np.array([[0.001, -0.002, 4.003], [1.25, 0.3, -0.7]])
    cameras = Cameras([camera(np.column_stack([np.eye(3), place + OFFSET])) for place in places], 0.5)
    rays = cameras.rays(torch.tensor([1, 0, 1]), torch.tensor([0, 0, 0]))[1:]
    assert {x.dtype for x in vars(rays).values()} == {torch.float32}
    np.testing.assert_allclose(rays.relative_to(OFFSET.tolist()).origins, places, atol=1e-6, rtol=0)


@pytest.mark.parametrize("kind", ["round a subject", "outward", "one way", "panorama"])
def test_the_origin_is_where_the_published_data_sets_have_it(kind):
    def views(offset):
        poses = np.stack([toy_scene._pose(angle, 0.5 * (kind == "round a subject")) for angle in np.arange(6) * 1.0472])
        if kind == "one way":
            poses[:, :3, :3] = np.eye(3)
        poses[:, :3, 3] *= {"outward": -0.05, "panorama": 0}.get(kind, 1)
        poses[:, :3, 3] += offset
        return [View("", camera(pose), Path()) for pose in poses]

    assert origin_of(views([3, -2, 1.6])) == [0, 0, 0]
    np.testing.assert_allclose(origin_of(views(OFFSET)), OFFSET, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model", ["grid", "nerf", "spheres"])
def test_every_model_renders_a_capture_on_a_map_as_it_does_at_zero(photos, model):
    scenes, renders = [], []
    for data in (photos, moved(photos)):
        small = {"depth": 2, "width": 8, "samples": 6, "frequencies": 4}
        spec = nerf.Spec(data=data, steps=1, model=model, nerf=small | {"fine_samples": 0}, spheres=small)
        capture = read_capture(spec, Path("run"))
        scenes.append(choose_scene(spec, {}, lambda capture=capture: capture))
        renders.append(nerf.render_field(spec, nerf.new_model(spec, scenes[-1]), capture.test[0].camera))
    near, far = scenes
    assert near.origin == [0, 0, 0] and (far.near, far.far, far.is_object) == (2, 6, True)
    np.testing.assert_allclose([far.center - OFFSET, far.half_sides], [near.center, near.half_sides], atol=1e-6)
    assert renders[0].color.std() > 1e-3
    torch.testing.assert_close(renders[1].color, renders[0].color, atol=1e-4, rtol=0)


def test_a_checkpoint_without_an_origin_keeps_the_frame_that_it_learnt_in(photos, caplog):
    capture = read_capture(spec := nerf.Spec(data=moved(photos), steps=1), Path("run"))
    stored = {"near": 2, "far": 6, "center": OFFSET.tolist(), "half_sides": [1] * 3, "is_object": True}
    for state in ({"scene": stored | {"image_size": [8, 8], "focal": [9, 9]}}, {"step": 1}):
        assert choose_scene(spec, state, lambda: capture, Pixels(capture.train, spec, "cpu")).origin == [0, 0, 0]
    assert caplog.text.count("from zero") == 2


def test_a_floor_is_meshed_at_its_place_on_the_map():
    above = camera(np.column_stack([np.eye(3), OFFSET + np.array([0, 0, 3])]), side=32)
    renders = [Render(above, torch.ones(32, 32, 3), torch.full((32, 32), 2.9))] * 2
    scene = Scene(1, 5, OFFSET.tolist(), [0.5] * 3, False, [32, 32], [48, 48])
    vertices, _, _ = fuse(renders, replace(scene, origin=(OFFSET + 0.3).tolist()), 16)
    np.testing.assert_allclose(vertices[:, 2] - OFFSET[2], 0.1, atol=1e-5)
    np.testing.assert_allclose(vertices[:, :2].mean(axis=0), OFFSET[:2], atol=1e-5, rtol=0)


@pytest.mark.slow
def test_training_and_predicting_on_a_map_give_what_they_give_at_zero():
    toy_scene.write_toy_scene(Path("near"), 16, side=24)
    moved("near")
    settings = {"steps": 150, "batch_size": 512, "grid__resolution": 32, "eval_every": "null"}
    for name in ("near", "far"):
        call(nerf, "--spec", "demo", "--run", f"{name}-run", data=name, **settings)
        call(nerf, "predict", "--run", f"{name}-run", "--input", f"{name}/transforms_test.json")
        call(nerf, "predict", "--run", f"{name}-run", video_frames=2, resolution=32)
    assert results("near-run")["metrics"]["psnr"] > 22
    assert results("far-run")["metrics"] == pytest.approx(results("near-run")["metrics"], rel=0.01)
    near, far = (np.load(f"{name}-run/predictions/depth/r_0.npy") for name in ("near", "far"))
    assert np.median(np.abs(far - near)[near > 0]) < 0.01
    near, far = (trimesh.load(f"{name}-run/predictions/nerf-mesh.ply") for name in ("near", "far"))
    np.testing.assert_allclose(far.vertices.mean(axis=0) - OFFSET, near.vertices.mean(axis=0), atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["nerf", "spheres"])
def test_an_export_keeps_its_origin(photos, model):
    Path("tiny.yaml").write_text(f"{TINY['nerf']}model: {model}\npixel_center: 0\n")
    for name, data in (("near", photos), ("far", moved(photos))):
        call(nerf, "--spec", "tiny.yaml", "--run", f"{name}-run", data=data, nerf__variant="fovnerf")
    np.testing.assert_allclose(losses("far-run"), losses("near-run"), rtol=1e-3)
    assert "441547.37" in call(nerf, "export", "--run", "far-run", "--output", "out/far.tar")
    call(
        nerf, "evaluate", "--spec", "far-run/spec.json", "--run", "again", "--resume", "out/far.tar", background="white"
    )
    assert results("again")["metrics"] == pytest.approx(results("far-run")["metrics"])
