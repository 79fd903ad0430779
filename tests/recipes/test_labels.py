"""A run, a score and a result say truly what they were made from, and a shared model does not say what its data is."""

import json
import re
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import trimesh
from PIL import Image

from recipes import deepsdf, metasdf, nerf, sceneflow, splats, starter
from recipes.data.sweeps.collection import PairSpec
from recipes.data.sweeps.drives import open_drives
from recipes.synthetic.toy_shapes import write_toy_shapes
from tests.helpers import (
    DATA,
    ROOT,
    attempt,
    call,
    contents,
    failure,
    give_every_field_a_surface,
    refusal,
    results,
    with_validation_views,
)

ALL = pytest.mark.parametrize("recipe", [deepsdf, metasdf, nerf, sceneflow])
MAP = np.array([512345.0, 5412345.0, 321.0])
SHORT = ("--spec", "demo", "--run", "run", "--set", "steps=2", "--set", "batch_size=8")


def name_of(recipe):
    return recipe.__name__.split(".")[-1]


def books(run="run"):
    return {name: content for name, content in contents(run).items() if name.name != "train.log"}


def change_frames(folder, change):
    for file in Path(folder).glob("transforms*.json"):
        content = json.loads(file.read_text())
        for frame in content["frames"]:
            change(frame)
        file.write_text(json.dumps(content))


def moved_by(matrix):
    return lambda frame: frame.update(transform_matrix=(matrix @ frame["transform_matrix"]).tolist())


def write_drive(folder, streets, number, count):
    Path(folder).mkdir()
    for step in range(count):
        np.save(
            f"{folder}/{8 + step}.npy",
            np.load(streets / f"0000{number}.npz")["pc1"][:1500] + np.array([0, 0, 0.1 * step]),
        )


def test_a_second_drive_keeps_the_first_ones_results_and_leaves_none_of_them_among_its_own(streets):
    write_drive("a", streets, 0, 4)
    write_drive("b", streets, 1, 2)
    command = "predict", "--spec", "label_free", "--run", "run", "--input"
    for _ in range(2):
        assert "moved aside" not in call(sceneflow, *command, "a")
    first = [*contents("run/predictions").values(), Path("run/report.html").read_bytes()]
    call(sceneflow, *command, "b")
    assert len(first) == 11 and all(content in contents("run").values() for content in first)
    assert sorted(x.name for x in Path("run/predictions").glob("*.np[yz]")) == ["8.npy", "8.scene.npz"]


@pytest.mark.slow
def test_a_mesh_is_replaced_only_by_one_of_the_same_scan(tiny, monkeypatch):
    give_every_field_a_surface(monkeypatch)
    call(deepsdf, *tiny, "--run", "run", steps=1)
    for folder, radius in (("a", 1), ("b", 2), ("copy", 2)):
        Path(folder).mkdir()
        np.savetxt(f"{folder}/scan.xyz", trimesh.creation.icosphere(2, radius).vertices)
    meshes = []
    for folder, resolution in (("a", 12), ("a", 40), ("b", 40), ("copy", 12)):
        attempt(deepsdf, "predict", "--run", "run", "--input", f"{folder}/scan.xyz", resolution=resolution)
        meshes.append(Path("run/predictions/scan.ply").read_bytes())
    assert len(set(meshes)) == 4 and [x.read_bytes() for x in Path("run").rglob("*.old-*")] == [meshes[1]]


@pytest.mark.parametrize(
    ("listed", "pairs"),
    [
        ("d/10 d/8 d/9", "8-9 9-10"),
        ("d/9 d/10 d/8", "8-9 9-10"),
        ("d/10 d/9", "9-10"),
        ("d/9 d/8", "9-8"),
        ("d/late d/early", "late-early"),
        ("d/10 d/8 d/9 d/poses.txt", "8-9 9-10"),
        ("d/10 d/9 e/10 e/9", "9-10 9-10"),
        ("10/s 8/s 9/s", "s-s s-s"),
    ],
)
def test_listed_sweeps_are_taken_in_time_order_unless_they_are_plainly_backwards(listed, pairs):
    files = [Path(name).with_suffix(Path(name).suffix or ".npy") for name in listed.split()]
    for file in files:
        file.parent.mkdir(exist_ok=True)
        np.save(file, np.eye(3)) if file.suffix == ".npy" else file.write_text("1 0 0 0 0 1 0 0 0 0 1 0")
    found = [x for drive in open_drives(files, PairSpec(poses=None))[0] for x in drive.recording.sources]
    assert " ".join(f"{a.stem}-{b.stem}" for a, b in found) == pairs
    assert "/s" not in listed or [a.parent.name for a, _ in found] == ["8", "9"]


