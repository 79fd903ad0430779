"""A copy of the starter stays right when it is edited."""

import json
import runpy
import weakref
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from common.check import __main__ as check
from common.check.differences import first_difference
from common.checkpoints import CheckpointFolder
from tests.helpers import ROOT, losses, results, rows, steps, weights
from tests.promises import edits, faults
from tests.promises.cases import Case


def edited(changes, name="my_method.py"):
    source = (ROOT / "recipes" / "starter.py").read_text()
    for old, new in changes:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    Path(name).write_text(source)
    Path("tiny.yaml").write_text("steps: 8\nbatch_size: 7\nwidth: 6\neval_every: 3\nlr: 0.02")
    script = str(Path(name).resolve())
    recipe = SimpleNamespace(__file__=script, main=lambda argv: runpy.run_path(script)["main"](argv))
    return Case("starter", recipe, Path("tiny.yaml"), {}, {})


def assert_resumes_exactly(copy):
    assert "warning" not in copy.call(run="plain")
    for _ in range(8):  # Stopped after each step.
        assert "warning" not in copy.call(run="resumed", max_minutes=1e-9)
    assert steps("resumed")[-1] == 8 and first_difference(Path("resumed"), Path("plain"), exact=True) is None


QUICK = (
    "second optimiser",
    "scheduler",
    "moving average",
    "tied weights",
    "parameter outside the model",
    "parameter that grows in place",
)


@pytest.mark.parametrize("name", [pytest.param(x, marks=[] if x in QUICK else pytest.mark.slow) for x in edits.EXACT])
def test_an_edit_keeps_every_promise(name):
    assert_resumes_exactly(copy := edited(edits.EXACT[name]))
    copy.call(run="accumulated", gradient_accumulation_steps=3)
    printed = copy.finish(run="shared", processes=2, gradient_accumulation_steps=2)
    assert "2 processes" in printed and "arning" not in printed
    for run in ("accumulated", "shared"):
        np.testing.assert_allclose(losses(run), losses("plain"), rtol=1e-5)
        torch.testing.assert_close(weights(run), weights("plain"))
        assert first_difference(Path(run), Path("plain"), exact=False) is None
    copy.call("evaluate", run="shared")
    assert results("shared")["step"] == 8


def test_the_starter_is_a_plain_pytorch_loop_on_the_whole_batch():
    copy = edited([])
    copy.finish(processes=3, batch_size=2)
    starter = SimpleNamespace(**runpy.run_path(copy.recipe.__file__))
    spec = starter.Spec(steps=8, batch_size=2, width=6)
    model, state, (points, true_sdf) = (
        starter.new_model(spec),
        starter.TrainState(spec, 65536),
        starter.make_samples(65536, 0),
    )
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    while not state.finished:
        optimizer.zero_grad()
        (model(points[state.next_batch()]) - true_sdf[state.next_batch()]).abs().mean().backward()
        optimizer.step()
        state.advance(0)
    torch.testing.assert_close(weights("run"), dict(model.state_dict()))


@pytest.mark.slow
def test_the_starter_learns_its_field_and_not_without_its_input():
    settings = {"steps": 600, "batch_size": 256, "width": 32, "eval_every": "null"}
    edited([]).call(run="seeing", **settings)
    edited([("sdf = model(points[batch.indices])", "sdf = model(0 * points[batch.indices])")]).call(**settings)
    assert 5 * results("seeing")["metrics"]["sdf_error"] < results("run")["metrics"]["sdf_error"]


@pytest.mark.many_cases
@pytest.mark.parametrize("name", edits.DRAWING)
def test_global_generators_resume_exactly_and_draw_anew_at_each_step(name):
    assert_resumes_exactly(copy := edited(edits.DRAWING[name]))
    copy.call(run="still", lr=1e-30, batch_size=65536, steps=3)
    assert np.abs(np.diff(losses("still"))).min() > 1e-6


@pytest.mark.parametrize("processes", [1, 2])
def test_a_parameter_without_a_gradient_does_not_decay(processes):
    edited(edits.TEACHER).finish(processes=processes)
    assert weights("run")["4.never"].tolist() == [1, 1, 1]


