"""No run is lost to a signal."""

import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest

from benchmarks.kills import kill_and_continue, outcome
from benchmarks.processes import free_port
from tests.helpers import ROOT, losses, rows, steps
from tests.promises import faults
from tests.promises.cases import GENERATED, wait_for_step


def test_kills_at_random_moments_leave_no_trace(model, tmp_path):
    arguments = model.arguments(run=None, data="null", steps=16, checkpoint_every=2, **GENERATED[model.name])
    assert kill_and_continue(model.recipe.__file__, arguments, tmp_path, kills=4, seed=1)["runs"] >= 1


def test_signals_and_the_clock_stop_all_processes_with_a_checkpoint_of_the_last_step(case):
    settings = {"processes": 2, "checkpoint_every": 100, "steps": 9}
    case.finish(run="unbroken", **settings)
    for done, signum, ranks in ((2, signal.SIGTERM, [0, 1]), (4, signal.SIGINT, [0]), (6, signal.SIGUSR1, [1])):
        with case.start(before=partial(faults.signal_at, signum, ranks, "_conclude", 2), **settings) as job:
            assert job.wait() == [128 + signum] * 2, job.printed
        assert steps("run")[-1] == len(losses("run")) == done
    assert "The same command continues" in case.finish(max_minutes=1e-9, **settings)
    assert steps("run")[-1] == len(losses("run")) == 7
    case.finish(**settings)
    assert outcome(Path("run")) == outcome(Path("unbroken"))


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_evaluation_is_done_once_by_the_next_launch(one, signum):
    settings = one.scored | {"eval_every": 5}
    one.finish(run="unbroken", **settings)
    with one.start(before=partial(faults.signal_at, signum, [0], "record_evaluation", 1), **settings) as job:
        assert job.wait()[0] and steps("run")[-1] == 5 and "loss" in rows("run")[-1]
    one.finish(**settings)
    assert outcome(Path("run")) == outcome(Path("unbroken"))


@pytest.mark.slow
def test_ctrl_c_under_the_launcher_leaves_a_checkpoint(one):
    command = [sys.executable, "-m", "accelerate.commands.launch", "--config_file"]
    command += [ROOT / "accelerate_configs" / "two_cpu_processes.yaml", f"--main_process_port={free_port()}"]
    command += [one.recipe.__file__, *one.arguments(steps=10**6, checkpoint_every="null")]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as launcher:
        try:
            wait_for_step(3)
            workers = psutil.Process(launcher.pid).children()
        finally:
            launcher.send_signal(signal.SIGINT)
        launcher.wait(60)
    assert len(workers) == 2 and not psutil.wait_procs(workers, 30)[1]
    assert steps("run") == [len(losses("run"))]
