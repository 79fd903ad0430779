import json
import shutil
from pathlib import Path, PosixPath

import numpy as np
import pytest
import torch
from PIL import Image

from recipes import nerf
from recipes.legacy import pickles
from recipes.legacy.nerf import read_spec
from recipes.models.cameras import Cameras
from tests.helpers import REFERENCE, RunsCode, assert_identical, call, losses, refusal, results, rows, steps, weights

FILES = {
    "blender": ("config.txt", "logs/toy/000800.tar"),
    "llff": ("config.txt", "logs/toy/000800.tar"),
    "fov": ("toy.ini", "checkpoint_600.tar"),
}
every_scene = pytest.mark.parametrize("scene", FILES)


def theirs(scene):
    """Copies a reference scene here. Returns the arguments that open its checkpoint."""
    shutil.copytree(REFERENCE / "nerf" / scene, ".", dirs_exist_ok=True)
    return "--spec", FILES[scene][0], "--resume", FILES[scene][1], *["--set", "data=train.json"] * (scene == "fov")


def spec_of(run):
    return json.loads(Path(run, "spec.json").read_text())


def saved(path):
    return pickles.load(Path(path), [PosixPath])


@every_scene
def test_rays_renders_and_scores_are_the_originals(scene, monkeypatch):
    opened, render = [], nerf.render_field
    monkeypatch.setattr(nerf, "render_field", lambda *args: opened.append(args) or render(*args))
    call(nerf, "evaluate", *theirs(scene), "--run", "run")
    expected = np.load("expected.npz")
    scores = [item["psnr"] for _, item in sorted(results("run")["items"].items())]
    np.testing.assert_allclose(scores, expected["psnr"], atol=1e-3)
    for index, (spec, model, camera) in enumerate(opened):
        np.testing.assert_allclose(render(spec, model, camera).color, expected["rgb"][index], atol=1e-4)
        pixels = torch.arange(camera.width * camera.height)
        rays = Cameras([camera], spec.pixel_center).rays(0 * pixels, pixels)
        if scene == "fov":
            np.testing.assert_allclose(rays.origins[0], expected["origins"][index], atol=1e-6)
            np.testing.assert_allclose(rays.directions, expected["directions"][index].reshape(-1, 3), atol=1e-6)
        else:
            rendering = model.requires_grad_(False)(rays)
            np.testing.assert_allclose(camera.camera_to_world, expected["poses"][index], atol=1e-6)
            np.testing.assert_allclose(rendering.opacity, expected["acc"][index].ravel(), atol=1e-4)
            coarse = rendering.coarse.on(float(scene == "blender"))
            np.testing.assert_allclose(coarse, expected["coarse_rgb"][index].reshape(-1, 3), atol=1e-4)


@every_scene
def test_a_checkpoint_goes_back_as_it_came(scene):
    call(nerf, "export", *theirs(scene), "--output", "out")
    before, after = saved(FILES[scene][1]), saved(Path("out", Path(FILES[scene][1]).name))
    if scene == "fov":
        assert after["args"]["model_args"] == before["args"]["model_args"]
        assert after["args"]["trainer_args"] == before["args"]["trainer_args"] | {
            "trainset": Path("train.json").resolve()
        }
        before, after = before["states"], after["states"]
        assert after["scheduler"]["_last_lr"] == pytest.approx(before["scheduler"]["_last_lr"])
    else:
        ours, original = (nerf.Spec(**read_spec(Path(file))) for file in ("out/config.txt", "config.txt"))
        assert ours.model_copy(update={"snapshot_every": 800}) == original
    assert after.keys() == before.keys()
    for key in before.keys() - {"scheduler"}:
        if "optimizer" in key:
            assert_identical(after[key]["state"], before[key]["state"])
            assert after[key]["param_groups"][0]["lr"] == pytest.approx(before[key]["param_groups"][0]["lr"], rel=1e-4)
        else:
            assert_identical(after[key], before[key])
            assert not isinstance(before[key], dict) or list(after[key]) == list(before[key])


@pytest.mark.slow
def test_nerf_pytorchs_command_takes_up_its_run_with_adam_and_the_rate():
    theirs("blender")
    call(nerf, "--config", "config.txt", "--N_rand", 300, "--chunk", 9, steps=803)
    first = rows("runs/nerf/toy")[0]
    assert first["step"] == 801 and first["lr"] == pytest.approx(5e-3 * 0.1 ** (800 / 250_000))
    assert max(losses("runs/nerf/toy")) < 0.03 and spec_of("runs/nerf/toy")["batch_size"] == 300
    call(nerf, "--config", "config.txt", "--render_only", "--render_test")
    assert results("runs/nerf/toy")["step"] == 803
    call(nerf, "--config", "config.txt", "--no_reload", "--expname", "fresh", steps=2)
    assert steps("runs/nerf/fresh") == [2]


def test_fovnerfs_commands_continue_at_a_new_rate_and_thin_by_epochs():
    theirs("fov")
    call(nerf, "-p", ".", "--max_iters", 602, "--lr", "1e-3", "--run", "more")
    assert [row["lr"] for row in rows("more")] == pytest.approx([1e-3 * 0.998**600, 1e-3 * 0.998**601])
    assert results("more")["metrics"]["psnr"] > 27

    Path("configs").mkdir()
    Path("configs/small.ini").write_text("model=FovNeRF\n; a comment\ndepth=1\nwidth=4\nn_samples=4\nskips=[]\n")
    flags = "--trainset", "train", "--max-epochs", 5, "--checkpoint_interval", 2, "--loss", "Color_L2", "Density_Reg"
    call(nerf, "-c", "small", "-e", "mine", *flags, keep_checkpoints=1)
    assert steps("runs/nerf/mine") == [4, 8, 10]  # 7,680 pixels are two batches of 4,096.
    assert all(row["loss"] == pytest.approx(row["Color_L2"] + row["Density_Reg"]) for row in rows("runs/nerf/mine"))