@pytest.mark.many_cases
@ALL
def test_a_run_goes_on_only_with_its_own_data_wherever_that_lies(recipe, tiny_spec, request):
    shutil.copytree(request.getfixturevalue(DATA[name_of(recipe)]), "data")
    call(recipe, *tiny_spec(recipe), "--run", "run", data="data", max_minutes=1e-9)
    Path("data").rename("moved")
    for folder, every in (("other", 1), ("partly", 5), ("data", 1)):
        shutil.copytree("moved", folder)
        for file in sorted(x for x in Path(folder).rglob("*") if x.suffix in (".npz", ".png"))[::every]:
            with file.open("ab") as stream:
                stream.write(b"\0")
        before = books()
        assert "is not the same" in refusal(recipe, "--run", "run", data=folder) and books() == before
    call(recipe, "--run", "run", data="moved", max_minutes=None, steps=2)


def test_so_does_a_recipe_that_keeps_no_record_of_its_items():
    for folder in ("data", "other"):
        Path(folder).mkdir()
        Path(folder, "a.bin").write_text(folder)
    call(starter, *SHORT, data="data")
    Path("data").rename("moved")
    Path("moved/b.bin").write_text("more")
    assert "is not the same" in refusal(starter, *SHORT, data="other", steps=3)
    call(starter, *SHORT, data="moved", steps=3)


@pytest.mark.many_cases
@pytest.mark.parametrize("matrix", [np.diag([2, 2, 2, 1]), np.eye(4)[[1, 2, 0, 3]]])
@pytest.mark.parametrize("renamed", [False, True])
def test_evaluate_refuses_cameras_of_another_frame(tiny_spec, photos, matrix, renamed):
    call(nerf, *tiny_spec(nerf), "--run", "run", steps=1)
    shutil.copytree(photos, "other")
    change_frames("other", moved_by(matrix))
    if renamed:
        Path("other/train").rename("other/photos")
        change_frames("other", lambda frame: frame.update(file_path=frame["file_path"].replace("train", "photos")))
    before = books()
    assert "in another frame" in refusal(nerf, "evaluate", "--run", "run", data="other") and books() == before


@pytest.mark.slow
def test_scores_of_other_data_do_not_destroy_the_runs_own(tiny_spec, streets):
    shutil.copytree(streets, "data", ignore=shutil.ignore_patterns("0000[0-5].npz"))
    shutil.copytree(streets, "other", ignore=shutil.ignore_patterns("0000[2-9].npz", "0001*"))
    call(sceneflow, *tiny_spec(sceneflow), "--run", "run", data="data", val_share=0.3, steps=1)
    own = Path("run/results.json").read_bytes()
    for data in ("data", "other", "other"):
        call(sceneflow, "evaluate", "--run", "run", data=data)
    assert [x.read_bytes() for x in Path("run").glob("results.json.old-*")] == [own]


@pytest.mark.slow
def test_the_test_split_chooses_no_checkpoint(tiny_spec, photos, streets):
    for part, ignored in (("train", "0001*"), ("test", "0000*")):
        shutil.copytree(streets, f"pairs/{part}", ignore=shutil.ignore_patterns(ignored))
    for recipe, settings in ((deepsdf, {"test_share": 0.1}), (nerf, {}), (sceneflow, {"data": "pairs"})):
        call(recipe, *tiny_spec(recipe), "--run", name_of(recipe), steps=1, eval_every=1, **settings)
        assert "test/" in Path(name_of(recipe), "metrics.jsonl").read_text()
        assert "none is best" in refusal(recipe, "evaluate", "--run", name_of(recipe), "--resume", "best")
    validated = (deepsdf, {"test_share": 0.1, "val_share": 0.1}), (nerf, {"data": with_validation_views(photos)})
    for recipe, settings in (*validated, (sceneflow, {"val_share": 0.1})):
        call(recipe, *tiny_spec(recipe), "--run", run := f"{name_of(recipe)}-val", steps=1, eval_every=1, **settings)
        call(recipe, "evaluate", "--run", run, "--resume", "best")
        assert results(run).get("held_out", True) == (recipe is not sceneflow)  # That scores its validation pairs.


