"""DeepSDF learns, and its commands give what users asked for."""

from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from accelerate import Accelerator
from scipy.spatial import cKDTree
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from trimesh.transformations import rotation_matrix

from benchmarks.deepsdf import trainer
from benchmarks.plain_deepsdf import PlainDecoder, plain_step
from benchmarks.scans import error
from common import draws
from common.state import TrainState
from recipes import deepsdf
from recipes.data.shapes.prepared import Shape
from recipes.data.shapes.sdf_samples import SampleStore
from recipes.data.splits import read_split
from recipes.io.ply import write_ply
from tests.helpers import assert_identical, attempt, call, failure, gap, losses, refusal, results, rows, steps, weights

SHIFT, SCALE = np.array([1000.0, -50, 7]), 40


@pytest.fixture(scope="module")
def trained(prepared, tmp_path_factory):
    run = tmp_path_factory.mktemp("trained")
    settings = {"steps": 900, "batch_size": 5, "eval_every": 450, "eval_train_every": 900, "eval_train_shapes": 2}
    schedules = {"decoder_lr__interval": 200, "code_lr__interval": 200}
    call(deepsdf, "--spec", "demo", "--run", run, data=prepared, resolution=48, **settings, **schedules)
    return run


@pytest.fixture(scope="module")
def unseen(prepared, trained):
    """A held-out shape, large and far from the origin."""
    (name,) = results(trained)["items"]
    mesh = trimesh.load_mesh(next(prepared.parent.rglob(f"generated-*/{name.split('/')[-1]}.ply")))
    return trimesh.Trimesh(mesh.vertices * SCALE + SHIFT, mesh.faces)


def predicted(run, path, **settings):
    call(deepsdf, "predict", "--run", run, "--input", path, "--output", "out", **settings)
    mesh = trimesh.load_mesh(f"out/{Path(path).stem}.ply")
    assert mesh.is_watertight
    assert mesh.volume > 0
    return mesh


def test_steps_match_the_plain_version(prepared):
    shapes = [Shape(name, prepared) for name in read_split(prepared / "splits/train.json")[:4]]
    store = SampleStore(shapes, 1, torch.device("cpu"))
    decoder = {"dims": [48] * 4, "latent_in": [2], "norm_layers": range(4), "dropout": []}
    spec = deepsdf.Spec(steps=9, decoder=decoder, code_length=8, samples_per_shape=100, code_weight=0.1, code_lr=5e-4)
    model, step = trainer(spec, store, Accelerator(cpu=True))
    model.decoder.layers[-1].bias.data.zero_()
    plain, latents = PlainDecoder(8, 48, 4, 0.0), torch.nn.Embedding(4, 8, max_norm=1.0)
    plain.copy_weights(model.decoder.state_dict())
    latents.load_state_dict({"weight": model.latents})
    optimizer, clock = torch.optim.Adam([*plain.parameters(), *latents.parameters()], lr=5e-4), TrainState(spec, 4)
    for index in range(5):
        shape_ids = clock.next_batch()
        samples = store.draw(shape_ids, draws.integers(torch.arange(4), 100, 0, "samples", index))
        clock.advance(plain_step(plain, latents, optimizer, shape_ids, samples, 0.1 * (index + 1) / 100))
        assert step() == pytest.approx(clock.epoch_losses[-1], rel=1e-5)
    torch.testing.assert_close(model.latents, latents.weight, rtol=0, atol=1e-5)


def test_errors_are_the_clamped_difference_and_bounds_are_one_sided():
    sdf, truth = torch.rand(2, 1000, generator=torch.Generator().manual_seed(0)) * 0.6 - 0.3
    clamped = sdf.clamp(-0.1, 0.1)
    torch.testing.assert_close(deepsdf.violation(clamped, truth, truth, 0.1), (clamped - truth.clamp(-0.1, 0.1)).abs())
    torch.testing.assert_close(deepsdf.violation(sdf, 0 * sdf, sdf + torch.inf, 0.1), (-sdf).relu())


def test_a_warp_moves_each_axis_by_its_own_polynomial():
    points, bends = torch.rand(1, 50, 3), torch.eye(deepsdf.NUM_BENDS)
    moves = (deepsdf.bent(points.expand(len(bends), -1, -1), bends) - points).flatten(1)
    assert torch.linalg.matrix_rank(moves.double(), rtol=1e-6) == deepsdf.NUM_BENDS
    assert torch.equal(deepsdf.bent(points, 0 * bends[:1]), points)


