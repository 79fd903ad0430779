"""MetaSDF and FS-SDF learn, and their commands give what users asked for."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import trimesh
from accelerate import Accelerator

from benchmarks.metasdf import trainer
from benchmarks.plain_metasdf import PlainFsSdf
from common import checkpoints
from common.state import TrainState
from recipes import metasdf
from recipes.data.shapes.prepared import Shape
from recipes.data.shapes.tasks import Tasks
from recipes.data.splits import read_split
from recipes.evaluation.surfaces import occupancy_scores
from recipes.models.solids import Solid
from tests.helpers import assert_identical, attempt, call, failure, gap, losses, refusal, results, rows, weights

CPU = torch.device("cpu")
PLAIN = {"encoder__kind": "none", "freeze_encoder": False, "pretrain": "null"}


@pytest.fixture
def tiny(tiny_spec):
    return tiny_spec(metasdf)


@pytest.fixture
def shapes(prepared):
    return [Shape(name, prepared) for name in read_split(prepared / "splits/train.json")[:2]]


@pytest.fixture(scope="module")
def trained(prepared, tmp_path_factory):
    run = tmp_path_factory.mktemp("trained")
    call(metasdf, "--spec", "demo", "--run", run, data=prepared, resolution=40)
    return run


def part(run, name, step=None):
    return {key: x for key, x in weights(run, step).items() if key.startswith(name)}


def test_meta_training_steps_match_the_plain_version(shapes):
    spec = metasdf.Spec(steps=3, queries=50, points=40, encoder={"voxels": 16}, inner={"steps": 2, "lr": 1e-5}, lr=1e-6)
    tasks = Tasks(spec, shapes, CPU)
    model, step = trainer(spec, tasks, Accelerator(cpu=True))
    plain, clock = PlainFsSdf(model).eval(), TrainState(spec, 2)
    optimizer = torch.optim.Adam(plain.parameters(), lr=1e-6)
    for index in range(3):
        context, queries = tasks.draw(clock.next_batch(), torch.arange(2), "train", index)
        optimizer.zero_grad()
        (loss := plain.loss(context[..., :3], queries, 8)).backward()
        optimizer.step()
        clock.advance(0.0)
        assert step() == pytest.approx(loss.item(), rel=1e-3)


def test_a_huber_step_is_the_closed_form_and_shrinks_with_the_error():
    spec = metasdf.Spec(encoder={"kind": "none"}, inner={"steps": 1, "rates": "global", "lr": 1e-4, "huber": 0.1})
    model, points = metasdf.MetaLearner(spec), torch.rand(1, 50, 3, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        sdf = model.sdf(model.decoder(points))
        for error, slope in ((0.01, 1), (0.05, 5), (3.0, 10)):
            bias = metasdf.adapt(spec, model, points, sdf - error, 1)[-1]
            assert bias.item() == pytest.approx(-1e-4 * slope, rel=1e-3)


def test_tasks_are_placed_by_their_cloud_and_keep_their_distances(shapes):
    augment = {"rotation": 180, "mirror": True}
    spec = metasdf.Spec(points=20000, queries=200, extent=0.8, augment=augment)
    context, queries = Tasks(spec, shapes, CPU).draw(torch.arange(2), torch.arange(2), augment=True)
    lowest, highest = context[..., :3].aminmax(dim=1)
    torch.testing.assert_close(lowest, -highest)
    assert highest.amax(dim=1).tolist() == pytest.approx([0.4, 0.4])
    nearest = torch.cdist(queries[..., :3], context[..., :3]).amin(dim=2)
    torch.testing.assert_close(queries[..., 3].abs(), nearest, rtol=0, atol=0.012)
    assert len(context[0].unique(dim=0)) == 20000


def test_noise_has_its_size_and_touches_only_the_context(shapes):
    clean, noisy = (
        Tasks(metasdf.Spec(queries=9, noise=x), shapes, CPU).draw(torch.arange(2), torch.arange(2)) for x in (0, 0.02)
    )
    assert (noisy[0] - clean[0])[..., :3].std().item() == pytest.approx(0.02, rel=0.05)
    assert torch.equal(noisy[1], clean[1])


@pytest.mark.slow
def test_scores_of_two_balls_have_their_closed_form():
    truth, smaller = trimesh.creation.icosphere(4, 0.8), trimesh.creation.icosphere(4, 0.72)
    (scores,) = occupancy_scores(None, Solid.of_closed_mesh(truth.vertices, truth.faces), [smaller], near=0.06)
    expected = {"iou": 0.9**3, "chamfer_l1": 0.05, "chamfer_l2": 0.05**2, "normal_consistency": 1, "f_score": 1}
    assert scores == pytest.approx(expected, rel=0.01)


def test_it_learns_and_adaptation_helps(trained):
    scores = results(trained)["metrics"]
    assert scores["iou"] > max(0.75, scores["iou_unadapted"])
    assert scores["chamfer_l2"] < scores["chamfer_l2_unadapted"]
    assert len(scores) == 10
    stages = ["meta_loss" in row for row in rows(trained) if "loss" in row]
    assert stages == [False] * 600 + [True] * 400


@pytest.mark.parametrize(
    "settings",
    [
        {"decoder__kind": "pe", "decoder__loss": "composite", "context": "dense"},
        {"decoder__kind": "relu", "decoder__loss": "l1", "context": "levelset", "inner__first_order": True},
    ],
)
@pytest.mark.slow
def test_plain_metasdf_learns(tiny, settings):
    sizes = {
        "steps": 700,
        "queries": 200,
        "points": 100,
        "decoder__dims": "48,48,48",
        "inner__lr": 5e-3,
        "test_share": 0.1,
    }
    call(metasdf, *tiny, "--run", "run", **PLAIN, **sizes, **settings, lr=5e-3, resolution=24, checkpoint_every="null")
    wrong = [row["sign_error"] for row in rows("run")]
    assert np.mean(wrong[-20:]) < 0.8 * np.mean(wrong[:3])
    assert results("run")["metrics"]["iou"] > 0.4


def test_the_stages_in_one_run_freeze_the_encoder_and_restart_adam(tiny):
    call(metasdf, *tiny, "--run", "run", pretrain=4, freeze_encoder=True)
    assert_identical(part("run", "encoder", 12), part("run", "encoder", 4))
    assert all((rate == 1e-3).all() for rate in part("run", "rates", 4).values())
    assert all((rate != 1e-3).any() for rate in part("run", "rates", 12).values())
    moments = safetensors.torch.load_file("run/checkpoints/step-12/optimizer.safetensors")
    assert {(key.split(".")[0], x.item()) for key, x in moments.items() if key.endswith("/step")} == {
        ("decoder", 8),
        ("rates", 8),
    }


@pytest.mark.slow
def test_encoder_and_decoder_come_from_different_runs(tiny):
    for seed in (1, 2):
        call(metasdf, *tiny, "--run", seed, steps=2, seed=seed)
    call(metasdf, *tiny, "--run", "run", encoder_from=1, decoder_from=2, steps=1, lr=0)
    assert_identical(part("run", "encoder") | part("run", "decoder"), part("1", "encoder") | part("2", "decoder"))
    assert "does not fit" in refusal(metasdf, *tiny, "--run", "other", decoder_from=2, decoder__dims="[5]")
    assert "random weights" in refusal(metasdf, *tiny, "--run", "other", pretrain="null", freeze_encoder=True)


def test_subsets_and_the_cap_on_validation_choose_shapes(tiny, monkeypatch):
    seen, score = [], metasdf.task_scores
    monkeypatch.setattr(metasdf, "task_scores", lambda *args: seen.append(None) or score(*args))
    settings = {"batch_size": 2, "val_share": 0.5, "eval_every": "1 epochs", "epochs": 2, "train_subset": "0,2,5"}
    call(metasdf, *tiny, "--run", "a", val_batches=2, **settings)
    assert (len(seen), len(losses("a"))) == (2 * 4, 4)
    call(metasdf, *tiny, "--run", "b", val_subset=3, **settings)
    assert len(seen) == 2 * 4 + 2 * 3
    assert "train_subset has the index 99" in refusal(metasdf, *tiny, "--run", "c", train_subset="0,99")


@pytest.mark.parametrize(("name", "count"), [("cloud.xyz", 150), ("cloud.npy", 30000), ("mesh.stl", None)])
def test_predict_lies_on_its_input_whatever_its_size_position_and_unit(trained, prepared, name, count):
    (unseen, *_) = results(trained)["items"]
    truth = trimesh.load_mesh(next(prepared.parent.rglob(f"generated-*/{unseen.split('/')[-1]}.ply")))
    truth.apply_scale(0.01).apply_translation([4e5, -20, 3] if count else [1, 0, 0])
    if count:
        (np.save if name.endswith("npy") else np.savetxt)(name, trimesh.sample.sample_surface(truth, count, seed=0)[0])
    else:
        truth.export(name)
    call(metasdf, "predict", "--run", trained, "--input", name, "--output", "out.ply")
    mesh = trimesh.load_mesh("out.ply", process=False)
    assert mesh.is_watertight
    assert mesh.apply_translation(-truth.centroid).volume > 0
    assert gap(truth.apply_translation(-truth.centroid), mesh) < 0.015


def test_the_order_of_a_clouds_points_does_not_matter(trained):
    points = trimesh.creation.icosphere(3).vertices
    np.save("a.npy", points)
    np.save("b.npy", np.vstack([points[::-1], points[:9]]))
    attempt(metasdf, "predict", "--run", trained, "--input", "a.npy", "b.npy", "--output", "out")
    assert Path("out/a.ply").read_bytes() == Path("out/b.ply").read_bytes()


@pytest.mark.parametrize(
    ("points", "told"),
    [
        (np.zeros((0, 3)), "no points"),
        (np.ones((50, 3)), "flat"),
        (np.random.default_rng(0).random((50, 2)) @ [[1, 2, 3], [0, 1, 1]], "flat"),
        (np.vstack([np.eye(3), [0, np.inf, 0]]), "not finite"),
    ],
)
def test_a_bad_cloud_gets_a_clear_error(trained, points, told):
    np.save("cloud.npy", points)
    assert told in refusal(metasdf, "predict", "--run", trained, "--input", "cloud.npy")


def test_a_field_without_a_surface_fails(trained):
    checkpoint = checkpoints.CheckpointFolder(trained / "checkpoints").latest()
    checkpoint.model["decoder.layers.2.bias"] += 100
    checkpoint.path = Path("step-1")
    checkpoints.write(checkpoint)
    np.save("cloud.npy", trimesh.creation.icosphere(1).vertices)
    assert "cloud: the model gives it no surface" in failure(
        metasdf, "predict", "--resume", "step-1", "--input", "cloud.npy"
    )
    assert not list(Path().rglob("*.ply"))


def test_an_exported_model_gives_the_same_mesh_with_fs_sdfs_divisor(trained):
    np.save("cloud.npy", trimesh.creation.icosphere(2).vertices)
    attempt(metasdf, "predict", "--run", trained, "--input", "cloud.npy", "--output", "ours.ply", "-batch_size", 2)
    call(metasdf, "export", "--run", trained, "--output", "out.tar")
    settings = {"inner__divisor": 8, "resolution": 40}
    assert "changes from" not in attempt(
        metasdf, "predict", "--resume", "out.tar", "--input", "cloud.npy", "--output", "back.ply", **settings
    )
    assert trimesh.load_mesh("back.ply").volume == pytest.approx(trimesh.load_mesh("ours.ply").volume, rel=1e-3)


def test_a_model_that_adapts_by_a_huber_loss_is_not_exported_to_the_original(tiny):
    call(metasdf, *tiny, "--run", "run", steps=2, pretrain=1, inner__huber=0.05)
    assert "inner.huber" in refusal(metasdf, "export", "--run", "run", "--output", "out.tar")
    assert not Path("out.tar").exists()


def test_other_inputs_than_the_model_learnt_with_are_named(trained):
    np.save("cloud.npy", trimesh.creation.icosphere(2).vertices)
    printed = attempt(metasdf, "predict", "--run", trained, "--input", "cloud.npy", "--output", "out", extent=0.85)
    assert "extent changes from 0.9 to 0.85" in printed


def test_supervised_training_undoes_meta_training_and_respects_a_frozen_encoder(tiny):
    call(metasdf, *tiny, "--run", "old", steps=6)
    call(metasdf, *tiny, "--run", "new", steps=2, init_from="old", encoder_from="old", freeze_encoder=True)
    assert (weights("old")["meta_trained"], weights("new")["meta_trained"]) == (True, False)
    assert_identical(part("new", "encoder"), part("old", "encoder"))


@pytest.mark.slow
def test_samples_on_disk_give_the_losses_of_those_in_memory(tiny_spec):
    call(metasdf, *tiny_spec(metasdf), "--run", "memory")
    call(metasdf, *tiny_spec(metasdf), "--run", "disk", memory_gb=0)
    np.testing.assert_allclose(losses("disk"), losses("memory"), rtol=1e-5)
