"""`--sweep`. Most tests run each combination in this process; those at the end have real ones."""

import contextlib
import io
import runpy
import shutil
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.compare import __main__ as compare
from common.errors import UserError
from common.stopping import Interrupted
from common.sweep import plan
from common.sweep.processes import Processes
from recipes import starter
from tests.helpers import (
    ROOT,
    TINY,
    arguments,
    assert_ends,
    assert_identical,
    call,
    losses,
    refusal,
    results,
    start,
    steps,
    weights,
)
from tests.promises.cases import GENERATED

SHORT = ("--spec", "demo", "--run", "s", "--set", "steps=3", "--set", "batch_size=8", "--set", "eval_every=null")


@pytest.fixture
def launched(monkeypatch):
    """The command line of each run that a sweep has started."""
    commands = []

    def run(_, command):
        commands.append(command)
        try:
            runpy.run_path(command[1])["main"](command[2:])
        except SystemExit as stop:
            return stop.code
        return 0

    monkeypatch.setattr(Processes, "run", run)
    return commands


def status_and_output(recipe, *args, **settings):
    with contextlib.redirect_stdout(printed := io.StringIO()), contextlib.redirect_stderr(printed):  # noqa: SIM117
        with pytest.raises(SystemExit) as stop:
            recipe.main(arguments(args, settings))
    return stop.value.code, printed.getvalue()


def names(folder="s"):
    return sorted(path.name for path in Path(folder).glob("[!.]*"))


def edited(*edits):
    source = Path(starter.__file__).read_text()
    for old, new in edits:
        assert source.count(old) == 1
        source = source.replace(old, new)
    Path("method.py").write_text(source)
    return SimpleNamespace(**runpy.run_path("method.py"))


def test_commas_in_brackets_belong_to_the_value():
    chosen = plan.combinations(["dims=[1,2], [3, 4]", "lr={kind: step, table: [[1,2]]},1e-3"])
    assert [tuple(x.values()) for x in chosen] == [
        ("[1,2]", "{kind: step, table: [[1,2]]}"),
        ("[1,2]", "1e-3"),
        ("[3, 4]", "{kind: step, table: [[1,2]]}"),
        ("[3, 4]", "1e-3"),
    ]
    assert plan.folder_name(chosen[3]) == "dims=3_4,lr=1e-3"


@given(st.lists(st.text(st.sampled_from("a./\\ ,=:\n$é"), min_size=1), min_size=2, max_size=4, unique=True))
def test_any_values_give_distinct_plain_names(values):
    values = [*values, *(value + 300 * "x" for value in values)]
    found = [plan.folder_name({f"key{k}": value for k in range(count)}) for value in values for count in (1, 9)]
    assert len(set(found)) == len(found)
    for name in found:
        assert len(name) <= 200 and name.isascii() and name[-1] != "." and not set(name) & set('/\\ :*?"<>|$\n')


def test_each_combination_is_the_run_that_set_gives_and_is_not_done_twice(launched):
    sweep = (*SHORT, "--sweep", "lr=1e-2,1e-3", "--sweep=seed=0,1")
    assert "Next: " in call(starter, *sweep)
    assert names() == ["lr=1e-2,seed=0", "lr=1e-2,seed=1", "lr=1e-3,seed=0", "lr=1e-3,seed=1"]
    call(starter, *SHORT, "--run", "plain", lr=1e-3, seed=1)
    assert_identical(weights("s/lr=1e-3,seed=1"), weights("plain"))
    assert call(starter, *SHORT, "--sweep", "seed=1,0", "--sweep", "lr=1e-3,1e-2", threads=1).count("before") == 4
    assert len(launched) == 4 and len(names()) == 4
    assert "Paired difference from lr=0.001" in call(compare, "s")  # The first value, not the first name.

    Path("s/lr=1e-2,seed=1/results.json").unlink()  # As after a kill in the last evaluation.
    call(starter, *sweep)
    assert len(launched) == 5 and results("s/lr=1e-2,seed=1")["step"] == 3
    call(starter, "--run", "s", "--sweep", "lr=1e-2", "--sweep", "seed=0", steps=5)
    assert len(losses("s/lr=1e-2,seed=0")) == 5
    status, printed = status_and_output(starter, *SHORT, "--sweep", "lr=1e-3", "--sweep", "seed=0", batch_size=4)
    assert status == 2 and "no step left" in printed  # It is not passed off as finished.


