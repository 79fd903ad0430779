import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from recipes import sceneflow
from recipes.legacy.sceneflow import read_spec
from tests.helpers import REFERENCE, RunsCode, assert_identical, call, reference_flow_state, refusal, results, rows

PAIR = np.load(REFERENCE / "sceneflow" / "pair.npz")
CONFIG = {
    "ckpt_dir": "theirs",
    "resume": False,
    "arch": "HPLFlowNetShallow",
    "scales_filter_map": [[4.0, 1, -1, -1], [2.0, 1, -1, -1], [1.0, 1, 1, 1], [0.5, 1, 1, 1], [0.25, 1, 1, 1]],
    "last_relu": False,
    "dataset": "FlyingThings3DSubset",
    "data_root": "data",
    "num_points": 30,
    "batch_size": 1,
    "epochs": 4,
    "custom_lr": True,
    "lr_switch_epochs": "0,1,3",
    "lrs": "0.0001,7e-5,1e-5",
    "data_process": {"DEPTH_THRESHOLD": 35.0, "NO_CORR": True},
    "aug_together": {"degree_range": 0.17, "shift_range": 1.0, "scale_low": 0.95, "scale_high": 1.05},
    "aug_pc2": {"degree_range": 0.0, "shift_range": 0.3, "jitter_sigma": 0.01, "jitter_clip": 0.0},
    "workers": 16,
}


def config(**changes):
    Path("config.yaml").write_text(yaml.safe_dump(CONFIG | changes))
    return Path("config.yaml")


@pytest.fixture(autouse=True)
def _data(_in_a_folder_of_its_own):
    for name in ("FlyingThings3D_subset_processed_35m/train/0", "KITTI_processed_occ_final/000002"):
        (folder := Path("data", name)).mkdir(parents=True)
        np.save(folder / "pc1.npy", PAIR["pc1"]), np.save(folder / "pc2.npy", PAIR["pc1"] + PAIR["flow"])
    shutil.copytree(folder, "data/FlyingThings3D_subset_processed_35m/val/0")
    state = reference_flow_state("shallow")
    parameters = [x.clone().requires_grad_() for x in state.values() if x.is_floating_point()]
    optimizer = torch.optim.Adam(parameters, lr=1e-4)
    sum((x**3).sum() for x in parameters).backward(), optimizer.step(), optimizer.step()
    content = {"epoch": 2, "arch": "HPLFlowNetShallow", "state_dict": state, "min_loss": np.float64(0.5)}
    torch.save(content | {"optimizer": optimizer.state_dict()}, "checkpoint.pth.tar")


def test_what_the_originals_do_silently_becomes_keys():
    hpl, dca = (
        sceneflow.Spec(**read_spec(config(**x)))
        for x in ({"full": True, "remove_ground": False}, {"val_dataset": "KITTI", "remove_ground": True})
    )
    assert (hpl.datasets.flyingthings_stride, hpl.datasets.kitti_reversed, hpl.datasets.kitti_ground) == (
        1,
        False,
        True,
    )
    assert (dca.datasets.flyingthings_stride, dca.datasets.kitti_reversed, dca.datasets.kitti_ground) == (
        4,
        True,
        False,
    )
    assert (dca.datasets.waymo_share, dca.val_dataset, dca.augment.together.scale) == (0.5, "kitti", (0.95, 1.05))
    assert sceneflow.Spec(**read_spec(config(dataset="waymo"))).augment == sceneflow.Spec().augment


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("changes", "rates"),
    [
        ({}, [1e-4, 7e-5, 7e-5, 1e-5]),
        (
            {"custom_lr": False, "lr": "1e-3", "lr_decay_rate": 0.1, "lr_decay_epochs": 2, "lr_clip": 2e-4},
            [1e-3] * 2 + [2e-4] * 2,
        ),
        ({"resume": "checkpoint.pth.tar"}, [7e-5, 1e-5]),
        ({"resume": "checkpoint.pth.tar", "reset_lr": True}, [1e-4, 7e-5]),
    ],
)
def test_schedules_are_applied_across_a_stop(changes, rates):
    call(sceneflow, "--spec", config(**changes), "--run", "run", max_minutes=1e-9)
    assert "workers" in call(sceneflow, "--spec", config(**changes), "--run", "run")
    assert [row["lr"] for row in rows("run") if "loss" in row] == pytest.approx(rates)
    assert {"epe2d", "val/epe3d"} <= results("run")["metrics"].keys() | rows("run")[-1].keys()


