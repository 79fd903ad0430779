"""From a user's scan to a mesh and its table, the tools of the shape space, aligning, and scoring other methods."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

from benchmarks.scans import error
from recipes import SPECS, deepsdf, metasdf
from recipes.commands import codes
from recipes.data.shapes.codes import read_codes
from recipes.data.shapes.observations import Observations
from recipes.data.shapes.prepared import Shape
from recipes.data.shapes.scanned import Scan
from recipes.evaluation.fits import Fit
from recipes.io.clouds import GEOMETRY_SUFFIXES
from recipes.io.inputs import list_inputs
from recipes.io.meshes import read_mesh
from recipes.io.ply import write_ply
from recipes.models.geometry import Frame
from tests.helpers import TINY, call, refusal, results

RING = trimesh.creation.torus(30, 12, 64, 64).apply_translation([5e5, 4e6, 90])


def table(folder):
    return {row["name"]: row for row in csv.DictReader(Path(folder, "fits.csv").read_text().splitlines())}


@pytest.fixture(scope="module")
def small(prepared, tmp_path_factory):
    """A run that is just good enough to have surfaces."""
    folder = tmp_path_factory.mktemp("small")
    (folder / "tiny.yaml").write_text(f"data: {prepared}\n{TINY['deepsdf']}")
    settings = {"steps": 150, "decoder_lr": 2e-3, "test_share": 0.1, "checkpoint_every": "null", "eikonal_weight": 0}
    call(deepsdf, "--spec", folder / "tiny.yaml", "--run", folder / "run", **settings)
    return folder / "run"


@pytest.mark.slow
@pytest.mark.parametrize("with_normals", [False, True])
def test_one_cloud_becomes_a_mesh_without_training(with_normals):
    points, faces = trimesh.sample.sample_surface(RING, 1500, seed=0)
    points = np.vstack([np.random.default_rng(0).normal(points, 0.3), points[0] + 900])
    write_ply(Path("=ring.ply"), points, normals=RING.face_normals[[*faces, 0]] if with_normals else None)
    printed = call(deepsdf, "predict", "--spec", "single", "--input", "=ring.ply", resolution=64)
    mesh = read_mesh(Path("runs/deepsdf/single/predictions/=ring.ply"))
    assert (mesh.is_watertight, mesh.euler_number) == (True, 0)
    assert error(mesh, RING, 2000) < 0.2  # The points themselves are 0.28 % off.
    assert "left out 1 of its 1,501 points" in printed and "warning" not in printed
    row = table("runs/deepsdf/single/predictions")["'=ring"]
    exact = trimesh.proximity.closest_point_naive(mesh, points[:-1:10])[1].mean()
    assert float(row["distance"]) == pytest.approx(exact, rel=0.2)
    assert 0.97 < float(row["inlier_share"]) < 1


def test_a_table_of_fits_is_no_input_and_a_few_points_are_no_evidence():
    Path("scans").mkdir()
    np.save("scans/few.npy", RING.vertices[::131])
    Path("scans/fits.csv").write_text("name,distance\n")
    assert list_inputs([Path("scans")], GEOMETRY_SUFFIXES) == [Path("scans/few.npy")]
    assert "it has only 32 points" in Fit(Frame()).measure(Scan(np.load("scans/few.npy")), RING).doubts


@pytest.mark.slow
def test_a_fit_keeps_the_turn_of_an_aligned_sample_file(small):
    spec, model = deepsdf.load_run(small)
    frame = Frame(np.ones(3), 2.0, Rotation.from_rotvec([1, 2, 3]).as_matrix())
    seen = Observations.of_samples((np.full((9, 4), 0.01),), frame)
    found = codes.reconstruct(spec, model, deepsdf.fit, codes.prior_of(model), seen)[1].frame
    np.testing.assert_allclose(found.restore(np.eye(3)), frame.restore(np.eye(3)))


def test_without_a_model_only_predict_on_enough_points_works():
    np.save("few.npy", RING.vertices[::70])
    assert "no model" in refusal(deepsdf, "--spec", "single")
    assert "100 or more" in refusal(deepsdf, "predict", "--spec", "single", "--input", "few.npy")


@pytest.mark.parametrize("recipe", [deepsdf, metasdf])
def test_the_scan_method_follows_its_own_key_alone(recipe):
    def method(name, *settings):
        arguments = ["--spec", name, *(f"--set={x}" for x in settings)]
        bundled = SPECS / recipe.__name__.split(".")[-1]
        return recipe.cli.parse(recipe.Spec, "x.py", "", bundled, recipe.legacy, arguments)[1].scan.method

    others = ["true_frame=true"] if recipe is metasdf else ["fit.lr=0.005", "fit.start=zero", "fit.squared=false"]
    assert (
        method("fast", *others)
        == method("fast", "normalized=true")
        == method("paper", "scan.method=robust")
        == "robust"
    )
    assert (
        method("paper") == method("paper", "true_frame=false" if recipe is metasdf else "fit.lr=0.0049") == "original"
    )


def test_the_table_of_codes_gives_the_same_meshes_again_however_it_was_saved(small):
    names = json.loads((small / "checkpoints/step-150/state.json").read_text())["shapes"]["train"]
    first, second = (name.rpartition("/")[2] for name in names[:2])
    for name in (first, second.upper()):
        call(deepsdf, "predict", "--run", small, "--output", "out", generate__shapes=name)
    assert list(table("out")) == [first, second] == sorted(path.stem for path in Path("out").glob("*.ply"))

    text = Path("out/fits.csv").read_text().replace(",", ";").replace(".", ",").replace("code_", "Code_")
    Path("codes.csv").write_text(f"My codes\n{text};;\n", encoding="utf-8-sig", newline="\r\n")
    call(deepsdf, "predict", "--run", small, "--output", "again", generate__codes="codes.csv")
    for name in (first, second):
        assert Path(f"again/{name}.ply").read_bytes() == Path(f"out/{name}.ply").read_bytes()


def test_the_mean_modes_and_samples_are_meshed(small):
    settings = {"generate__mean": True, "generate__modes": 1, "generate__samples": 2}
    call(deepsdf, "predict", "--run", small, "--output", "out", **settings)
    codes = {name: code for name, (code, _) in read_codes(Path("out/fits.csv"), 6).items()}
    assert list(codes) == ["mean", "mode-1-minus", "mode-1-plus", "sample-001", "sample-002"]
    mean = deepsdf.load_run(small)[1].latents.detach().renorm(2, 0, 0.9).mean(dim=0)
    np.testing.assert_allclose(
        [codes["mean"], (codes["mode-1-minus"] + codes["mode-1-plus"]) / 2], [mean] * 2, atol=1e-6
    )
    np.save("given.npy", codes["sample-002"])
    call(deepsdf, "predict", "--run", small, "--output", "one.ply", generate__codes="given.npy")
    assert Path("one.ply").read_bytes() == Path("out/sample-002.ply").read_bytes() != Path("out/mean.ply").read_bytes()


def test_bad_requests_for_shapes_are_refused_before_any_work(small):
    np.save("short.npy", np.zeros(5))
    Path("pose.csv").write_text("scale," + ",".join(f"code_{k}" for k in range(6)) + "\n2,0,0,0,0,0,0")
    for key, value, told in [
        ("shapes", "absent", "no training shape is called absent"),
        ("modes", 7, "only 6"),
        ("codes", "short.npy", "not 6 finite numbers"),
        ("codes", "pose.csv", "not a scale, an offset and a rotation"),
    ]:
        assert told in refusal(deepsdf, "predict", "--run", small, "--output", "out", **{f"generate__{key}": value})
    assert not Path("out").exists()


def test_our_own_meshes_score_as_anothers_just_as_they_did_and_a_missing_one_is_refused(small):
    shutil.copytree(small, "run")
    own = results("run")
    (path,) = Path(shutil.copytree("run/meshes", "theirs")).glob("*.ply")
    call(deepsdf, "evaluate", "--run", "run", "--input", "theirs")
    for name in ("chamfer_x1000", "iou", "f_score"):
        assert results("run")["metrics"][name] == pytest.approx(own["metrics"][name], rel=0.03)
    assert json.loads(Path("run/own-results.json").read_text()) == own
    assert "not of this run" in Path("run/report.html").read_text()
    path.rename("theirs/other.ply")
    assert f"no mesh for 1 of the 1 held-out shapes: {path.stem}" in refusal(
        deepsdf, "evaluate", "--run", "run", "--input", "theirs"
    )


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [deepsdf, metasdf])
def test_the_truth_scores_perfectly_without_a_model_even_inside_out(recipe, prepared):
    (source,) = prepared.parent.rglob("generated-12")
    Path("theirs").mkdir()
    for path in source.glob("*.ply"):
        mesh = read_mesh(path)
        trimesh.Trimesh(mesh.vertices, mesh.faces[:, ::-1]).export(f"theirs/{path.stem.upper()}.stl")
    call(recipe, "evaluate", "--spec", "demo", "--run", "run", "--input", "theirs", data=prepared, test_share=0.1)
    assert min(results("run")["metrics"][name] for name in ("iou", "f_score")) > 0.98


def test_load_run_opens_an_experiment_of_the_original(small):
    call(deepsdf, "export", "--run", small, "--output", "experiment")
    ours = deepsdf.load_run(small)[1]
    for path in ("experiment", "experiment/ModelParameters/latest.pth"):
        spec, model = deepsdf.load_run(path)
        assert model.latents.equal(ours.latents) and spec.scan.method == "original"


@pytest.mark.slow
def test_prepare_turns_meshes_alike_and_later_ones_as_the_first():
    random, turns = np.random.default_rng(0), {}
    Path("meshes").mkdir()

    def add(name):
        sizes = random.uniform(0.85, 1.15, 3) * [3, 2, 1]
        arms = [
            trimesh.creation.box(bounds=[[0, 0, 0], 0.6 + size * axis])
            for size, axis in zip(sizes, np.eye(3), strict=True)
        ]
        mesh, turns[name] = trimesh.util.concatenate(arms), Rotation.random(random_state=random).as_matrix()
        trimesh.Trimesh(mesh.vertices @ turns[name].T * random.uniform(1, 9) + 50, mesh.faces).export(
            f"meshes/{name}.ply"
        )

    def prepare(**settings):
        settings |= {"data": "meshes", "prepared_samples": 500}
        call(deepsdf, "prepare", "--spec", "fast", "--output", "out", **settings)
        names = [
            x.relative_to("out/SdfSamples").with_suffix("").as_posix() for x in Path("out/SdfSamples").rglob("*.npz")
        ]
        return {name.rpartition("/")[2]: Shape(name, Path("out")) for name in names}

    for name in "abcde":
        add(name)
    assert prepare()["a"].frame().rotation is None
    assert "prepared without it" in refusal(deepsdf, "--spec", "fast", "--run", "run", data="out", align=True)
    prepare(align=True)
    add("later")
    shapes = prepare(align=True)
    results = Rotation.from_matrix([shapes[name].frame().rotation @ turn for name, turn in turns.items()])
    assert np.degrees((results * results[0].inv()).magnitude()).max() < 6
    surface, solid = shapes["later"].surface(), shapes["later"].solid()
    heights = solid.signed_distance(surface.points[:300] + 0.002 * surface.normals[:300])
    assert np.median(heights) == pytest.approx(0.002, rel=0.01)