def test_a_checkpoint_alone_renders_given_cameras_without_its_data():
    shutil.copy(REFERENCE / "nerf" / "fov" / "checkpoint_600.tar", ".")
    expected, focal = np.load(REFERENCE / "nerf" / "fov" / "expected.npz"), 12 / np.tan(np.radians(20))
    directions = expected["directions"][0].astype(float)
    axes = [focal * (directions[12, 17] - directions[12, 16]), focal * (directions[11, 16] - directions[12, 16])]
    pose = np.column_stack([*axes, -directions[12, 16], expected["origins"][0]]).tolist()
    Path("c.json").write_text(json.dumps({"fl_x": focal, "w": 32, "h": 24, "frames": [{"transform_matrix": pose}]}))
    call(nerf, "predict", "--resume", "checkpoint_600.tar", "--input", "c.json", "--output", "out")
    np.testing.assert_allclose(np.asarray(Image.open("out/0000.png")) / 255, expected["rgb"][0], atol=0.003)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["nerf-pytorch", "fovnerf"])
@pytest.mark.parametrize(("view_directions", "fine_samples"), [(True, 0), (False, 0), (False, 4), (True, 4)])
def test_our_classic_nerf_is_exported_and_read_back_whole(tiny_spec, variant, view_directions, fine_samples):
    settings = {"model": "nerf", "nerf__variant": variant, "nerf__depth": 11, "nerf__skips": "[4]", "pixel_center": 0}
    settings |= {"nerf__view_directions": view_directions, "nerf__fine_samples": fine_samples, "near": 0.1, "far": 6}
    settings |= {"rays_from": "one_view"}  # Their files do not say where in an epoch a run stands.
    call(nerf, *tiny_spec(nerf), "--run", "run", steps=3, **settings)
    call(nerf, "export", "--run", "run", "--output", "out")
    call(nerf, *tiny_spec(nerf), "--run", "back", "--resume", "out", steps=6, **settings)
    call(nerf, "--run", "run", steps=6)
    assert_identical(weights("back"), weights("run"))
    if variant == "nerf-pytorch" and not view_directions:
        state = saved("out/000003.tar")["network_fn_state_dict"]
        assert list(state)[-4:] == [
            f"{layer}.{key}" for layer in ("views_linears.0", "output_linear") for key in ("weight", "bias")
        ]
        assert state["output_linear.weight"].shape == (5 if fine_samples else 4, 8)


def test_a_config_as_people_save_it_gives_the_same_spec():
    theirs("blender")
    text = (
        Path("config.txt").read_text().replace("use_viewdirs = True", "  use_viewdirs").replace("N_rand =", "n_rand:")
    )
    text = text.replace("True", "true  # on").replace("./data", ".\\data") + "\n\nft_path = None\n"
    Path("other.TXT").write_text(f"# Title\n{text}", encoding="utf-8-sig", newline="\r\n")
    assert read_spec(Path("other.TXT")) == read_spec(Path("config.txt"))


def test_the_published_settings_of_both_originals():
    Path("a.txt").write_text("dataset_type = blender\nhalf_res = True\nno_batching = True\nprecrop_iters = 500\n")
    spec = nerf.Spec(**read_spec(Path("a.txt")))
    assert (spec.downscale, spec.test_every, spec.rays_from, spec.precrop_steps) == (2, 8, "one_view", 499)
    assert (spec.loss, spec.alpha, spec.nerf.ndc, spec.nerf.view_directions) == (("Color_L2",), "drop", False, False)
    Path("b.ini").write_text("model=NeRF\nperturb_sampling=true\nn_importance=128\nmax_iters=9\nlr_decay=0.9999954\n")
    spec = nerf.Spec(**read_spec(Path("b.ini")))
    assert (spec.near, spec.nerf.frequencies, spec.nerf.jitter, len(spec.loss), spec.steps) == (0.1, 10, True, 2, 9)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.ini", "depth=4", "model: Field required"),
        ("a.ini", "model=FovNeRF\nn_samples=10\nn_fields=4", "do not divide"),
        ("a.ini", "model=FovNeRF\nloss=[Colour]", "Color_L2"),
        ("a.txt", "N_rand = many", "N_rand is 'many'"),
        ("a.txt", "dataset_type = deepvoxels", "'llff' or 'blender'"),
        ("a.txt", "N_rand = 1\nN_rand = 2", "already exists"),
    ],
)
def test_a_bad_config_is_refused(name, text, message):
    Path(name).write_text(text)
    assert message in (found := refusal(nerf, "--spec", name)) and name in found


def test_what_does_not_fit_is_refused(tiny_spec):
    arguments = theirs("blender")
    assert "pixel_center=0.0" in refusal(nerf, "evaluate", *arguments, pixel_center=0.5)
    assert "has shape" in refusal(nerf, "evaluate", *arguments, nerf__width=16)
    torch.save({"args": RunsCode()}, "checkpoint_1.tar")
    assert "could run code" in refusal(nerf, "evaluate", "--resume", "checkpoint_1.tar")
    assert not Path("ran").exists()
    call(nerf, *tiny_spec(nerf), "--run", "grid", steps=1)
    assert "cannot be exported" in refusal(nerf, "export", "--run", "grid", "--output", "out")