def test_an_evaluating_config_only_evaluates_and_needs_its_checkpoint():
    changes = {"evaluate": True, "dataset": "KITTI", "val_dataset": "KITTI", "num_points": -1}
    call(sceneflow, "--spec", config(resume="checkpoint.pth.tar", **changes), "--run", "run")
    assert list(results("run")["items"]) == ["000002"] and not Path("run/checkpoints").exists()
    assert json.loads(Path("run/spec.json").read_text())["datasets"]["kitti_reversed"]
    message = refusal(sceneflow, "--spec", config(resume="gone.pth.tar", **changes))
    assert "gone.pth.tar: no such" in message and "new run" not in message
    assert "new run" in refusal(sceneflow, "--spec", config(resume="gone.pth.tar"))


def test_a_checkpoint_alone_predicts_the_originals_flow():
    np.save("a.npy", PAIR["pc1"]), np.save("b.npy", PAIR["pc2"])
    call(sceneflow, "predict", "--resume", "checkpoint.pth.tar", "--input", "a.npy", "b.npy", "--output", "out", up="y")
    expected = PAIR["shallow/output"]
    np.testing.assert_allclose(np.load("out/a.npy"), expected, atol=1e-4 * np.abs(expected).max())


def test_a_checkpoint_goes_back_as_it_came():
    call(sceneflow, "export", "--spec", config(), "--resume", "checkpoint.pth.tar", "--output", "out")
    before, after = torch.load("checkpoint.pth.tar", weights_only=False), torch.load("out/checkpoint.pth.tar")
    assert after.keys() == before.keys() and list(after["state_dict"]) == list(before["state_dict"])
    assert (after["epoch"], after["arch"]) == (2, "HPLFlowNetShallow")
    assert_identical(after["state_dict"], before["state_dict"])
    assert_identical(after["optimizer"]["state"], before["optimizer"]["state"])


def test_last_relu_changes_the_names_both_ways():
    call(sceneflow, "--spec", config(last_relu=True, bcn_use_bias=False, epochs=1), "--run", "run")
    call(sceneflow, "export", "--run", "run", "--output", "out")
    names = torch.load("out/checkpoint.pth.tar")["state_dict"].keys()
    assert "module.bcn1.blur_conv.0.composed_module.0.weight" in names and "module.bcn1_.bias" not in names
    call(sceneflow, "evaluate", "--spec", "config.yaml", "--resume", "out", "--run", "back")
    assert results("back") == results("run")
    assert "network.last_activation=True" in refusal(sceneflow, "evaluate", "--spec", config(), "--resume", "out")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"arch": "FlowNet3D"}, "arch must be"),
        ({"arch": "HPLFlowNet"}, "7 levels, not 5"),
        ({"lrs": "1e-4"}, "as long as lrs"),
        ({"lr_switch_epochs": "0,3,1"}, "must rise"),
        ({"dataset": "nuscenes"}, "nuscenes"),
        ({"dataset": "KITTI"}, "only pairs to score"),
    ],
)
def test_a_bad_config_is_refused(changes, message):
    assert message in refusal(sceneflow, "--spec", config(**changes))


def test_a_checkpoint_that_would_run_code_is_refused():
    torch.save({"state_dict": RunsCode()}, "bad.pth.tar")
    assert "could run code" in refusal(sceneflow, "evaluate", "--spec", config(), "--resume", "bad.pth.tar")
    assert not Path("ran").exists()


def test_a_checkpoint_saved_on_a_gpu_opens_on_a_cpu(monkeypatch):
    content = torch.load("checkpoint.pth.tar", weights_only=False)
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
        torch.save(content, "gpu.pth.tar")
    assert b"cuda:3" in Path("gpu.pth.tar").read_bytes()
    assert "Continuing from step 2" in call(sceneflow, "--spec", config(epochs=3), "--resume", "gpu.pth.tar")
