"""The same result however a batch is cut, and no run lost. What is the same in all recipes is shown on one."""

import json
import shutil
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import filelock
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from recipes import deepsdf, metasdf
from tests.helpers import (
    assert_identical,
    call,
    contents,
    launch,
    losses,
    refusal,
    results,
    rows,
    start,
    steps,
    weights,
)

every_recipe = pytest.mark.parametrize("recipe", [deepsdf, metasdf], ids=["deepsdf", "metasdf"])
SCORED = {
    deepsdf: ("test/sdf_error", {"test_share": 0.25, "eval_every": 8, "eval_test_shapes": 1}),
    metasdf: ("val/loss", {"val_share": 0.25, "eval_every": 8}),
}


def wait_for_step(process, run, step):
    log = Path(run, "metrics.jsonl")
    while not (log.exists() and log.read_text().count("\n") >= step):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.01)


@pytest.mark.parametrize(
    "settings", [{"gradient_accumulation_steps": 2}, {"gradient_accumulation_steps": 9}, {"memory_gb": 0}]
)
@every_recipe
def test_accumulation_and_storage_do_not_change_the_losses(recipe, tiny_spec, settings):
    tiny = tiny_spec(recipe)
    call(recipe, *tiny, "--run", "whole")
    call(recipe, *tiny, "--run", "cut", **settings)
    np.testing.assert_allclose(losses("cut"), losses("whole"), rtol=1e-5)


def test_chunks_within_a_shape_do_not_change_the_losses(tiny, monkeypatch):
    call(deepsdf, *tiny, "--run", "whole")
    monkeypatch.setattr(deepsdf, "chunk_size", lambda *_: 10)
    call(deepsdf, *tiny, "--run", "cut")
    np.testing.assert_allclose(losses("cut"), losses("whole"), rtol=1e-5)


@pytest.mark.parametrize(("processes", "batch_size"), [(2, 5), (3, 2)])
@every_recipe
def test_processes_do_not_change_losses_or_scores(recipe, tiny_spec, processes, batch_size):
    tiny = tiny_spec(recipe)
    score, settings = SCORED[recipe]
    call(recipe, *tiny, "--run", "one", batch_size=batch_size, **settings)
    printed = launch(recipe, *tiny, "--run", "many", processes=processes, batch_size=batch_size, **settings)
    assert f"{processes} processes" in printed
    np.testing.assert_allclose(losses("many"), losses("one"), rtol=1e-4)
    assert results("many")["items"].keys() == results("one")["items"].keys()
    assert rows("many")[-1][score] == pytest.approx(rows("one")[-1][score], rel=1e-4)


@every_recipe
def test_another_seed_gives_another_run(recipe, tiny_spec):
    tiny = tiny_spec(recipe)
    call(recipe, *tiny, "--run", "a")
    call(recipe, *tiny, "--run", "b", seed=1)
    assert not np.allclose(losses("a"), losses("b"), rtol=1e-2)


def test_running_out_of_memory_only_cuts_the_batch_finer(tiny, monkeypatch):
    call(deepsdf, *tiny, "--run", "roomy")
    loss_terms, room = deepsdf.loss_terms, 1

    def cramped(spec, decoder, codes, *rest):
        torch.empty(1 << 60 if len(codes) > room else 1, dtype=torch.uint8)
        return loss_terms(spec, decoder, codes, *rest)

    monkeypatch.setattr(deepsdf, "loss_terms", cramped)
    assert "Out of memory" in call(deepsdf, *tiny, "--run", "cramped")
    np.testing.assert_allclose(losses("cramped"), losses("roomy"), rtol=1e-5)
    room = 0
    assert "Lower samples_per_shape" in refusal(deepsdf, *tiny, "--run", "none")


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGTERM])
@every_recipe
def test_a_stopped_run_ends_bit_for_bit_as_an_unbroken_one(recipe, tiny_spec, signum):
    tiny = tiny_spec(recipe)
    settings = {"steps": 150, "checkpoint_every": 7}
    call(recipe, *tiny, "--run", "unbroken", **settings)
    with start(recipe, *tiny, "--run", "stopped", **settings) as process:
        wait_for_step(process, "stopped", 10)
        process.send_signal(signum)
    assert 7 <= steps("stopped")[-1] < 150
    if signum == signal.SIGTERM:
        assert steps("stopped")[-1] == len(losses("stopped"))
    call(recipe, *tiny, "--run", "stopped", **settings)
    assert_identical(weights("stopped"), weights("unbroken"))
    assert losses("stopped") == losses("unbroken")
    board = EventAccumulator("stopped/tensorboard").Reload()
    assert [event.step for event in board.Scalars("train/loss")] == list(range(1, 151))


