import json
import shutil
from functools import partial
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
import torch
import trimesh
from PIL import Image

from benchmarks.processes import Job
from recipes import nerf
from recipes.models.radiance.rendering import Rays, Scene
from recipes.synthetic import toy_scene
from tests.colmap import require_colmap
from tests.helpers import arguments, assert_identical, attempt, call, contents, losses, refusal, results, rows, weights
from tests.promises import faults


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The demo, smaller and shorter. Tests write nothing into it."""
    folder = tmp_path_factory.mktemp("nerf")
    toy_scene.write_toy_scene(folder / "scene", 24, side=40)
    settings = {"grid__resolution": 48, "grid__growth_steps": 100, "fade_in_steps": 100, "eval_every": 100}
    call(nerf, "--spec", "demo", "--run", folder / "run", data=folder / "scene", steps=250, batch_size=512, **settings)
    return folder


def test_the_grid_learns_views_that_it_has_not_seen(trained):
    scores = results(trained / "run")
    assert scores["metrics"]["psnr"] > 27 and scores["metrics"]["ssim"] > 0.9
    for name, item in scores["items"].items():
        rgba = np.asarray(Image.open(trained / "scene" / f"{name}.png")) / 255
        render = np.asarray(Image.open(trained / "run" / "renders" / f"{Path(name).name}.png")) / 255
        error = render - (rgba[..., :3] * rgba[..., 3:] + 1 - rgba[..., 3:])
        assert -10 * np.log10(np.mean(error**2)) == pytest.approx(item["psnr"], abs=0.05)
    assert [row["step"] for row in rows(trained / "run") if "test/psnr" in row] == [100, 200, 250]
    assert (trained / "run" / "report.html").read_text().count("photo, render, depth</figcaption>") == 3


def test_given_cameras_give_images_and_true_depths_at_any_size(trained):
    pose = toy_scene._pose(0.7, 0.6)
    frames = [{"file_path": "../a\\new.JPG", "transform_matrix": pose.tolist()}]
    Path("c.json").write_text(json.dumps({"fl_x": 80, "w": 60, "h": 50, "frames": frames}))
    call(nerf, "predict", "--run", trained / "run", "--input", "c.json", "--output", "out")
    assert Image.open("out/new.png").size == (60, 50)
    x, y = np.meshgrid(np.arange(60) - 29.5, 24.5 - np.arange(50))
    directions = np.stack([x / 80, y / 80, 0 * x - 1], axis=-1).reshape(-1, 3) @ pose[:3, :3].T
    speeds = np.linalg.norm(directions, axis=1)
    truth = toy_scene.trace(np.broadcast_to(pose[:3, 3], directions.shape), directions / speeds[:, None])[0] / speeds
    depths = np.load("out/depth/new.npy").ravel()
    assert np.mean((depths > 0) == np.isfinite(truth)) > 0.97
    assert np.median(np.abs(depths - truth)[np.isfinite(truth)]) < 0.06


def test_renders_never_replace_photos(trained):
    shutil.copytree(trained / "scene", "scene")
    before, arguments = (
        contents("scene"),
        ("predict", "--run", trained / "run", "--input", "scene/transforms_test.json"),
    )
    assert "would replace" in refusal(nerf, *arguments, "--output", "scene/test")
    assert contents("scene") == before
    Path("scene/depth").mkdir(), np.save("scene/depth/r_0.npy", np.ones(3))
    assert "depth/r_0.npy" in refusal(nerf, *arguments, "--output", "scene")
    for _ in range(2):
        call(nerf, *arguments, "--output", "out")
    assert_identical(*(np.array(Image.open(x / "r_0.png")) for x in (Path("out"), trained / "run" / "renders")))


def test_the_tour_is_a_video_that_plays_and_a_mesh_of_the_scene(trained):
    call(nerf, "predict", "--run", trained / "run", "--output", "out", video_frames=12, resolution=48)
    header, *frames = imageio_ffmpeg.read_frames("out/fly-through.mp4")
    frames = np.frombuffer(b"".join(frames), np.uint8).reshape(12, 40, 40, 3).astype(float)
    assert header["size"] == (40, 40) and 1 < np.abs(np.diff(frames, axis=0)).mean() < 30
    mesh = trimesh.load("out/nerf-mesh.ply")
    above = mesh.vertices[:, 2] > toy_scene.BOARD_HEIGHT + 0.15
    gaps = np.linalg.norm(mesh.vertices[above, None] - toy_scene.BALLS[:, :3], axis=2) - toy_scene.BALLS[:, 3]
    assert mesh.is_watertight and np.median(np.abs(gaps).min(axis=1)) < 0.04
    colors = mesh.visual.vertex_colors[above, :3]
    assert [colors[gaps.argmin(axis=1) == ball].mean(axis=0).argmax() for ball in (0, 1, 3)] == [0, 2, 1]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["nerf", "spheres"])
def test_the_networks_learn(tiny_spec, model):
    settings = {f"{model}__width": 32, f"{model}__density_noise": 0, "random_background": False, "precrop_steps": 0}
    attempt(nerf, *tiny_spec(nerf), "--run", "run", model=model, steps=150, batch_size=128, lr=1e-2, **settings)
    assert np.mean(losses("run")[-20:]) < 0.5 * losses("run")[0]


def test_each_named_loss_has_its_definition():
    spec = nerf.Spec(
        model="nerf", loss=["Color_L2", "CoarseColor_L2", "Density_Reg"], nerf={"width": 2, "fine_width": 2}
    )
    model = nerf.new_model(spec, Scene(2, 6, [0] * 3, [1] * 3, True, [1, 1], [1, 1])).requires_grad_(False)
    for network, density in ((model.coarse, -1.0), (model.fine, 3.0)):
        network.density.weight.zero_(), network.density.bias.fill_(density)
        network.color.weight.zero_(), network.color.bias.zero_()
    rays, rgba = Rays(torch.zeros(1, 3), torch.ones(1, 3)), torch.tensor([[0.2, 0.2, 0.2, 0.5]])
    terms = nerf.ray_losses(spec, model, model(rays), rgba, None, 0)
    expected = {"Color_L2": 0.1**2, "CoarseColor_L2": 0.4**2, "Density_Reg": 1e-4 * np.log(1 + 0.5 * 1e4 * 9)}
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_what_a_mask_hides_changes_neither_weights_nor_scores(tiny_spec, photos):
    for name, paint in (("a", 0), ("b", 255)):
        shutil.copytree(photos, name)
        Image.fromarray(np.tile(np.arange(16) > 3, (16, 1))).save(f"{name}/mask.png")
        for file in Path(name).glob("*/*.png"):
            pixels = np.array(Image.open(file))
            pixels[:, :4] = paint
            Image.fromarray(pixels).save(file)
        for file in Path(name).glob("*.json"):
            file.write_text(file.read_text().replace('"file_path"', '"mask_path": "mask.png", "file_path"'))
        call(nerf, *tiny_spec(nerf), "--run", f"run-{name}", data=name)
    assert_identical(weights("run-a"), weights("run-b"))
    assert results("run-a") == results("run-b")


def test_init_from_takes_a_grown_grid(tiny_spec, trained):
    call(nerf, "--spec", "demo", "--run", "run", data=trained / "scene", init_from=trained / "run", steps=1, lr=0)
    assert results("run")["metrics"] == pytest.approx(results(trained / "run")["metrics"], rel=0.01)


def test_profile_steps_times_each_phase_and_saves_nothing(tiny_spec):
    printed = call(nerf, *tiny_spec(nerf), "--run", "run", profile_steps=2)
    assert all(f"  {phase} " in printed for phase in ("forward", "loss", "backward", "update", "whole step"))
    assert not Path("run/checkpoints").exists()


def test_a_loss_that_the_model_cannot_give_is_refused():
    assert "needs model: nerf" in refusal(nerf, "--spec", "demo", loss="[CoarseColor_L2]")


@pytest.mark.slow
def test_bare_photos_get_the_poses_of_the_published_capture(real_data):
    from scipy.spatial import procrustes

    require_colmap()
    published = json.loads((real_data / "fox" / "transforms.json").read_text())["frames"]
    Path("photos").mkdir()
    for file in sorted((real_data / "fox" / "images").iterdir())[:20:2]:
        shutil.copy(file, "photos")
    Image.new("RGB", (135, 240), "grey").save("photos/blank.jpg")
    before = contents("photos")
    assert "could not be placed: blank.jpg" in call(nerf, "prepare", "--spec", "fast", "--output", "out", data="photos")
    centers = [
        {Path(frame["file_path"]).name: np.array(frame["transform_matrix"])[:3, 3] for frame in frames}
        for frames in (json.loads(Path("out/transforms.json").read_text())["frames"], published)
    ]
    assert len(centers[0]) == 10 and contents("photos") == before
    assert procrustes(*([side[name] for name in centers[0]] for side in centers))[2] < 0.002
    assert "COLMAP" not in call(nerf, "--spec", "fast", data="photos", steps=2, max_image_side=30)
    Path("photos/blank.jpg").unlink()
    assert "deleted: blank.jpg" in call(nerf, "evaluate", "--run", "runs/nerf/fast")


@pytest.mark.slow
def test_a_batch_too_large_for_a_real_memory_cap_gives_the_same_losses(tiny_spec):
    settings = {"model": "spheres", "spheres__samples": 512, "spheres__frequencies": 24, "batch_size": 1024, "steps": 2}
    call(nerf, *tiny_spec(nerf), "--run", "roomy", **settings)
    command = arguments([*tiny_spec(nerf), "--run", "cramped"], settings)
    with Job(nerf.__file__, command, before=partial(faults.cap_memory_in_the_loop, 330)) as job:
        assert job.wait() == [0] and "Out of memory" in job.printed, job.printed
    np.testing.assert_allclose(losses("cramped"), losses("roomy"), rtol=1e-5)


@pytest.mark.slow
def test_weights_do_not_go_on_with_the_cameras_of_another_scene(tiny_spec):
    call(nerf, *tiny_spec(nerf), "--run", "run", steps=2, model="spheres")
    toy_scene.write_toy_scene(Path("other"), 3, side=12)
    assert "other cameras" in refusal(nerf, "--run", "run", data="other", steps=4)
    assert "radii of its spheres" in refusal(nerf, "evaluate", "--run", "run", far=7)
    call(nerf, "--spec", "run/spec.json", "--run", "new", data="other", init_from="run")
    assert json.loads(Path("new/checkpoints/step-2/state.json").read_text())["scene"]["image_size"] == [12, 12]


def test_cameras_that_cannot_be_meant_are_refused(tiny_spec, trained):
    shutil.copytree(trained / "scene", "upward")
    frames = [{"file_path": "train/r_0", "transform_matrix": np.diag([1, -1, -1, 1]).tolist()}]
    Path("upward/transforms_train.json").write_text(json.dumps({"fl_x": 40, "frames": frames}))
    assert "look along −z" in refusal(nerf, *tiny_spec(nerf), model="nerf", nerf__ndc=True, data="upward")
    Path("c.json").write_text(json.dumps({"fl_x": 80, "frames": [{"transform_matrix": np.eye(4).tolist()}]}))
    assert "w and h" in refusal(nerf, "predict", "--run", trained / "run", "--input", "c.json", "--output", "out")


@pytest.mark.slow
def test_two_processes_film_and_mesh_what_one_does(trained):
    tour = arguments(["predict", "--run", trained / "run"], {"video_frames": 5, "resolution": 16})
    call(nerf, *tour, "--output", "one")
    with Job(nerf.__file__, [*tour, "--output", "two"], 2) as job:
        assert job.wait() == [0, 0], job.printed
    assert contents("two") == contents("one") and len(contents("one")) == 2
