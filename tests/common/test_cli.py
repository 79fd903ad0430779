"""Specs and the command line, through DeepSDF."""

import json
import shutil
import threading
from importlib import import_module
from pathlib import Path

import pytest
import torch

from common import cli
from common.spec import fields, make_spec, read_settings
from common.tracking import Tracker
from recipes import deepsdf, metasdf, starter
from tests.helpers import ROOT, call, losses, refusal, steps


def spec_of(text, *overrides, name="spec.yaml", **how):
    Path(name).write_text(text, **how)
    return make_spec(deepsdf.Spec, read_settings(Path(name)), list(overrides), name)


@pytest.mark.parametrize("recipe", [deepsdf, metasdf])
def test_help_explains_every_key(recipe):
    printed = " ".join(call(recipe, "--help").split())
    for key, field in fields(recipe.Spec):
        assert f" {key} " in printed
        assert " ".join(field.description.split()) in printed


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["spec.yaml", "SPEC.JSON"])
def test_a_spec_reads_alike_however_it_was_saved(encoding, name):
    text = '{\n"description": "größe",\n\n"code_weight": 1e-3, "decoder_lr": 2E-4}\n'
    spec = spec_of(text, name=name, encoding=encoding, newline="\r\n")
    assert (spec.description, spec.code_weight, spec.decoder_lr.initial) == ("größe", 0.001, 0.0002)


@pytest.mark.parametrize(
    ("text", "names"),
    [("a,010", ("a", "010")), ("[00, no]", ("00", "no")), ("['a,b']", ("a,b",)), ("010 #a", ("010 #a",)), ("", ())],
)
def test_set_takes_a_list_of_names_as_they_are_typed(text, names):
    assert spec_of("steps: 1", f"generate.shapes={text}").generate.shapes == names


def test_set_reaches_nested_keys_and_keeps_their_neighbours():
    spec = spec_of(
        "epochs: 5\ncode_lr: 0.5",
        "steps=7",
        "decoder_lr.initial=1e-2",
        "code_lr.kind=cosine",
        "decoder.dropout=1,2",
        "data=010 #a",
    )
    assert (spec.steps, spec.epochs) == (7, None)
    assert (spec.decoder_lr.kind, spec.decoder_lr.initial, spec.code_lr.initial) == ("step", 0.01, 0.5)
    assert (spec.decoder.dropout, spec.data.name) == ((1, 2), "010 #a")


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("bach_size: 3", "unknown key 'bach_size'. Did you mean 'batch_size'?"),
        ("dims: [8]", "Did you mean 'decoder.dims'?"),
        ("decoder: {dropout_prob: 2}", "decoder.dropout_prob is 2"),
        ("code_weight: .nan", "code_weight is nan"),
        ("steps: 1\nepochs: 1", "both set"),
        ("seed: 1\nseed: 2", "'seed' appears twice"),
        ("code_length: 600", "lower code_length"),
        ("eval_every: often", "'10 epochs'"),
        ("seed: !!python/object/apply:os.getpid []", "cannot be read"),
        ("[" * 5000, "cannot be read"),
        ("just words", "no `key: value`"),
        ("", "empty"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_spec_gets_one_message_before_any_work(text, told):
    Path("bad.yaml").write_text(text)
    message = refusal(deepsdf, "--spec", "bad.yaml")
    assert "bad.yaml" in message
    assert told in message
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("args", "told"),
    [
        ([], "Give --spec"),
        (["predict", "--run", "typo"], "--run typo: no run there"),
        (["--spec", "fats"], "demo, fast, paper"),
        (["--spec", "fast"], "--set data=DIR"),
        (["--spec", "fast", "--set", "data=nowhere"], "no folder"),
        (["--spec", "fast", "--set", "data=."], "neither meshes"),
        (["--spec", "fast", "--set", "stpes=1"], "Did you mean 'steps'?"),
        (["--spec", "fast", "--set", "steps"], "KEY=VALUE"),
        (["evaluate", "--spec", "fast"], "no usable checkpoint"),
        (["export", "--spec", "fast"], "--output"),
        (["--spec", "fast", "--resume", "nowhere"], "no such checkpoint"),
    ],
)
def test_a_bad_command_says_what_to_do(args, told):
    assert told in refusal(deepsdf, *args)


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("recipes/specs/*/*.yaml")), ids=lambda path: "/".join(path.parts[-2:])
)
def test_bundled_specs_are_valid(path):
    assert make_spec(import_module(f"recipes.{path.parent.name}").Spec, read_settings(path), [], path).description