@pytest.mark.slow
def test_a_buffer_that_accumulates_is_right_in_one_piece_and_stops_a_batch_that_is_split():
    assert_resumes_exactly(copy := edited(edits.ACCUMULATING))
    assert weights("plain")["4.seen"] == 8 * 7
    assert "Extra.seen is changed by each micro-batch" in copy.refusal(run="accumulated", gradient_accumulation_steps=2)
    with copy.start(processes=2, batch_size=8) as job:
        assert job.wait() == [2, 2] and "Extra.seen" in job.printed and "accelerator.reduce" in job.printed
    assert not steps("run")


def test_a_step_that_is_repeated_counts_once_in_a_buffer():
    normalised = [("nn.Flatten(0))", "nn.BatchNorm1d(1), nn.Flatten(0))")]
    assert "Out of memory" in edited(normalised).finish(before=partial(faults.hungry_items, [0], 3))
    assert weights("run")["5.num_batches_tracked"] == 8 * 3  # Seven items, in micro-batches of three at most.


def test_a_prepared_loader_is_refused_with_what_to_do():
    assert "batch.indices" in edited(edits.LOADER).refusal()


def test_what_would_not_be_saved_stops_the_run_before_its_first_step():
    assert "scheduler was not prepared" in edited(edits.UNSAVED).refusal()
    lone = [
        (old, new.replace("accelerator.prepare(torch.optim.SGD", "(torch.optim.SGD"))
        for old, new in edits.EXACT["second optimiser"]
    ]
    assert "SGD optimiser was not prepared" in edited(lone).refusal()
    assert (
        "AdamW optimiser was not prepared"
        in edited([(edits.PREPARE, "    model = accelerator.prepare(model)\n")]).refusal()
    )
    late = edits.after(edits.UPDATE, "accelerator.register_for_checkpointing(nn.Identity())")
    assert "Identity was not prepared" in edited([late]).refusal()
    assert not steps("run") and not losses("run")


def test_what_cannot_be_saved_without_pickle_is_refused_before_training():
    holder = "type('Holder', (), {'state_dict': lambda _: {'f': print}, 'load_state_dict': print})()"
    assert (
        "['f'] is a builtin"
        in edited([edits.after(edits.PREPARE, f"accelerator.register_for_checkpointing({holder})")]).refusal()
    )
    assert not Path("run/metrics.jsonl").exists()


def test_a_learning_rate_that_a_saved_scheduler_would_undo_is_refused():
    (copy := edited(edits.EXACT["scheduler"])).call(steps=3)
    assert "0.5 would have no effect" in copy.refusal(lr=0.5)


def test_a_tracker_gets_every_step_by_the_key():
    (copy := edited([])).call(log_with="tensorboard")
    board = EventAccumulator("run/trackers/my_method").Reload()
    assert [x.value for x in board.Scalars("loss")] == pytest.approx(losses("run"))
    assert [x.step for x in board.Scalars("val/sdf_error")] == [3, 6, 8]
    assert "no tracker 'wanb'" in copy.refusal(run="other", log_with="wanb")
    assert "pip install swanlab" in copy.refusal(run="other", log_with="tensorboard,swanlab")


def test_a_tracker_given_to_the_accelerator_gets_them_too_and_several_logs_make_one_row():
    given = ("Accelerator(**", "Accelerator(log_with='tensorboard', project_dir='boards', **")
    edited([given, edits.after(edits.LOG, "accelerator.log({'two': torch.tensor(2.0)}, step=state.step)")]).call()
    assert len(EventAccumulator("boards/my_method").Reload().Scalars("two")) == 8
    assert [row["two"] for row in rows("run") if "loss" in row] == [2] * 8


def test_a_copy_can_add_a_command_and_the_run_keeps_each_source_that_trained_it():
    (copy := edited([])).call(steps=2)
    first = Path("my_method.py").read_text()
    copy.call(steps=4)
    copy = edited(edits.COMMAND)
    assert "has changed" in copy.call(steps=6)
    assert "2 at 6" in copy.call("count", "--input", "a", "b")
    kept = {path.parent.name: path.read_text() for path in Path("run/source").glob("*/my_method.py")}
    assert kept == {"from-step-1": first, "from-step-5": Path("my_method.py").read_text()}