@every_recipe
def test_a_run_continues_on_another_number_of_processes(recipe, tiny_spec):
    tiny = tiny_spec(recipe)
    call(recipe, *tiny, "--run", "unbroken")
    call(recipe, *tiny, "--run", "moved", steps=3)
    launch(recipe, *tiny, "--run", "moved", steps=8)
    call(recipe, *tiny, "--run", "moved")
    np.testing.assert_allclose(losses("moved"), losses("unbroken"), rtol=1e-4)


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "state.json"])
@pytest.mark.parametrize("kept", [None, 0, 200])
def test_a_damaged_checkpoint_is_passed_over(tiny, name, kept):
    call(deepsdf, *tiny, "--run", "run")
    expected, file = weights("run"), Path("run/checkpoints/step-12", name)
    file.unlink() if kept is None else file.write_bytes(file.read_bytes()[:kept])
    printed = call(deepsdf, *tiny, "--run", "run")
    assert "damaged checkpoint step-12" in printed
    assert_identical(weights("run"), expected)
    assert [row["step"] for row in rows("run")] == list(range(1, 13))


def test_damaged_logs_never_stop_a_run(tiny):
    call(deepsdf, *tiny, "--run", "run", steps=8)
    Path("run/metrics.jsonl").write_bytes(Path("run/metrics.jsonl").read_bytes()[:-20] + b"\xff\n[]\n")
    Path("run/spec.json").unlink()
    call(deepsdf, "--run", "run", steps=12)
    assert [row["step"] for row in rows("run")] == [*range(1, 8), *range(9, 13)]


def test_a_diverging_run_keeps_its_last_good_checkpoint(tiny, monkeypatch):
    call(deepsdf, *tiny, "--run", "run", steps=4)
    before, loss_terms = contents("run/checkpoints"), deepsdf.loss_terms

    def turns_nan(*args):
        return {name: term * (np.nan if args[-1] > 3 else 1) for name, term in loss_terms(*args).items()}

    monkeypatch.setattr(deepsdf, "loss_terms", turns_nan)
    assert "after step 6: the loss is nan (step-4 is the last" in refusal(deepsdf, *tiny, "--run", "run")
    assert contents("run/checkpoints") == before


def test_going_back_destroys_no_later_checkpoint(tiny):
    call(deepsdf, *tiny, "--run", "run")
    later = contents("run/checkpoints/step-12")
    assert "It has: 4, 8, 12" in refusal(deepsdf, "--run", "run", "--resume", 5)
    assert "decoder_lr.initial changes" in call(deepsdf, "--run", "run", "--resume", 4, decoder_lr__initial=1e-4)
    assert contents("run/checkpoints/set-aside-1/step-12") == later
    assert contents("run/checkpoints/step-12") != later
    call(deepsdf, "--run", "run", "--resume", "run/checkpoints/set-aside-1/step-12", steps=13)
    assert [row["decoder_lr"] > 2e-4 for row in rows("run")] == [True] * 12 + [False]


def test_snapshots_and_the_best_outlive_pruning(tiny):
    settings = {
        "keep_checkpoints": 1,
        "snapshots": "[1 epochs]",
        "snapshot_every": 5,
        "test_share": 0.1,
        "eval_every": 3,
    }
    call(deepsdf, *tiny, "--run", "run", **settings)
    best = min((row["test/chamfer_x1000"], row["step"]) for row in rows("run") if "loss" not in row)[1]
    assert set(steps("run")) == {2, 5, 10, 12, best}
    call(deepsdf, "evaluate", "--run", "run", "--resume", "best")
    assert results("run")["step"] == best


def test_a_spec_that_does_not_fit_is_refused_by_key_and_changes_nothing(tiny):
    call(deepsdf, *tiny, "--run", "run")
    spec = Path("run/spec.json").read_bytes()
    assert "decoder.use_tanh=False" in refusal(deepsdf, "--run", "run", decoder__use_tanh=True)
    assert "other training shapes" in refusal(deepsdf, "--run", "run", test_share=0.3)
    assert Path("run/spec.json").read_bytes() == spec


def test_init_from_takes_what_fits_and_lists_the_rest(tiny):
    call(deepsdf, *tiny, "--run", "old")
    printed = call(deepsdf, *tiny, "--run", "new", init_from="old", test_share=0.1, steps=1, decoder_lr=0)
    assert "left out: latents has shape [12, 6], not [11, 6]" in printed
    assert_identical(weights("new")["decoder.layers.1.weight"], weights("old")["decoder.layers.1.weight"])


def test_a_newer_format_is_refused_not_passed_over(tiny):
    call(deepsdf, *tiny, "--run", "run")
    state = Path("run/checkpoints/step-12/state.json")
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 99}))
    assert "format version 99" in refusal(deepsdf, "--run", "run")


def test_a_live_run_is_not_launched_twice(tiny):
    with filelock.FileLock("run/.lock"):
        assert "in use by another launch" in refusal(deepsdf, *tiny, "--run", "run")


@every_recipe
def test_a_copy_of_the_recipe_runs_under_any_name(recipe, prepared):
    copy = SimpleNamespace(__file__=shutil.copy(recipe.__file__, "my method.py"))
    launch(copy, "--spec", "demo", processes=1, data=prepared, steps=2, test_share=0)
    assert steps("runs/my method/demo") == [2]
