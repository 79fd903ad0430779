"""A command destroys only what it wrote itself."""

import json
import os
import shlex
import shutil
import subprocess
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import trimesh
from PIL import Image

from benchmarks.processes import Job
from common.ownership import is_run
from recipes import deepsdf, metasdf, nerf, sceneflow
from recipes.io.meshes import read_mesh
from recipes.outputs.meshes import write_mesh
from recipes.synthetic.toy_shapes import write_toy_shapes
from tests.helpers import ROOT, TINY, arguments, attempt, call, contents, give_every_field_a_surface, refusal

BALL = trimesh.creation.icosphere(2)
RECIPES = [deepsdf, metasdf, nerf, sceneflow]


@pytest.fixture(autouse=True)
def _every_field_has_a_surface(monkeypatch):
    give_every_field_a_surface(monkeypatch)


@pytest.fixture(params=[deepsdf, metasdf])
def shapes(request, tiny_spec):
    """A recipe whose run, `run`, has learnt from the folder `data`; and there is a cloud in `scans`."""
    write_toy_shapes(Path("data"), 2)
    call(request.param, *tiny_spec(request.param), "--run", "run", data="data", steps=1, prepared_samples=500)
    Path("scans").mkdir()
    np.savetxt("scans/part.xyz", BALL.vertices)
    return request.param


@pytest.mark.many_cases
def test_neither_the_data_nor_an_input_is_replaced_even_through_a_link(shapes):
    before = contents("data")
    shutil.copy("scans/part.xyz", "mushroom-001.xyz")
    Path("link").symlink_to("data")
    for output in ("data", "link", "data/mushroom-000.ply"):
        message = refusal(
            shapes, "predict", "--run", "run", "--input", "mushroom-001.xyz", "--output", output, "--overwrite"
        )
        assert "mushroom-00" in message and "data or labels" in message
    if shapes is deepsdf:
        assert "mushroom-000.ply" in refusal(shapes, "predict", "--run", "run", "--output", "data")
    assert "its own data" in refusal(shapes, "predict", "--run", "run", "--input", "scans", "--output", "run/prepared")
    Path("x.partial").mkdir()
    BALL.export("x.partial/ball.ply")
    assert "the input" in refusal(shapes, "predict", "--run", "run", "--input", "x.partial", "--output", "x.partial")
    BALL.export("scans/ball.ply")
    assert "the input scans/ball.ply" in refusal(
        shapes, "predict", "--run", "run", "--input", "scans", "--output", "scans"
    )
    assert contents("data") == before and not Path("scans/part.ply").exists()


@pytest.mark.slow
def test_another_file_is_moved_aside_once_and_a_repeat_just_works(shapes):
    command = "predict", "--run", "run", "--input", "scans/part.xyz", "--output", "scans"
    Path("scans/part.ply").write_text("mine")
    assert "scans/part.ply was not written by this run" in attempt(shapes, *command)
    assert "moved aside" not in attempt(shapes, *command, resolution=9)
    Path("scans/part.ply").write_text("my edit of the result")
    attempt(shapes, *command)
    Path("scans/part.ply").write_text("unwanted")
    assert "moved aside" not in attempt(shapes, *command, "--overwrite")
    kept = {x.name: x.read_text() for x in Path("scans").glob("*.old-*")}
    assert kept == {"part.ply.old-1": "mine", "part.ply.old-2": "my edit of the result"}
    assert read_mesh(Path("scans/part.ply")).is_watertight


@pytest.mark.slow
def test_a_folder_of_inputs_comes_in_natural_order_and_without_earlier_results(tiny):
    call(deepsdf, *tiny, "--run", "run", steps=1)
    Path("scans").mkdir()
    for number in (10, 9):
        np.savetxt(f"scans/scan{number}.xyz", number * BALL.vertices)
    for _ in range(2):
        assert "moved aside" not in attempt(
            deepsdf, "predict", "--run", "run", "--input", "scans", "--output", "scans", blend=1
        )
    assert sorted(x.name for x in Path("scans").glob("*.ply")) == ["scan10.ply", "scan9-to-scan10-01.ply", "scan9.ply"]