def test_the_retry_frees_the_graph_of_a_failed_backward_pass(monkeypatch):
    backward, failed, alive = Accelerator.backward, [], []

    def fail_once(accelerator, loss):
        alive.append(any(reference() is not None for reference in failed))
        if not failed:
            failed.append(weakref.ref(loss.grad_fn.metadata.setdefault("witness", torch.empty(1))))
            failed.append(weakref.ref(loss.grad_fn.next_functions[0][0].metadata.setdefault("witness", torch.empty(1))))
            raise torch.OutOfMemoryError("CUDA out of memory.")
        backward(accelerator, loss)

    (copy := edited([])).call(run="plain")
    monkeypatch.setattr(Accelerator, "backward", fail_once)
    # The second pass is begun while the first one's `loss` would still be bound, were the function not left.
    monkeypatch.setattr(
        torch.nn.Flatten, "forward", lambda _, x: alive.append(any(r() is not None for r in failed)) or x.flatten()
    )
    assert "Out of memory" in copy.call()
    assert len(alive) > 8 and not any(alive)
    np.testing.assert_allclose(losses("run"), losses("plain"), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "verdicts", "told"),
    [
        (edits.EXACT["moving average"], "ok ok ok ok", ""),
        (edits.DRAWING["dropout"], "ok ok BROKEN BROKEN", "batch.uniform"),
        (edits.UNSAVED, "BROKEN", "scheduler was not prepared"),
        (edits.UNWEIGHTED, "ok ok BROKEN BROKEN", "batch.weight"),
        (edits.ACCUMULATING, "ok ok BROKEN BROKEN", "Extra.seen"),
        (edits.LOADER, "BROKEN", "DataLoader"),
    ],
    ids=["sound", "dropout", "unsaved", "unweighted", "buffer", "loader"],
)
def test_check_says_which_promise_an_edit_broke(changes, verdicts, told, capsys, monkeypatch):
    edited(changes)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with pytest.raises(SystemExit) as stop:
        check.main(["my_method.py", "--spec", "tiny.yaml"])
    printed = capsys.readouterr().out
    assert [x.split()[0] for x in printed.splitlines() if x.startswith(("ok", "BROKEN"))] == verdicts.split(), printed
    assert stop.value.code == ("BROKEN" in verdicts) and told in printed


def test_a_schedules_new_length_takes_effect_and_a_new_key_counts_as_changed():
    cosine = "scheduler = accelerator.prepare(torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, spec.steps))"
    changes = [edits.after(edits.PREPARE, cosine), edits.after(edits.UPDATE, "scheduler.step()")]
    (copy := edited(changes)).call(max_minutes=1e-9)
    copy.call(steps=3)
    assert CheckpointFolder(Path("run/checkpoints")).latest().extra_state()["registered"][0][1]["T_max"] == 3
    copy = edited([*changes, ("    width: PositiveInt", "    extra: float = 0.0\n    width: PositiveInt")])
    copy.call(steps=4)
    state = json.loads((file := Path("run/checkpoints/step-4/state.json")).read_text())
    del state["spec"]["extra"]  # As from a release that lacked the key.
    file.write_text(json.dumps(state))
    assert "extra=0.1 (it was 0.0) would change nothing" in copy.refusal(steps=4, extra=0.1)


def test_stopping_early_keeps_the_last_weights():
    edited([edits.after(edits.LOG, "if state.step == 5:", "    break")]).call()
    assert steps("run")[-1] == results("run")["step"] == len(losses("run")) == 5


def test_a_retry_keeps_the_gradient_of_an_earlier_loss():
    second = edits.before(edits.UPDATE, "forward_backward(model, -points, true_sdf, state, micro_batches)")
    (copy := edited([second])).call(run="plain", steps=2)
    assert "Out of memory" in copy.finish(steps=2, before=partial(faults.out_of_memory_at, 2))
    assert first_difference(Path("run"), Path("plain"), exact=False) is None


def test_what_cannot_be_put_right_is_warned_of():
    norm = edited([(edits.LAYERS, "*hidden, nn.BatchNorm1d(spec.width), nn.Linear(spec.width, 1)")])
    assert "Batch normalisation" in norm.call(run="norm", gradient_accumulation_steps=2)
    (copy := edited(edits.EXACT["parameter outside the model"])).call(steps=1)
    assert "outside the model, which this command did not load" in copy.call("evaluate")
