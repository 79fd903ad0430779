"""The original's specs, flags and checkpoints give the original's numbers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh

from common.spec import make_spec
from recipes import deepsdf
from recipes.legacy.deepsdf import read_checkpoint, read_spec
from recipes.legacy.deepsdf.experiments import rename_weights, without_unused
from recipes.legacy.deepsdf.specs import decoder_settings
from recipes.models.deepsdf import Decoder, DecoderSpec
from tests.helpers import (
    REFERENCE,
    RunsCode,
    assert_identical,
    call,
    contents,
    launch,
    losses,
    refusal,
    results,
    rows,
    steps,
    weights,
)

DECODERS = torch.load(REFERENCE / "deepsdf" / "decoders.pth")
BOXES = REFERENCE / "deepsdf" / "boxes"
QUICK = {"fit__steps": 2, "fit__samples": 16, "resolution": 8}
RUN = Path("runs/deepsdf/experiment")


@pytest.fixture
def trajectory(tmp_path):
    shutil.copytree(REFERENCE / "deepsdf" / "trajectory", tmp_path, dirs_exist_ok=True)


def edit_specs(**changes):
    path = Path("experiment/specs.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_follows_the_original(run):
    expected = dict(np.load("expected.npz"))
    assert [row["epoch"] for row in rows(run)[20:]] == expected.pop("epoch").tolist()
    np.testing.assert_allclose(losses(run)[20:], expected.pop("loss"), rtol=1e-4)
    final = weights(run)
    del final["latents"]
    torch.testing.assert_close(
        final, rename_weights({k: torch.from_numpy(x) for k, x in expected.items()}), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("name", DECODERS)
def test_decoder_gives_the_originals_distances(name):
    case = DECODERS[name]
    decoder = Decoder(DecoderSpec(**decoder_settings(case)), case["CodeLength"]).eval()
    state = without_unused(rename_weights(case["model_state_dict"]))
    decoder.load_state_dict({key.removeprefix("decoder."): tensor for key, tensor in state.items()})
    torch.testing.assert_close(
        decoder(case["codes"], case["xyz"][:, None]).flatten(), case["sdf"].flatten(), rtol=0, atol=1e-5
    )


@pytest.mark.parametrize("batch_split", [1, 5, 7])
def test_training_follows_the_original(trajectory, batch_split):
    before = contents("experiment"), contents("data")
    call(deepsdf, "-e", "experiment", "-c", 20, "--batch_split", batch_split, **QUICK)
    assert_follows_the_original(RUN)
    assert losses(RUN)[:20] == torch.load("experiment/Logs.pth")["loss"][:20]
    assert (contents("experiment"), contents("data")) == before


@pytest.mark.slow
def test_training_follows_the_original_on_two_processes(trajectory):
    printed = launch(deepsdf, "-e", "experiment", "-c", 20, "--batch_split", 5, **QUICK)
    assert "2 processes" in printed
    assert_follows_the_original(RUN)


def test_the_same_flags_continue_rather_than_go_back(trajectory):
    command = "-e", "experiment", "-c", 20
    call(deepsdf, *command, max_minutes=1e-9, **QUICK)
    assert steps(RUN)[-1] == 21
    assert "Continuing from step 21" in call(deepsdf, *command, **QUICK)
    assert_follows_the_original(RUN)


def test_an_exported_experiment_continues_like_the_original(trajectory):
    call(deepsdf, "-e", "experiment", "-c", 20, epochs=24, **QUICK)
    call(deepsdf, "export", "--run", RUN, "--output", "exported", epochs=30)
    call(deepsdf, "-e", "exported", "-c", "latest", **QUICK)
    assert_follows_the_original("runs/deepsdf/exported")


def test_export_gives_back_what_the_original_saved(trajectory):
    call(deepsdf, "export", "--resume", "experiment/ModelParameters/20.pth", "--output", "out")
    for kind, key in (("ModelParameters", "model_state_dict"), ("LatentCodes", "latent_codes")):
        ours, theirs = (torch.load(f"{folder}/{kind}/20.pth") for folder in ("out", "experiment"))
        assert_identical(ours, theirs)
        assert list(ours[key]) == list(theirs[key])
    ours, theirs = (
        torch.load(f"{x}/OptimizerParameters/20.pth")["optimizer_state_dict"] for x in ("out", "experiment")
    )
    assert_identical(ours["state"], theirs["state"])
    assert [(g["params"], g["lr"]) for g in ours["param_groups"]] == [
        (g["params"], g["lr"]) for g in theirs["param_groups"]
    ]
    ours, theirs = (json.loads(Path(folder, "specs.json").read_text()) for folder in ("out", "experiment"))
    for key in theirs.keys() - {
        "Description",
        "DataSource",
        "TrainSplit",
        "TestSplit",
        "DataLoaderThreads",
        "LoadDatasetIntoRAM",
    }:
        assert ours[key] == theirs[key]
    assert "experiment/specs.json" in refusal(deepsdf, "export", "-e", "experiment", "--output", "experiment")


@pytest.mark.many_cases
@pytest.mark.parametrize("name", DECODERS)
def test_every_decoder_is_exported_with_the_originals_tensors_in_its_order(name, prepared):
    case = DECODERS[name]
    Path("specs.json").write_text(json.dumps({key: case[key] for key in ("NetworkArch", "NetworkSpecs", "CodeLength")}))
    call(deepsdf, "--spec", "specs.json", "--run", "run", data=prepared, steps=2, samples_per_shape=8, test_share=0)
    call(deepsdf, "export", "--run", "run", "--output", "out")
    exported = torch.load("out/ModelParameters/latest.pth")["model_state_dict"]
    expected = [(f"module.{key.removeprefix('module.')}", x.shape) for key, x in case["model_state_dict"].items()]
    assert [(key, x.shape) for key, x in exported.items()] == expected
    assert_identical(read_checkpoint(Path("out")).model, weights("run"))


def test_boxes_give_the_originals_distances_and_meshes():
    expected, specs_file = np.load(BOXES / "expected.npz"), BOXES / "experiment" / "specs.json"
    spec = make_spec(deepsdf.Spec, read_spec(specs_file), [], specs_file)
    model = deepsdf.new_model(spec, 12)
    read_checkpoint(BOXES / "experiment").load_weights(model)
    sdf = model.decoder(model.latents, torch.from_numpy(expected["xyz"]).expand(12, -1, -1))
    np.testing.assert_allclose(sdf.detach(), expected["sdf"], atol=1e-5)

    call(deepsdf, "predict", "-e", BOXES / "experiment", "--output", "out", resolution=int(expected["resolution"]))
    for index in range(12):
        mesh = trimesh.load_mesh(f"out/box{index:02}.ply")
        assert mesh.is_watertight
        assert (mesh.volume, mesh.area) == pytest.approx((expected["volume"][index], expected["area"][index]), rel=1e-4)
        np.testing.assert_allclose(mesh.bounds, expected["bounds"][index], atol=1e-4)


def test_data_with_only_samples_is_scored_by_them_and_says_so():
    printed = call(deepsdf, "evaluate", "-e", BOXES / "experiment", fit__steps=200, fit__samples=500, resolution=16)
    assert "no Chamfer distance" in printed
    assert results(RUN)["items"].keys() == {"Toy/boxes/box12", "Toy/boxes/box13"}
    assert results(RUN)["metrics"]["sdf_error"] < 0.015


@pytest.mark.slow
def test_a_forks_experiment_gives_meshes(real_data):
    printed = call(
        deepsdf, "predict", "--resume", real_data / "deepsdf_experiment/round_cross", "--output", "out", resolution=32
    )
    assert "geom_dimension is not used" in printed
    meshes = [trimesh.load_mesh(path) for path in sorted(Path("out").glob("*.ply"))]
    assert len(meshes) == 20
    assert all(mesh.is_watertight and 0.1 < mesh.volume < 8 for mesh in meshes)


def test_codes_in_the_oldest_form_open(trajectory):
    codes = torch.load("experiment/LatentCodes/20.pth")["latent_codes"]["weight"]
    torch.save({"epoch": 20, "latent_codes": codes[:, None]}, "experiment/LatentCodes/20.pth")
    assert_identical(read_checkpoint(Path("experiment")).model["latents"], codes)


def test_specs_json_as_windows_saves_it(trajectory):
    path = Path("experiment/specs.json")
    clean = read_spec(path)
    path.write_text(path.read_text().replace("splits/", "splits\\\\"), encoding="utf-8-sig", newline="\r\n")
    assert read_spec(path) == clean


def test_plateau_schedule_needs_no_cooldown(trajectory):
    plateau = {"Type": "StepOnPlateau", "Initial": 1e-3, "Factor": 0.5, "Patience": 2, "Threshold": 9, "MinLR": 2e-4}
    edit_specs(LearningRateSchedule=[plateau, {"Type": "Constant", "Value": 0.01}], NumEpochs=7)
    call(deepsdf, "-e", "experiment", **QUICK)
    assert [row["decoder_lr"] for row in rows(RUN)] == [1e-3, 1e-3, 1e-3, 5e-4, 2.5e-4, 2e-4, 2e-4]
    assert {row["code_lr"] for row in rows(RUN)} == {0.01}


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({"NetworkArch": "mine"}, "NetworkArch is 'mine'"),
        ({"LearningRateSchedule": [{"Type": "Step", "Initial": 1}] * 2}, "no Factor, Interval"),
        ({"CodeLength": 4}, "does not fit"),
        ({"DataSource": "nowhere"}, "nowhere"),
    ],
)
def test_a_wrong_specs_json_is_refused_by_key(trajectory, changes, told):
    edit_specs(**changes)
    assert told in refusal(deepsdf, "-e", "experiment", "-c", 20)


@pytest.mark.parametrize("kind", ["ModelParameters", "OptimizerParameters", "LatentCodes"])
@pytest.mark.parametrize("damage", ["empty", "truncated", "code", "epoch"])
def test_a_damaged_checkpoint_file_is_named(trajectory, kind, damage):
    path = Path("experiment", kind, "20.pth")
    if damage in ("empty", "truncated"):
        path.write_bytes(path.read_bytes()[: 900 * (damage == "truncated")])
    else:
        torch.save(torch.load(path) | {"epoch": RunsCode() if damage == "code" else 19}, path)
    message = refusal(deepsdf, "-e", "experiment", "-c", 20)
    assert "epoch 19" in message if damage == "epoch" else f"{kind}/20.pth" in message
    assert not Path("ran").exists()


def test_damaged_logs_do_not_stop_training(trajectory):
    Path("experiment/Logs.pth").write_bytes(b"PK")
    assert "without the earlier losses" in call(deepsdf, "-e", "experiment", "-c", 20, **QUICK)
    np.testing.assert_allclose(losses(RUN), np.load("expected.npz")["loss"], rtol=1e-4)


def test_an_absent_epoch_is_refused_with_those_that_exist(trajectory):
    assert "There are: 20" in refusal(deepsdf, "-e", "experiment", "-c", 7)
