"""From folders of meshes to prepared shapes."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh

from recipes import deepsdf
from recipes.data.shapes.prepared import Shape
from recipes.data.shapes.sdf_samples import SampleStore
from recipes.data.splits import MeshFolder, read_split, seeded_share
from tests.helpers import call, contents, failure, refusal, steps

PREPARE = "prepare", "--spec", "demo", "--output", "out", "--set", "data=meshes", "--set", "prepared_samples=2000"


def write_boxes(*names):
    for index, name in enumerate(names):
        Path("meshes", name).parent.mkdir(parents=True, exist_ok=True)
        trimesh.creation.box([1 + index, 2, 3]).export(Path("meshes", name))


def write_split(name, ids):
    Path(name).write_text(json.dumps({"set": ids}), encoding="utf-8-sig")
    return name


def test_prepared_files_are_the_originals_and_match_a_closed_form():
    Path("meshes").mkdir()
    trimesh.creation.icosphere(4, 20).apply_translation([100, 0, -5]).export("meshes/ball.ply")
    call(deepsdf, *PREPARE, prepared_samples=50000)
    radius, frame = 1 / 1.03, np.load("out/NormalizationParameters/meshes/all/ball.npz")
    np.testing.assert_allclose(frame["offset"], [-100, 0, 5], atol=1e-4)
    assert frame["scale"].item() == pytest.approx(radius / 20, rel=1e-5)
    surface = trimesh.load("out/SurfaceSamples/meshes/all/ball.ply").vertices
    np.testing.assert_allclose(np.linalg.norm(surface - [100, 0, -5], axis=1), np.full(30000, 20), rtol=2e-3)

    samples = np.load("out/SdfSamples/meshes/all/ball.npz")
    rows = np.vstack([samples["pos"], samples["neg"]])
    assert (rows.shape, rows.dtype) == ((50000, 4), np.float32)
    assert samples["pos"][:, 3].min() >= 0 > samples["neg"][:, 3].max()
    np.testing.assert_allclose(rows[:, 3], np.linalg.norm(rows[:, :3], axis=1) - radius, atol=2e-3)
    # Within 0.02: 63 % of the narrow noise, 22 % of the wide, and 6 % of the uniform samples.
    assert np.mean(np.abs(rows[:, 3]) < 0.02) == pytest.approx(0.47 * 0.629 + 0.47 * 0.223 + 0.06 * 0.059, abs=0.01)


def test_prepare_names_unusable_meshes_and_redoes_only_what_is_missing_or_changed():
    write_boxes("a.obj", "b.STL", "c.off", "d.ply")
    for name, content in (("empty.ply", ""), ("nan.obj", "v 0 0 nan\nv 1 0 0\nv 0 1 0\nf 1 2 3"), ("._a.obj", "x")):
        Path("meshes", name).write_text(content)
    before = contents("meshes")
    printed = failure(deepsdf, *PREPARE)
    assert [name for name in ("empty.ply", "nan.obj", "._a") if name in printed] == ["empty.ply", "nan.obj"]
    assert len(read_split(Path("out/splits/train.json")) + read_split(Path("out/splits/test.json"))) == 4
    assert contents("meshes") == before

    files = sorted(Path("out/SdfSamples").rglob("*.npz"))
    old = [(path.stat().st_mtime_ns, np.load(path)["neg"].tobytes()) for path in files]
    Path("out/NormalizationParameters/meshes/all/b.npz").unlink()
    trimesh.creation.icosphere(1).export("meshes/c.off")
    failure(deepsdf, *PREPARE)
    new = [(path.stat().st_mtime_ns, np.load(path)["neg"].tobytes()) for path in files]
    assert [(a[0] == b[0], a[1] == b[1]) for a, b in zip(old, new, strict=True)] == [(1, 1), (0, 1), (0, 0), (1, 1)]


def test_shapenet_is_found_by_class_and_id():
    model = "models/model_normalized.obj"
    write_boxes(f"0300/abc/{model}", f"0300/def/{model}", f"0400/abc/{model}")
    folder = MeshFolder(Path("meshes").resolve())
    assert list(folder.named) == ["meshes/0300/abc", "meshes/0300/def", "meshes/0400/abc"]
    assert folder.find("ShapeNetV2/0400/ABC") == Path("meshes/0400/abc", model).resolve()
    assert folder.find("ShapeNetV2/0400/def") is None


def test_meshes_of_one_stem_stay_apart_and_are_found_by_their_names():
    write_boxes("a.obj", "a.stl", "b.obj", "x/b.obj", "x/c.obj", "y/b.obj", "z/d/e/f.obj", "z/d/e/g.obj")
    folder = MeshFolder(Path("meshes").resolve())
    assert len(folder.named) == 8
    assert {name: folder.find(name) for name in folder.named} == folder.named


def test_the_held_out_share_is_seeded_and_barely_moves_when_shapes_are_added():
    names = [f"shape{index}" for index in range(100)]
    assert seeded_share(names, 10, 0) != seeded_share(names, 10, 1)
    assert len(set(seeded_share(names, 10, 0)) & set(seeded_share(["new", *names], 10, 0))) >= 9


def test_a_split_keeps_its_order_and_the_rest_is_for_training():
    write_boxes("a.obj", "b.obj", "c.obj", "17.obj")
    call(deepsdf, *PREPARE, test_split=write_split("test.json", {"boxes": ["c", 17]}))
    assert read_split(Path("out/splits/test.json")) == ["set/boxes/c", "set/boxes/17"]
    assert read_split(Path("out/splits/train.json")) == ["meshes/all/a", "meshes/all/b"]


@pytest.mark.parametrize(
    ("ids", "told"),
    [
        ({"boxes": ["a", "x", "y"]}, "2 of 3 shapes that are not in"),
        ({"boxes": ["../a"]}, "not a name of something inside"),
        ({"/tmp": ["a"]}, "not a name of something inside"),
        (["a"], "lists of ids by class"),
    ],
)
def test_a_bad_split_is_refused_before_anything_is_prepared(ids, told):
    write_boxes("a.obj", "b.obj")
    message = refusal(deepsdf, *PREPARE, train_split=write_split("train.json", ids))
    assert "train.json" in message
    assert told in message
    assert not Path("out").exists()


@pytest.mark.parametrize("kept", [0, 5000])
@pytest.mark.parametrize("part", ["train", "test"])
@pytest.mark.parametrize("memory_gb", [0, 1])
def test_a_damaged_sample_file_is_named_before_training(tiny, prepared, kept, part, memory_gb):
    shutil.copytree(prepared, "data")
    file = Path("data/SdfSamples", read_split(prepared / "splits" / f"{part}.json")[0] + ".npz")
    file.write_bytes(file.read_bytes()[:kept])
    settings = {"data": "data", "test_split": "data/splits/test.json", "memory_gb": memory_gb}
    assert str(file) in refusal(deepsdf, *tiny, "--run", "run", **settings)
    assert not steps("run")


@pytest.mark.parametrize("memory_gb", [0, 1])
def test_half_the_drawn_samples_are_inside_and_none_is_nan(memory_gb):
    shapes = [Shape(f"d/c/{name}", Path()) for name in "ab"]
    Path("SdfSamples/d/c").mkdir(parents=True)
    np.savez(shapes[0].file("SdfSamples"), pos=[[0, 0, 0, 1], [0, 0, 0, np.nan], [0, 0, 0, 2]], neg=[[0, 0, 0, -3.0]])
    np.savez(shapes[1].file("SdfSamples"), pos=[[0, 0, 0, 4.0]], neg=[])
    drawn = SampleStore(shapes, memory_gb, torch.device("cpu")).draw(
        torch.tensor([1, 0]), torch.tensor([[0, 0, 1, 1]] * 2)
    )
    assert drawn[..., 3].tolist() == [[4, 4, 4, 4], [1, -3, 2, -3]]


def test_preparing_into_the_data_folder_takes_up_new_meshes_and_no_outputs():
    write_boxes("a.obj", "b.obj", "runs/old/meshes/a.ply")
    Path("meshes/runs/old/train.log").touch()
    assert "2 shapes are ready" in call(deepsdf, *PREPARE, "--output", "meshes")
    write_boxes("c.obj")
    Path("meshes/SdfSamples/meshes/all/a.npz").write_bytes(b"PK")
    assert "3 shapes are ready" in call(deepsdf, *PREPARE, "--output", "meshes")
    assert sum(map(len, Shape("meshes/all/a", Path("meshes")).samples())) == 2000


def test_partly_prepared_data_is_refused(tiny, monkeypatch):
    write_boxes("a.obj", "b.obj")
    call(deepsdf, *PREPARE)
    monkeypatch.setattr(Shape, "is_prepared", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit):
        deepsdf.main(PREPARE)
    assert "partly prepared" in refusal(deepsdf, *tiny, data="out")


def test_scoring_on_other_data_leaves_a_runs_own_shapes_alone(tiny):
    write_boxes("a.obj", "b.obj")
    call(deepsdf, *tiny, "--run", "run", data="meshes", prepared_samples=500, steps=1)
    before = contents("run/prepared")
    Path("meshes").rename("first")
    write_boxes("b.obj", "a.obj")
    call(deepsdf, "evaluate", "--run", "run", data=Path("meshes").rename("second"), test_share=0.5)
    assert contents("run/prepared") == before