@pytest.mark.parametrize("suffix", [".ply", ".glb", ".OBJ", ".stl", ".off"])
@pytest.mark.parametrize(("size", "offset"), [(1, 0), (1e-6, 0), (0.1, 5e6)])
def test_a_mesh_is_written_in_the_format_of_its_name_and_keeps_its_detail(suffix, size, offset):
    write_mesh(file := Path(f"mesh{suffix}"), size * BALL.vertices + offset, BALL.faces)
    found = trimesh.load_mesh(file, process=False)
    np.testing.assert_allclose((found.triangles - offset) / size, BALL.triangles, atol=1e-5)


@pytest.mark.many_cases
def test_output_names_the_format(shapes, tiny_spec):
    attempt(shapes, "predict", "--run", "run", "--input", "scans/part.xyz", "--output", "out.glb")
    assert Path("out.glb").read_bytes().startswith(b"glTF")
    assert ".glb" in refusal(shapes, "predict", "--run", "run", "--input", "scans/part.xyz", "--output", "out.fbx")


@pytest.mark.slow
def test_prepare_keeps_a_users_splits_and_samples(shapes, tiny_spec):
    command = "prepare", *tiny_spec(shapes), "--output", "out"
    settings = {"data": "data", "prepared_samples": 500}
    mine = {"splits/train.json": '{"a": {"b": ["c"]}}', "SdfSamples/meshes/all/mushroom-000.npz": "theirs"}
    for name, text in mine.items():
        Path("out", name).parent.mkdir(parents=True)
        Path("out", name).write_text(text)
    attempt(shapes, *command, **settings)
    assert "warning" not in attempt(shapes, *command, **settings | {"prepared_samples": 600})
    assert {str(x.relative_to("out")): x.read_text() for x in Path("out").rglob("*.old-*")} == {
        f"{name}.old-1": text for name, text in mine.items()
    }
    Path("out/splits/train.json").write_text(given := '{"meshes": {"all": ["mushroom-001"]}} ')
    attempt(shapes, *command, train_split="out/splits/train.json", **settings)
    assert Path("out/splits/train.json").read_text() == given


@pytest.mark.slow
def test_two_prepares_into_one_folder_take_turns(tiny):
    write_toy_shapes(Path("data"), 4)
    settings = {"data": "data", "prepared_samples": 2000}
    first, second = (
        Job(deepsdf.__file__, arguments(["prepare", *tiny, "--run", x, "--output", "out"], settings)) for x in "ab"
    )
    with first, second:
        assert first.wait() + second.wait() == [0, 0], first.printed + second.printed
    assert not [*Path("out").rglob("*.old-*"), *Path("out").rglob("*.partial"), *Path("out").glob(".unfinished")]
    call(deepsdf, *tiny, data="out", steps=1)


def test_flow_replaces_neither_clouds_nor_labels_and_is_never_its_own_label(streets):
    Path("pair").mkdir()
    for name, rows in np.load(streets / "00000.npz").items():
        if name in ("pc1", "pc2", "flow"):
            np.save(f"pair/{name}.npy", rows[:400])
    before, command = contents("pair"), ("predict", "--spec", "label_free", "--run", "run", "--input", "pair")
    for name in ("flow", "pc2"):
        assert f"pair/{name}.npy" in refusal(sceneflow, *command, "--output", f"pair/{name}.npy", "--overwrite")
    assert "pair/pc1.npy" in refusal(sceneflow, *command, "--output", "pair")
    assert contents("pair") == before
    Path("pair/flow.npy").unlink()
    assert "would be taken for the labels" in refusal(sceneflow, *command, "--output", "pair/flow.npy")


def test_renders_replace_neither_the_data_nor_the_photos_of_their_cameras(tiny_spec, photos):
    shutil.copytree(photos, "data")
    shutil.copytree(photos, "other")
    call(nerf, *tiny_spec(nerf), "--run", "run", data="data/transforms_train.json", steps=1)
    before, command = contents("data"), ("predict", "--run", "run", "--input", "other/transforms_test.json", "--output")
    for output in ("data/train", "other/test"):
        assert f"{output}/r_0.png" in refusal(nerf, *command, output)
    assert contents("data") == contents("other") == before
    Path("out").mkdir()
    Image.new("RGB", (2, 2)).save("out/r_0.png")
    assert "r_0.png.old-1" in call(nerf, *command, "out")