def test_it_learns_shapes_that_it_has_not_seen(trained):
    scores = results(trained)["metrics"]
    assert np.mean(losses(trained)[-20:]) < losses(trained)[0] / 8
    assert scores["chamfer_x1000"] < 2
    assert min(scores["iou"], scores["normal_consistency"]) > 0.85
    assert [row["step"] for row in rows(trained) if "loss" not in row] == [450, 900]


def test_tensorboard_has_what_the_original_logs(trained):
    tags = EventAccumulator(str(trained / "tensorboard")).Reload().Tags()
    expected = {
        "train/loss",
        "train/sdf_loss",
        "train/code_loss",
        "train/decoder_lr",
        "train/code_lr",
        "train/code_norm",
    }
    expected |= {"weight_norm/decoder.layers.0.weight", "gradient_norm/decoder", "gradient_norm/latents"}
    expected |= {
        f"{part}/{name}" for part in ("train", "test") for name in ("chamfer_x1000", "point_distance_p99", "seconds")
    }
    assert expected <= set(tags["scalars"])
    assert {"train/point_distances", "test/point_distances", "test/fits"} <= set(tags["images"])
    assert tags["graph"]


@pytest.mark.parametrize("kind", ["mesh", "cloud", "cloud with inward normals"])
def test_predict_lies_on_its_input(trained, unseen, kind):
    points, faces = trimesh.sample.sample_surface(unseen, 500, seed=0)
    if kind == "mesh":
        write_ply(Path("in.ply"), unseen.vertices, unseen.faces)
    else:
        write_ply(Path("in.ply"), points, normals=None if kind == "cloud" else -unseen.face_normals[faces])
    assert gap(unseen, predicted(trained, "in.ply")) < 0.012


def test_predict_takes_a_sample_file_back_to_its_own_units(trained, prepared, unseen):
    (name,) = results(trained)["items"]
    mesh = predicted(trained, prepared / "SdfSamples" / f"{name}.npz")
    assert gap(unseen, mesh.apply_scale(SCALE).apply_translation(SHIFT)) < 0.012


def test_a_scan_from_one_side_is_completed(trained, unseen):
    points, faces = trimesh.sample.sample_surface(unseen, 4000, seed=0)
    eye = SHIFT + SCALE * np.array([4, 0, -1])
    seen = ((eye - points) * unseen.face_normals[faces]).sum(axis=1) > 0
    np.savetxt("scan.xyz", points[seen])
    mesh = predicted(trained, "scan.xyz", viewpoint=eye.tolist())
    hidden = points[~seen]
    assert cKDTree(mesh.vertices).query(hidden)[0].mean() < cKDTree(points[seen]).query(hidden)[0].mean() / 3
    assert mesh.volume == pytest.approx(unseen.volume, rel=0.25)


def test_a_turned_noisy_scan_with_outliers_is_followed_and_its_row_gives_its_shape_again(trained, unseen):
    random, turned = np.random.default_rng(0), unseen.copy().apply_transform(rotation_matrix(2, [1, 2, 0], SHIFT))
    points = random.normal(trimesh.sample.sample_surface(turned, 4000, seed=0)[0], 0.003 * turned.extents.max())
    np.save("scan.npy", np.vstack([points, random.normal(SHIFT + 4 * SCALE, 1, (60, 3))]))
    assert error(predicted(trained, "scan.npy", resolution=96), turned, 2000) < 0.12  # The points are 0.24 % off.
    call(deepsdf, "predict", "--run", trained, "--output", "again", generate__codes="out/fits.csv")
    assert gap(turned, trimesh.load_mesh("again/scan.ply")) < 0.012
    failure(deepsdf, "predict", "--run", trained, "--input", "scan.npy", "--output", "out", scan__method="original")
    assert gap(turned, trimesh.load_mesh("out/scan.ply")) > 0.05


def test_the_table_under_a_shape_is_left_out(trained, unseen):
    random, size = np.random.default_rng(0), unseen.extents.max()
    table = random.uniform(-1.2, 1.2, (4000, 3)) * [size, size, 0] + [*unseen.centroid[:2], unseen.bounds[0, 2]]
    points = np.vstack([trimesh.sample.sample_surface(unseen, 2000, seed=0)[0], table])
    np.save("scan.npy", random.normal(points, 0.001 * size))
    assert error(predicted(trained, "scan.npy", resolution=96), unseen, 2000) < 0.25


def test_a_scan_of_something_else_fails(trained):
    np.save("ring.npy", trimesh.sample.sample_surface(trimesh.creation.torus(1, 0.15), 600, seed=0)[0])
    assert "ring: the model's own shape lies" in failure(deepsdf, "predict", "--run", trained, "--input", "ring.npy")


