"""The splats recipe through the command line, on a wall whose looks and depths are known."""

import json
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
import safetensors.numpy
import trimesh
from PIL import Image

from recipes import nerf, splats
from recipes.synthetic import toy_scene
from tests import wall
from tests.helpers import assert_identical, call, losses, refusal, results, rows, weights

SHORT = {"steps": 150, "splats__grow_every": 20, "splats__budget": 2000, "checkpoint_every": 50}


def train(run, data, *args, **settings):
    return call(splats, "--spec=fast", "--run", run, *args, data=data, **SHORT | settings)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Tests write nothing into it."""
    folder = tmp_path_factory.mktemp("splats")
    train(folder / "run", wall.write_wall(folder / "wall"), snapshots="[50]")
    return folder


def test_unseen_views_are_learnt_from_the_photos_and_not_without_their_poses(trained):
    assert results(trained / "run")["metrics"]["ssim"] > 0.85
    photos = wall.write_wall("mixed")
    for index in range(1, 8):
        shutil.copy(trained / "wall" / f"{index % 7 + 1}.png", photos / f"{index}.png")
    with pytest.raises(AssertionError, match="failed: the model: it does not explain"):
        train("run", photos)
    assert results("run")["metrics"]["ssim"] < 0.65


def test_the_count_changes_and_keeps_to_the_budget(trained):
    counts = [row["splats"] for row in rows(trained / "run") if "splats" in row]
    assert 1.3 * counts[0] < max(counts) <= 2000 and weights(trained / "run")["positions"].shape[1] == counts[-1]


def test_a_run_continues_through_growth_to_the_same_bits(trained):
    train("run", trained / "wall", "--resume", trained / "run" / "checkpoints" / "step-50")
    assert_identical(weights("run"), weights(trained / "run"))


def test_stereo_finds_the_walls_depths_between_the_points(trained):
    (file,) = (trained / "run" / "depths").iterdir()
    for name, depths in safetensors.numpy.load_file(file).items():
        errors = np.abs(depths / wall.seen(wall.pose(int(name) + 1))[0] - 1)[depths > 0]
        assert len(errors) > 0.7 * depths.size and np.quantile(errors, 0.95) < 0.04


def test_the_rendered_depths_are_the_walls(trained):
    call(
        splats, "predict", "--run", trained / "run", "--input", trained / "wall" / "transforms.json", "--output", "out"
    )
    assert np.median(np.abs(np.load("out/depth/8.npy") / wall.seen(wall.pose(8))[0] - 1)) < 0.03


@pytest.mark.slow
def test_each_photos_exposure_and_white_balance_are_fitted(trained):
    random = np.random.default_rng(0)
    photos = wall.write_wall("wall", gains=random.uniform(0.6, 1.4, (9, 1)) * random.uniform(0.9, 1.1, (9, 3)))
    train("fitted", photos), train("ignored", photos, fit_exposure=False)
    fitted, ignored, even = (results(x)["metrics"]["psnr_matched"] for x in ("fitted", "ignored", trained / "run"))
    assert fitted > even - 2 and fitted > ignored + 1


@pytest.mark.slow
@pytest.mark.parametrize("fault", [{"outliers": 20}, {"shift": 4e6}], ids=["outliers", "map coordinates"])
def test_a_spoilt_capture_does_about_as_well(trained, fault):
    train("run", wall.write_wall("wall", **fault))
    assert results("run")["metrics"]["psnr"] > results(trained / "run")["metrics"]["psnr"] - 1.5


@pytest.mark.slow
def test_without_points_they_start_from_a_grid():
    toy_scene.write_toy_scene(Path("scene"), 24, side=40)
    train("run", "scene", steps=600, splats__sketch_steps=200)
    assert results("run")["metrics"]["psnr"] > 27
    call(splats, "predict", "--run=run", "--output=mesh.ply", resolution=48)
    vertices = trimesh.load("mesh.ply").vertices
    above = vertices[vertices[:, 2] > toy_scene.BOARD_HEIGHT + 0.15]
    gaps = np.linalg.norm(above[:, None] - toy_scene.BALLS[:, :3], axis=2) - toy_scene.BALLS[:, 3]
    assert np.median(np.abs(gaps).min(axis=1)) < 0.05


@pytest.mark.slow
def test_the_ply_has_the_usual_columns_and_opens_as_the_same_scene(trained):
    train("run", trained / "wall", splats__rates__cameras=0)  # The file has no refined lens.
    call(splats, "predict", "--run=run", "--output=scene.splat.ply")
    table, own = trimesh.load("scene.splat.ply").metadata["_ply_raw"]["vertex"]["data"], weights("run")
    names = ["x y z nx ny nz f_dc_0 f_dc_1 f_dc_2", *(f"f_rest_{k}" for k in range(45)), "opacity"]
    assert " ".join(table.dtype.names) == " ".join([*names, "scale_0 scale_1 scale_2 rot_0 rot_1 rot_2 rot_3"])
    first_of_green = own["harmonics"][len(own["harmonics"]) // 3]
    np.testing.assert_array_equal([table["f_rest_15"], table["scale_2"]], [first_of_green, own["scales"][2]])

    call(splats, "evaluate", "--spec=fast", "--resume=scene.splat.ply", "--run=scored", data=trained / "wall")
    assert results("scored")["metrics"] == pytest.approx(results("run")["metrics"], abs=1e-3)
    train("more", trained / "wall", "--resume=scene.splat.ply", steps=5, lr=1e-4)
    assert max(losses("more")) < 0.3 * losses(trained / "run")[0]


def test_files_and_settings_that_cannot_work_are_refused(trained, tiny_spec):
    common = "--spec=fast", "--run=run", f"--set=data={trained / 'wall'}"
    assert "mesh or a cloud" in refusal(splats, "evaluate", *common, "--resume", trained / "wall" / "points.ply")
    assert "Raise splats.budget" in refusal(
        splats, *common, "--run=small", init_from=trained / "run", splats__budget=100
    )
    call(nerf, *tiny_spec(nerf), "--run=grid", steps=1)
    assert "the recipe splats" in refusal(nerf, "predict", "--run=grid", "--output=a.splat.ply")


def test_another_methods_renders_are_scored_by_the_same_rules(trained):
    def scores(*args):
        call(splats, "evaluate", "--spec=fast", "--run=run", "--input", *args, data=trained / "wall")
        return results("run")["metrics"]

    own = {name: x for name, x in results(trained / "run")["metrics"].items() if "aligned" not in name}
    assert scores(trained / "run" / "renders") == pytest.approx(own, abs=0.1)
    Path("theirs").mkdir()
    for index in (0, 8):
        Image.fromarray(np.asarray(Image.open(trained / "wall" / f"{index}.png")) + 5).save(f"theirs/{index}.BMP")
    assert scores("theirs")["psnr"] == pytest.approx(20 * np.log10(255 / 5), abs=0.01)
    Path("theirs/8.BMP").unlink()
    assert "no render for 1 of the 2" in refusal(
        splats, "evaluate", "--spec=fast", "--run=run", "--input=theirs", data=trained / "wall"
    )


def test_a_run_on_reduced_photos_is_scored_at_their_full_size(trained):
    train("run", trained / "wall", max_image_side=32, steps=2)
    assert Image.open("run/renders/0.png").size == (32, 24)
    call(splats, "evaluate", "--run=run", max_image_side="null")
    assert Image.open("run/renders/0.png").size == (64, 48)


@pytest.mark.slow
def test_the_points_hold_a_grid_to_the_wall(trained):
    errors = []
    for run, settings in (("aided", {}), ("alone", {"depth_weight": 0})):
        small = {"steps": 60, "batch_size": 256, "grid__resolution": 40, "grid__growth_steps": 20}
        call(nerf, "--spec=fast", "--run", run, data=trained / "wall", **small | settings)
        call(nerf, "predict", "--run", run, "--input", trained / "wall" / "transforms.json", "--output", f"{run}-out")
        errors.append(np.abs(np.load(f"{run}-out/depth/0.npy") / wall.seen(wall.pose(0))[0] - 1).mean())
    assert errors[0] < 0.1 and errors[0] < 0.5 * errors[1]


@pytest.mark.slow
def test_the_papers_spec_learns_and_continues_to_the_same_bits(trained):
    short = {"steps": 400, "splats__original__grow_from": 20, "splats__original__reset_every": 120, "lpips": False}
    short |= {"data": trained / "wall", "splats__grow_every": 20, "snapshots": "[70]"}
    call(splats, "--spec=paper", "--run=run", **short)
    call(splats, "--spec=paper", "--run=resumed", "--resume=run/checkpoints/step-70", **short)
    assert_identical(weights("resumed"), weights("run"))
    assert rows("run")[0]["splats"] == 200 < weights("run")["positions"].shape[1]
    assert losses("run")[-1] < 0.4 * losses("run")[0]


@pytest.mark.slow
def test_without_points_stereo_finds_the_wall_from_the_poses():
    file = wall.write_wall("wall") / "transforms.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"ply_file_path": None}))
    train("run", "wall")
    call(splats, "predict", "--run=run", "--output=wall.ply", resolution=64)
    assert "depth" in rows("run")[0] and np.median(np.abs(trimesh.load("wall.ply").vertices @ wall.NORMAL)) < 0.06


@pytest.mark.slow
def test_it_is_handed_over_as_a_textured_mesh_and_as_a_video_of_any_size(trained):
    call(splats, "predict", "--run", trained / "run", "--output=wall.glb", resolution=48)
    (mesh,) = trimesh.load_scene("wall.glb").geometry.values()
    assert mesh.visual.material.baseColorTexture and np.median(mesh.vertex_normals[:, 2]) > 0.8
    for size, expected in (("null", (1920, 1080)), ("[40,90]", (40, 90))):
        call(
            splats, "predict", "--run", trained / "run", f"--output={expected[0]}.mp4", video_frames=2, video_size=size
        )
        with av.open(f"{expected[0]}.mp4") as video:
            assert [(x.width, x.height) for x in video.decode(video=0)] == [expected] * 2