@pytest.mark.slow
def test_a_converted_and_renamed_mesh_is_known_and_its_mirror_image_is_not(tiny):
    write_toy_shapes(Path("data"), 3)
    files = sorted(x for x in Path("data").rglob("*") if x.is_file() and x.name[0] != ".")
    Path("other").mkdir()
    files[2].rename(f"other/new{files[2].suffix}")
    call(deepsdf, *tiny, "--run", "run", data="data", steps=1, prepared_samples=500, batch_size=2)
    trimesh.load(files[0]).apply_scale(25.4).apply_translation([1, 2, 3]).export("other/inches.stl")
    trimesh.load(files[1]).apply_scale([-1, 1, 1]).export("other/mirrored.off")
    Path("test.json").write_text(json.dumps({"meshes": {"all": ["new", "inches", "mirrored"]}}))
    call(deepsdf, "evaluate", "--run", "run", data="other", test_split="test.json")
    assert sorted(results("run")["items"]) == ["meshes/all/mirrored", "meshes/all/new"]


def test_so_is_a_pair_saved_as_text_in_other_axes(tiny_spec, streets):
    shutil.copytree(streets, "data", ignore=shutil.ignore_patterns("0000[0-5].npz"))
    call(sceneflow, *tiny_spec(sceneflow), "--run", "run", data="data", steps=1)
    for name, number in (("new", 0), ("copy", 7)):
        Path("other", name).mkdir(parents=True)
        arrays = np.load(streets / f"0000{number}.npz")
        np.save(f"other/{name}/flow.npy", arrays["flow"][:, [2, 0, 1]])
        for cloud in ("pc1", "pc2"):
            np.savetxt(f"other/{name}/{cloud}.xyz", arrays[cloud][:, [2, 0, 1]], "%.3f")
    call(sceneflow, "evaluate", "--run", "run", data="other")
    assert list(results("run")["items"]) == ["new"] and "held_out" not in results("run")


@pytest.mark.slow
def test_and_a_photo_saved_as_jpeg_and_the_views_of_an_exported_file_of_splats(tiny_spec, photos):
    call(splats, *tiny_spec(splats), "--run", "run", steps=1)
    shutil.copytree(photos, "other")
    Image.open("other/train/r_3.png").convert("RGB").save("other/test/new.jpg")
    train, test = (json.loads(Path(f"other/transforms_{part}.json").read_text()) for part in ("train", "test"))
    test["frames"].append(train["frames"][3] | {"file_path": "test/new.jpg"})
    Path("other/transforms_test.json").write_text(json.dumps(test))
    call(splats, "evaluate", "--run", "run", data="other")
    assert len(results("run")["items"]) == 2 and "held_out" not in results("run")
    call(splats, "predict", "--run", "run", "--output", "s.splat.ply")
    assert re.fullmatch(rb"element vertex \d+", Path("s.splat.ply").read_bytes().split(b"\n")[2])
    for command, settings in (("evaluate", {}), ("train", {"steps": 1})):
        call(splats, command, *tiny_spec(splats), "--resume", "s.splat.ply", "--run", command, **settings)
        assert results(command)["held_out"] is False


def test_an_edit_to_a_module_beside_a_copy_is_told_and_a_finished_run_refuses_it(monkeypatch):
    monkeypatch.syspath_prepend(".")
    source = (ROOT / "recipes" / "starter.py").read_text()
    Path("mine.py").write_text(source.replace("def train(", "def later():\n    from parts import loss\n\n\ndef train("))
    Path("parts").mkdir()
    Path("parts/loss.py").write_text("WEIGHT = 1\n")
    mine = SimpleNamespace(**runpy.run_path("mine.py"))
    call(mine, *SHORT)
    Path("parts/loss.py").write_text("# Only a comment.\nWEIGHT   = 1\n")
    assert "changed" not in call(mine, *SHORT)
    Path("parts/loss.py").write_text("WEIGHT = 2\n")
    before = books()
    assert "The code has changed (parts/loss.py)" in refusal(mine, *SHORT) and books() == before
    for command, settings in (("evaluate", {}), ("train", {"steps": 3})):
        call(mine, command, *SHORT, **settings)
        assert "has changed since it trained step 2: parts/loss.py" in Path("run/report.html").read_text()
    call(mine, "export", "--run", "run", "--output", "model", format="hub")
    assert Path("model/parts/loss.py").read_text() == "WEIGHT = 2\n"


def test_so_is_one_to_the_package_and_a_new_release_is_none():
    call(starter, *SHORT)
    note = json.loads((file := Path("run/source/from-step-1/.package.json")).read_text())
    note["package"]["recipes/models/meshing.py"] = "another"
    file.write_text(json.dumps(note))
    assert "(recipes/models/meshing.py)" in refusal(starter, *SHORT)
    file.unlink()
    file.with_name("starter.py").write_text("print('release 0.2')")
    assert "another release" in call(starter, *SHORT)