def test_a_blend_passes_from_one_input_to_the_other(trained, unseen):
    unseen.export("a.stl")
    unseen.copy().apply_scale(2).export("b.stl")
    call(deepsdf, "predict", "--run", trained, "--input", "a.stl", "b.stl", "--output", "out", blend=2, fit__steps=20)
    meshes = [trimesh.load_mesh(f"out/{name}.ply") for name in ("a", "a-to-b-01", "a-to-b-02", "b")]
    assert [mesh.scale / meshes[0].scale for mesh in meshes] == pytest.approx([1, 4 / 3, 5 / 3, 2], rel=0.03)
    assert [mesh.centroid[0] / 1000 for mesh in meshes] == pytest.approx([1, 4 / 3, 5 / 3, 2], rel=0.01)


def test_without_input_the_training_shapes_come_back_in_their_own_units(trained, prepared):
    call(deepsdf, "predict", "--run", trained, "--output", "out")
    paths = sorted(Path("out").glob("*.ply"))
    assert len(paths) == 11
    for path in paths[:3]:
        assert (
            gap(trimesh.load_mesh(next(prepared.parent.rglob(f"generated-*/{path.name}"))), trimesh.load_mesh(path))
            < 0.01
        )


def test_inputs_of_one_name_do_not_replace_each_other_or_themselves(trained, unseen):
    inputs = ["x/scan.ply", "y/scan.ply", "y/scan.stl"]
    for name in inputs:
        Path(name).parent.mkdir(exist_ok=True)
        unseen.export(name)
    attempt(deepsdf, "predict", "--run", trained, "--input", *inputs, "--output", "out", fit__steps=1)
    assert len(list(Path("out").glob("*.ply"))) == 3
    assert "replace the input" in refusal(deepsdf, "predict", "--run", trained, "--input", inputs[0], "--output", "x")


def test_a_bad_input_stops_predict_before_any_work(trained, unseen):
    unseen.export("good.stl")
    np.savetxt("flat.xyz", np.random.default_rng(0).random((50, 2)) @ [[1, 2, 3], [0, 1, 1]])
    for name, told in (("absent.ply", "no such file"), ("flat.xyz", "one plane")):
        assert told in refusal(deepsdf, "predict", "--run", trained, "--input", "good.stl", name, "--output", "out")
    assert not Path("out").exists()


def test_chunks_within_a_shape_do_not_change_the_losses(tiny, monkeypatch):
    call(deepsdf, *tiny, "--run", "whole")
    monkeypatch.setattr(deepsdf, "chunk_size", lambda *_: 10)
    call(deepsdf, *tiny, "--run", "cut")
    np.testing.assert_allclose(losses("cut"), losses("whole"), rtol=1e-5)


@pytest.mark.slow
def test_snapshots_and_the_best_outlive_pruning(tiny):
    settings = {
        "keep_checkpoints": 1,
        "snapshots": "[1 epochs]",
        "snapshot_every": 5,
        "test_share": 0.1,
        "val_share": 0.1,
        "eval_every": 3,
    }
    call(deepsdf, *tiny, "--run", "run", **settings)
    best = min((row["val/chamfer_x1000"], row["step"]) for row in rows("run") if "val/chamfer_x1000" in row)[1]
    assert set(steps("run")) == {1, 5, 10, 12, best}
    call(deepsdf, "evaluate", "--run", "run", "--resume", "best")
    assert results("run")["step"] == best


def test_a_spec_that_does_not_fit_is_refused_by_key_and_changes_nothing(tiny):
    call(deepsdf, *tiny, "--run", "run")
    spec = Path("run/spec.json").read_bytes()
    assert "decoder.use_tanh=False" in refusal(deepsdf, "--run", "run", decoder__use_tanh=True)
    assert "other training shapes" in refusal(deepsdf, "--run", "run", test_share=0.3, steps=13)
    assert Path("run/spec.json").read_bytes() == spec


def test_init_from_takes_what_fits_and_lists_the_rest(tiny):
    call(deepsdf, *tiny, "--run", "old")
    printed = call(deepsdf, *tiny, "--run", "new", init_from="old", test_share=0.1, steps=1, decoder_lr=0)
    assert "left out: latents has shape [12, 6], not [11, 6]" in printed
    assert_identical(weights("new")["decoder.layers.1.weight"], weights("old")["decoder.layers.1.weight"])


def test_samples_on_disk_give_the_losses_of_those_in_memory(tiny):
    call(deepsdf, *tiny, "--run", "memory")
    call(deepsdf, *tiny, "--run", "disk", memory_gb=0)
    np.testing.assert_allclose(losses("disk"), losses("memory"), rtol=1e-5)