def test_another_recipes_run_is_not_taken_for_a_misspelt_spec():
    call(starter, "--spec", "demo", "--run", "run", steps=1)
    for flag in ("--run", "--resume"):
        assert f"recipes/starter.py predict {flag} run" in refusal(deepsdf, "predict", flag, "run")
    assert "Did you mean 'steps'?" in refusal(starter, "--resume", "run", stpes=2)


def test_a_run_remembers_its_spec_and_can_be_moved(tiny):
    call(deepsdf, *tiny, steps=4, seed=3)
    Path("runs/deepsdf/tiny").rename("elsewhere")
    call(deepsdf, "--run", "elsewhere", steps=6)
    saved = json.loads(Path("elsewhere/spec.json").read_text())
    assert (saved["seed"], saved["steps"], steps("elsewhere")) == (3, 6, [4, 6])
    assert saved["versions"]["torch"]


def test_profiling_times_the_phases_and_saves_nothing(tiny):
    printed = call(deepsdf, *tiny, "--run", "run", profile_steps=3)
    assert all(phase in printed for phase in ("forward", "backward", "update"))
    assert not steps("run")


def test_the_report_shows_users_text_as_text(tiny):
    call(deepsdf, *tiny, "--run", "run", steps=1, description="<script>alert(1)</script>")
    page = Path("run/report.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script>alert" not in page


@pytest.mark.slow
def test_a_checkpoint_brings_its_own_spec(tiny):
    for run, resolution in (("a", 8), ("b", 9)):
        call(deepsdf, *tiny, "--run", f"{run}/run", steps=1, resolution=resolution, test_share=0.1)
    for path, resolution in (("a/run", 8), ("b/run/checkpoints/step-1", 9)):
        call(deepsdf, "evaluate", "--resume", path)
        assert f"<td>resolution</td><td>{resolution}</td>" in Path("runs/deepsdf/run-resumed/report.html").read_text()


def test_one_off_settings_do_not_stick(tiny):
    call(deepsdf, *tiny, "--run", "run", profile_steps=1)
    assert not Path("run/spec.json").exists()


def test_a_finished_run_takes_its_data_from_a_copy_or_a_new_place(tiny, prepared):
    call(deepsdf, *tiny, "--run", "run", steps=1, data=shutil.copytree(prepared, "first"))
    call(deepsdf, "--run", "run", data=prepared)
    call(deepsdf, "--run", "run", data="first")
    Path("first").rename("moved")
    assert "warning" not in call(deepsdf, "--run", "run", data="moved")


@pytest.mark.parametrize("recipe", [deepsdf, metasdf])
@pytest.mark.slow
def test_scoring_shapes_that_were_trained_on_is_warned_of(recipe, tiny_spec):
    call(recipe, *tiny_spec(recipe), "--run", "run", steps=1)
    assert "not of unseen shapes" in call(recipe, "evaluate", "--run", "run", test_share=0.1)


def test_the_launchers_gradient_accumulation_is_used_and_changes_no_loss(monkeypatch):
    command = "--spec", "demo", "--set", "steps=3", "--set", "batch_size=6", "--run"
    call(starter, *command, "plain")
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "3")
    call(starter, *command, "run")
    assert json.loads(Path("run/spec.json").read_text())["gradient_accumulation_steps"] == 3
    assert losses("run") == pytest.approx(losses("plain"), rel=1e-5)


def test_a_threads_failure_is_reported(monkeypatch):
    monkeypatch.setattr(threading, "excepthook", (failures := []).append)
    with cli.command_line():
        (thread := threading.Thread(target=Path("absent").read_bytes)).start()
        thread.join()
    assert [failure.exc_type for failure in failures] == [FileNotFoundError]


def test_other_trackers_are_given_numbers_for_tensors():
    Tracker(None).log(values := {"norm": torch.tensor(0.5)}, 1)
    assert type(values["norm"]) is float
