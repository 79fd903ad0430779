"""Mixed precision, through Accelerate's own switch."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from common.devices import emulates_bf16
from tests.helpers import losses, weights
from tests.promises import faults


def test_bf16_trains_much_as_float32_does(model):
    # With the tiny spec's 16 voxels, the last volume is one node, whose norm magnifies rounding eight times.
    settings = {"encoder__voxels": 32} if model.name == "metasdf" else {}
    model.call(run="exact", steps=8, **settings)
    said = model.finish(steps=8, before=faults.bf16, **settings)
    assert ("no bf16 instructions" in said) == emulates_bf16(torch.device("cpu"))
    assert (losses("run") == losses("exact")) == (model.name == "splats")  # They stay in float32.
    np.testing.assert_allclose(losses("run"), losses("exact"), rtol=0.05)
    assert {x.dtype for x in weights("run").values()} == {x.dtype for x in weights("exact").values()}


@pytest.mark.parametrize("instructions", ["avx512_bf16", "amx_bf16", "bf16"])
@pytest.mark.parametrize("present", [True, False])
def test_emulated_bf16_is_told_from_the_instructions_of_the_processor(monkeypatch, instructions, present):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, instructions: present})
    assert emulates_bf16(torch.device("cpu")) != present
    assert not emulates_bf16(torch.device("cuda"))


@pytest.mark.slow
def test_scaled_losses_leave_clipping_and_inner_gradients_unscaled_and_the_scaler_is_saved(model):
    if model.name == "splats":  # Their stages are planned by `steps`, which changes here.
        model.changes = model.changes | {"splats__grow_until": 0, "splats__dropout_until": 1}
    model.call(run="exact", batch_size=1)
    for steps, processes in ((7, 2), (12, 1)):  # Of the two processes, one never has an item.
        model.finish(batch_size=1, steps=steps, processes=processes, before=partial(faults.scaled, 1024.0))
    np.testing.assert_allclose(losses("run"), losses("exact"), rtol=1e-5)
    torch.testing.assert_close(weights("run"), weights("exact"))
    scaler = json.loads(Path("run/checkpoints/step-12/state.json").read_text())["scaler"]
    assert (scaler["scale"], scaler["_growth_tracker"]) == (4096, 2)
    assert "Continuing from step 12" in model.call(batch_size=1, steps=13)  # As a GPU's run is opened on a CPU.


def test_an_overflow_under_the_scaler_skips_one_update(case):
    case.finish(steps=2, checkpoint_every=1, before=faults.overflow)
    learnt = [name for name in weights("run") if name.endswith(("weight", "positions"))]
    assert learnt and all(torch.equal(weights("run", 1)[name], weights("run", 2)[name]) for name in learnt)
    assert json.loads(Path("run/checkpoints/step-2/state.json").read_text())["scaler"]["scale"] == 512


@pytest.mark.slow
def test_compiling_changes_neither_losses_nor_the_names_of_the_weights(case):
    case.call(run="plain", steps=2, **(settings := {"eikonal_weight": 0} if case.name == "deepsdf" else {}))
    assert "frames compiled" in case.finish(steps=2, before=faults.compiled, **settings)
    np.testing.assert_allclose(losses("run"), losses("plain"), rtol=1e-5)
    assert weights("run").keys() == weights("plain").keys()