@pytest.mark.many_cases
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_folder_that_is_no_run_is_left_as_it_is(recipe, tiny_spec):
    for name in ("tensorboard/events.1", "results.json", "spec.json", "metrics.jsonl", "checkpoints/step-3/x.pt"):
        (file := Path(folder := name.split("/")[0].replace(".", "-"), name)).parent.mkdir(parents=True)
        file.write_text("{}")
        assert name.split("/")[0] in refusal(recipe, *tiny_spec(recipe), "--run", folder, "--overwrite")
        assert contents(folder) == {Path(name): b"{}"}
    Path("notes/predictions").mkdir(parents=True)
    Path("notes/todo.txt").write_text("mine")
    for steps in (1, 2):
        call(recipe, *tiny_spec(recipe), "--run", "notes", steps=steps)


def test_what_was_there_before_the_run_stays_protected(tiny_spec, streets):
    Path("mine/renders").mkdir(parents=True)
    Path("mine/renders/r_0.png").write_text("mine")
    assert "mine/renders/r_0.png" in refusal(nerf, *tiny_spec(nerf), "--run", "mine")
    Path("theirs").mkdir()
    Path("theirs/results.json").write_text("mine")
    for command in (["predict", "--input", streets / "00000.npz"], ["evaluate", "--set", f"data={streets}"]):
        assert "theirs/results.json" in refusal(sceneflow, *command, "--spec", "label_free", "--run", "theirs")
    assert not Path("mine/checkpoints").exists() and not Path("theirs/predictions").exists()


def test_a_folder_of_an_earlier_label_free_is_a_run(streets):
    command = "predict", "--spec", "label_free", "--run", "run", "--input", streets / "00000.npz"
    call(sceneflow, *command)
    shutil.rmtree("run/.written")
    Path("run/train.log").unlink()
    assert "warning" not in call(sceneflow, *command)


@pytest.mark.many_cases
@pytest.mark.parametrize("recipe", RECIPES)
def test_export_can_be_repeated_and_keeps_what_it_did_not_write(recipe, tiny_spec):
    settings = {nerf: {"model": "nerf", "nerf__variant": "fovnerf"}, sceneflow: {"network__width": 1}}.get(recipe, {})
    call(recipe, *tiny_spec(recipe), "--run", "run", steps=1, batch_size=1, **settings)
    for _ in range(2):
        call(recipe, "export", "--run", "run", "--output", "out")
    (file := max(Path("out").rglob("*.*"), key=lambda x: x.stat().st_size)).write_text("mine")
    call(recipe, "export", "--run", "run", "--output", "out")
    assert [x.read_text() for x in Path("out").rglob("*.old-*")] == ["mine"] and file.stat().st_size > 100


@pytest.mark.slow
def test_a_read_only_run_predicts_elsewhere(shapes, monkeypatch):
    access, before = os.access, contents("run")
    monkeypatch.setattr(os, "access", lambda path, mode: "run" not in Path(path).parts and access(path, mode))
    for resolution in (9, 10):
        command = "predict", "--run", "run", "--input", "scans", "--output", "out"
        assert "moved aside" not in attempt(shapes, *command, resolution=resolution)
    assert "--output" in refusal(shapes, "predict", "--run", "run", "--input", "scans")
    assert contents("run") == before and Path("out/part.ply").is_file() and not is_run(Path("out"))


@pytest.mark.slow
@pytest.mark.parametrize("name", TINY)
def test_the_next_command_can_be_pasted(name, tiny_spec):
    recipe = import_module(f"recipes.{name}")
    longer = {
        "deepsdf": {"steps": 150, "decoder_lr": 2e-3},
        "metasdf": {"steps": 40, "pretrain": 38, "lr": 3e-3, "test_share": 0.1},
        "nerf": {"steps": 150, "batch_size": 256, "lr": 1e-2, "video_frames": 2, "resolution": 16},
        "splats": {"steps": 40, "video_frames": 2, "resolution": 16},
        "sceneflow": {"val_share": 0.1},
    }
    printed = call(recipe, *tiny_spec(recipe), "--run", "my $run's folder", **longer[name])
    words = printed.split("Next: ")[1].strip()
    done = subprocess.run(words, shell=True, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert done.returncode in (0, 3) and "predict" in shlex.split(words), done.stderr
    assert any(Path("my $run's folder/predictions").iterdir())
    assert json.loads(Path("my $run's folder/spec.json").read_text())["provenance"]["recipe"] == name