@ALL
@pytest.mark.slow
def test_a_shared_model_neither_names_nor_locates_its_data_and_still_knows_it(recipe, tiny_spec, request):
    data = shutil.copytree(request.getfixturevalue(DATA[name_of(recipe)]), "secret-site")
    on_a_map = np.eye(4)
    on_a_map[:3, 3] = MAP
    change_frames(data, moved_by(on_a_map))
    own = {
        nerf: {"fit_exposure": True},
        sceneflow: {"val_share": 0.1},
        deepsdf: {"test_share": 0.1, "viewpoint": MAP.tolist()},
    }
    call(recipe, *tiny_spec(recipe), "--run", "run", data=data, steps=2, **own.get(recipe, {"test_share": 0.1}))
    call(recipe, "export", "--run", "run", "--output", "model", format="hub")
    split = json.loads(Path("run/checkpoints/step-2/state.json").read_text())["split"]
    names = [Path(name).name for name in split["train"] | split["held_out"]]
    for file, content in contents("model").items():
        assert not [
            word
            for word in (*names, "secret", "51234", "541234")
            if word.encode() in content and not re.search(rf"\.\d*{word}".encode(), content)
        ], file
    call(recipe, "evaluate", "--resume", "model", "--run", "scored", data=data)
    assert results("scored")["metrics"] == pytest.approx(results("run")["metrics"], rel=1e-4)
    assert "held_out" not in results("scored")
    call(recipe, "--resume", "model", "--run", "on", data=data, steps=3)
    assert results("on")["items"].keys() == results("run")["items"].keys()
    if recipe is nerf:
        cameras = "predict", "--resume", "model", "--input", f"{data}/transforms_test.json", "--output", "views"
        assert "set `data`" in refusal(nerf, *cameras)
        call(nerf, *cameras, data=data)
        np.testing.assert_allclose(
            Image.open("views/r_0.png"), np.asarray(Image.open("run/renders/r_0.png"), int), atol=1
        )


@pytest.mark.slow
def test_a_shared_metasdf_turns_its_input_as_the_run_does(tiny_spec):
    write_toy_shapes(Path("data"), 3)
    settings = {"data": "data", "align": True, "prepared_samples": 2000, "scan": "{method: robust, detail: false}"}
    call(metasdf, *tiny_spec(metasdf), "--run", "run", steps=60, pretrain=60, lr=3e-3, **settings)
    call(metasdf, "export", "--run", "run", "--output", "model", format="hub")
    np.save("cloud.npy", trimesh.load(min(Path("data").rglob("*.ply"))).sample(500)[:, [1, 2, 0]])
    attempt(metasdf, "predict", "--run", "run", "--input", "cloud.npy", "--output", "a.ply")
    shutil.rmtree("run/prepared")
    assert "alignment.npz" in refusal(metasdf, "predict", "--run", "run", "--input", "cloud.npy")
    attempt(metasdf, "predict", "--resume", "model", "--input", "cloud.npy", "--output", "b.ply")
    assert Path("a.ply").read_bytes() == Path("b.ply").read_bytes()
    mesh = metasdf.mesh_from(*metasdf.load_run("model"), "cloud.npy")
    np.testing.assert_allclose(mesh.vertices, trimesh.load("a.ply", process=False).vertices)


@pytest.mark.slow
def test_a_mesh_far_from_its_points_fails_and_is_named_in_the_report(tiny):
    call(deepsdf, *tiny, "--run", "run", steps=1)
    np.savetxt("ring.xyz", trimesh.creation.torus(1, 0.05).vertices)
    message = failure(deepsdf, "predict", "--run", "run", "--input", "ring.xyz", scan__detail=False)
    assert re.match("ring: its points lie .* from the mesh", message)
    assert "<b>ring</b>: its points lie" in Path("run/predictions/report.html").read_text()


@pytest.mark.parametrize("key", ["prior", "generate"])
def test_metasdf_refuses_deepsdfs_keys(key):
    Path("spec.yaml").write_text(f"{key}: false")
    assert f"unknown key '{key}'" in refusal(metasdf, "--spec", "spec.yaml")


@pytest.mark.parametrize("output", ["m.compressed.ply", "m.splat.ply", "m.sog", "m.html", "m.3mf", "m.npy"])
def test_an_output_is_of_the_format_that_its_name_says_or_is_refused(output):
    np.savetxt("ball.xyz", trimesh.creation.icosphere(2).vertices)
    assert "writes no" in refusal(deepsdf, "predict", "--spec", "single", "--input", "ball.xyz", "--output", output)
    assert not Path(output).exists()
