"""Any checkpoint can be gone back to, changed, moved, and opened by a later release."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch

from tests.helpers import ROOT, assert_identical, contents, losses, results, rows, steps, weights, with_validation_views
from tests.promises.cases import GENERATED

RATE = {"deepsdf": "decoder_lr"}
WIDER = {
    "deepsdf": {"decoder__dims": "[24, 24, 30]"},
    "metasdf": {"decoder__dims": "[16, 20]"},
    "nerf": {"grid__width": 9},
    "sceneflow": {"network__width": 0.07},
}


def updates(step):
    moments = safetensors.torch.load_file(f"run/checkpoints/step-{step}/optimizer.safetensors")
    return max(count.item() for name, count in moments.items() if name.endswith("/step"))


def test_going_back_with_another_rate_and_length_destroys_no_later_checkpoint(case):
    case.call()
    later, before, rate = contents("run/checkpoints/step-12"), losses("run"), RATE.get(case.name, "lr")
    assert "It has: 4, 8, 12" in case.refusal("--resume", 5)
    assert f"{rate}.initial changes" in case.call("--resume", 4, steps=6, **{rate: 3e-5})
    assert steps("run") == [4, 6] and contents("run/checkpoints/set-aside-1/step-12") == later
    assert losses("run")[:5] == before[:5] and losses("run")[5] != before[5] and rows("run")[-1][rate] == 3e-5
    assert "Continuing from step 6" in case.call("--resume", 4, steps=6, **{rate: 3e-5})
    case.call("--resume", "run/checkpoints/set-aside-1/step-12", steps=13)
    assert losses("run")[:12] == before and len(losses("run")) == 13


def test_best_is_the_checkpoint_with_the_lowest_error_and_outlives_pruning(case, photos):
    settings = case.scored | {"eval_every": 4, "keep_checkpoints": 1}
    if case.name == "nerf":
        settings["data"] = with_validation_views(photos)
    case.call(steps=4, **settings)
    state = Path("run/checkpoints/step-4/state.json")
    assert "error" in json.loads(state.read_text())
    state.write_text(json.dumps(json.loads(state.read_text()) | {"error": -1e9}))
    case.call(**settings)
    assert steps("run") == [4, 12]
    assert "Continuing from step 4" in case.call("--resume", "best", steps=5, **settings)
    assert results("run")["step"] == 5


def test_other_shapes_are_refused_by_key_and_init_from_takes_what_fits(case):
    case.call(run="old", steps=2)
    (key,), before = WIDER[case.name], contents("old/checkpoints")
    assert key.replace("__", ".") in case.refusal(run="old", **WIDER[case.name])
    printed = case.call(init_from="old", steps=1, **WIDER[case.name], **{RATE.get(case.name, "lr"): 0})
    old, new = weights("old"), weights("run")
    kept = [name for name in old if name.endswith(("weight", "planes")) and old[name].shape == new[name].shape]
    changed = [name for name in old if old[name].shape != new[name].shape]
    assert kept and changed and all(f"{name} has shape" in printed for name in changed)
    assert_identical(
        [new[name] for name in kept if "mapped" not in name], [old[name] for name in kept if "mapped" not in name]
    )
    assert contents("old/checkpoints") == before


def test_reset_optimizer_acts_once(case):
    case.call(steps=8)
    case.call(steps=10, reset_optimizer=True)
    case.call(steps=11, reset_optimizer=True)
    assert (updates(10), updates(11)) == (2, 3)


def test_a_run_with_its_prepared_data_can_be_moved(case):
    settings = {"data": "null", **GENERATED[case.name]}
    case.call(run="unbroken", **settings)
    case.call(run="first", steps=6, **settings)
    Path("first").rename("elsewhere é")
    case.call(run="elsewhere é", **settings)
    assert_identical(weights("elsewhere é"), weights("unbroken"))


def test_a_copy_of_the_recipe_runs_under_any_name(case):
    case.recipe.__file__ = shutil.copy(case.recipe.__file__, "my method.py")
    case.finish(run=None, steps=2)
    assert steps("runs/my method/tiny") == [2]


@pytest.mark.each_recipe
def test_a_stored_run_opens_whole_and_goes_on_as_it_did_then(case, request):
    if request.config.getoption("recipe"):
        pytest.skip("the stored runs are those of the bundled recipes")
    stored = ROOT / "tests" / "stored" / case.name
    shutil.copytree(stored / "run", "run")
    data = case.spec.read_text().splitlines()[0].removeprefix("data: ")
    case.spec = Path("run/spec.json")
    case.call(data=data, steps=12)
    assert_identical(weights("run", 8), weights(stored / "run"))
    np.testing.assert_allclose(losses("run"), json.loads((stored / "losses.json").read_text()), rtol=1e-3)