def test_a_failed_run_does_not_stop_the_next_and_max_minutes_is_for_the_whole_sweep(launched):
    status, printed = status_and_output(starter, *SHORT, "--sweep", "lr=1e15,1e-3", max_minutes=100)
    assert status == 2 and "lr=1e15  FAILED" in printed and results("s/lr=1e-3")["step"] == 3
    assert "Left out, as they have no scores: s/lr=1e15" in call(compare, "s")

    sweep = (*SHORT, "--run", "t", "--sweep", "seed=0,1")
    assert "same command continues" in call(starter, *sweep, max_minutes=1e-9)
    assert names("t") == ["seed=0"] and steps("t/seed=0") == [1]
    assert "Continuing from step 1" in call(starter, *sweep, lr=3e-3)
    assert len(losses("t/seed=0")) == len(losses("t/seed=1")) == 3


def test_other_commands_are_swept_and_each_has_its_own_output(launched):
    call(starter, *SHORT)
    call(starter, "--run", "s", "--sweep", "seed=1,2")  # The folder's own run gives the spec.
    call(starter, "export", "--run", "s", "--sweep", "seed=1,2", "--output", "out", format="hub")
    for name in ("seed=1", "seed=2"):
        assert Path("out", name, "model.safetensors").read_bytes() == (
            Path("s", name, "checkpoints/step-3/model.safetensors").read_bytes()
        )
    assert "| starter | 3 " in call(compare, "s")
    call(starter, "evaluate", "--resume", "s/seed=2", "--run", "e", "--sweep", "resolution=8,16")
    assert results("e/resolution=8") == results("e/resolution=16") == results("s/seed=2")
    assert "Paired difference from resolution=8" in call(compare, "e")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["seed"], "expected KEY=A,B"),
        (["sed=0,1"], "Did you mean 'seed'"),
        (["seed=0,1,x"], "--sweep seed=x: seed is 'x'"),
        (["seed=0,,1"], "a value is empty"),
        (["snapshots=[1,2],[3"], "brackets do not match"),
        (["seed=0", "seed=1"], "seed twice"),
        (["lr=1e-3,0.001"], "the same run"),
        (["description=a,A"], "the same run"),
        ([f"{key}=1,2,3,4,5,6" for key in ("seed", "lr", "width", "steps")], "1,296 runs, over the limit of 1,000"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_work(words, message, launched):
    assert message in refusal(starter, *SHORT, *(f"--sweep={word}" for word in words))
    assert not launched and not Path("s").exists()


@pytest.mark.parametrize("tasks", [range(3), range(1, 4), range(2, 11, 4), range(9)])
def test_the_tasks_of_an_array_take_each_combination_once(tasks, monkeypatch):
    for name, value in {"COUNT": len(tasks), "MIN": tasks[0], "MAX": tasks[-1], "STEP": tasks.step}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    shares = []
    for task in tasks:
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(task))
        shares.append(list(range(7))[plan.array_share()])
    assert sorted(sum(shares, [])) == list(range(7)) and max(map(len, shares)) == -(-7 // len(tasks))  # noqa: RUF017
    monkeypatch.setenv("SLURM_ARRAY_TASK_MAX", "20")  # As with --array=0,1,20.
    with pytest.raises(UserError, match="Use a range"):
        plan.array_share()


def test_two_spec_files_of_one_name_do_not_share_a_sweep(launched):
    for folder in ("a", "b"):
        Path(folder).mkdir()
        Path(folder, "mine.yaml").write_text("steps: 1")
    call(starter, "--spec", "a/mine.yaml", "--sweep", "seed=0")
    assert names("runs/starter/mine") == ["seed=0"]
    assert "holds a run of" in refusal(starter, "--spec", "b/mine.yaml", "--sweep", "seed=0")


def test_a_task_trains_only_its_share(launched, monkeypatch):
    for name, value in {"ID": 2, "COUNT": 2, "MIN": 1, "MAX": 2}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    assert "3 runs, of which this task has 1" in call(starter, *SHORT, "--sweep", "seed=4,5,6")
    assert names() == ["seed=5"]


def test_what_a_copy_makes_once_is_not_shared_and_an_edit_is_refused(launched):
    making = (
        '            run.made_once("prepared", lambda x: x.mkdir() or (x / "seed").write_text(str(spec.seed)))\n'
        '            if args.command == "prepare":\n                return\n'
    )
    anchor = '            if args.command == "train":\n'
    edits = [('("train", "evaluate"', '("train", "prepare", "evaluate"'), (anchor, making + anchor)]
    call(edited(*edits), *SHORT, "--sweep", "seed=0,1")
    assert [Path(f"s/seed={seed}/prepared/seed").read_text() for seed in (0, 1)] == ["0", "1"]
    other = edited(*edits, ("loss = F.l1_loss", "loss = F.mse_loss"))
    assert "has changed (method.py) since it trained s/seed=0" in refusal(other, *SHORT, "--sweep", "seed=0,2")
    assert not Path("s/seed=2").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", TINY)
def test_each_recipe_prepares_once_and_gives_what_a_run_by_itself_gives(name, launched, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1000")  # With one core, it starts no workers.
    recipe = import_module(f"recipes.{name}")
    Path("tiny.yaml").write_text(TINY[name])
    settings = GENERATED[name] | {"steps": 2, "threads": 1}
    call(recipe, "--spec", "tiny.yaml", "--run", "s", "--sweep", "seed=0,1", **settings)
    assert ["--prepare-in" in command[-1] for command in launched] == [True, False, False]
    files = [x for x in Path("s/seed=0").glob("[gp][er][ne]*/**/*") if x.is_file()]
    assert files and all(x.samefile(Path("s/seed=1", *x.parts[2:])) for x in files)
    call(recipe, "--spec", "tiny.yaml", "--run", "plain", **settings, seed=1)
    assert losses("plain") == losses("s/seed=1") and results("plain") == results("s/seed=1")
    shutil.move("s/seed=1", "moved")
    shutil.rmtree("s")
    call(recipe, "--run", "moved", steps=3)


def test_a_killed_or_stopped_process_is_told_from_a_failed_one():
    def run(code):
        return Processes().run([sys.executable, "-Sc", f"import os, signal, sys; {code}"])

    assert [run("pass"), run("sys.exit(2)"), run("os.kill(os.getpid(), 9)")] == [0, 2, -9]
    with pytest.raises(Interrupted):
        run("sys.exit(143)")
    waiting = "signal.pthread_sigmask(0, [15]); os.kill(os.getppid(), 2); signal.alarm(20); signal.sigwait([15])"
    with pytest.raises(Interrupted) as stop:  # A signal to the sweep is passed on, and the run has time to save.
        run(f"{waiting}; open('saved', 'w')")
    assert stop.value.signum == 2 and Path("saved").exists()


WAITING = """            if Path("wait").exists() and state.step == 2:
                Path("waiting").write_text(str(__import__("os").getpid()))
                while not state.stop.signum:
                    __import__("time").sleep(0.05)
"""


def waiting_run(process):
    while not (Path("waiting").exists() and Path("waiting").read_text()):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.05)
    return psutil.Process(int(Path("waiting").read_text()))


@pytest.mark.slow
def test_a_killed_sweep_takes_its_run_along_and_continues(launched, monkeypatch):
    """The sweep is started through a script that alters the recipe, and its runs must be as well."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    anchor = "            checkpointer.save_if_due()\n"
    copy = edited((anchor, WAITING + anchor))
    Path("altered.py").write_text("import method\nmethod.F.l1_loss = method.F.mse_loss\nmethod.main()\n")
    Path("wait").touch()
    sweep = (*SHORT, "--set", "checkpoint_every=1", "--set", "steps=6", "--sweep", "seed=0,1")
    with start(SimpleNamespace(__file__="altered.py"), *sweep) as process:
        try:
            child = waiting_run(process)
            process.kill()
            process.communicate(timeout=60)  # The run has the same pipe, so this waits for its end as well.
        finally:
            process.kill()
    assert_ends(child)
    assert names() == ["seed=0"] and steps("s/seed=0") == [1]
    Path("wait").unlink()
    monkeypatch.setattr(copy.F, "l1_loss", copy.F.mse_loss)
    call(copy, *sweep)
    call(copy, *SHORT, "--run", "plain", steps=6)
    assert_identical(weights("s/seed=0"), weights("plain"))


DYING = """
import os, sys
if "--set=seed=0" in sys.argv and os.environ["RANK"] == "1":
    sys.exit(7)  # Before it has joined, so the other would wait for hours.
import common.sweep.processes, recipes.starter
common.sweep.processes.SECONDS_TO_FAIL = 0.1
recipes.starter.main()
"""


@pytest.mark.slow
def test_under_a_launcher_each_run_has_all_processes_and_one_that_dies_fails_only_its_run(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("method.py").write_text(DYING)
    with start(SimpleNamespace(__file__="method.py"), *SHORT, "--sweep", "seed=0,1", processes=2) as process:
        try:
            printed, _ = process.communicate(timeout=200)
        except subprocess.TimeoutExpired:
            process.terminate()
            raise
    assert process.returncode and printed.count("seed=0  FAILED with status 7") == 1, printed
    assert printed.count("Training to step 3 on cpu, 2 processes") == 1
    call(starter, *SHORT, "--run", "plain", seed=1)
    np.testing.assert_allclose(losses("s/seed=1"), losses("plain"), rtol=1e-5)
