"""No run is lost to a signal."""

import os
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

SCONTROL = """#!/bin/sh
[ "$1" = show ] && echo 127.0.0.1 || echo "$@" >> requeued
"""
SRUN = """#!/bin/bash
trap '' USR1
for node in 0 1; do SLURM_NODEID=$node "$@" & done
wait
"""
SCANCEL = f"""#!{sys.executable}
import psutil, signal
(step,) = [child for child in psutil.Process().parent().children() if child.name() == "srun"]
for process in step.children(recursive=True):
    process.send_signal(signal.SIGUSR1)
"""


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


def test_the_slurm_job_saves_and_requeues_on_its_advance_signal(one, tmp_path):
    for name, text in (("scontrol", SCONTROL), ("srun", SRUN), ("scancel", SCANCEL)):
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    Path("accelerate_configs").symlink_to(ROOT / "accelerate_configs")
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[0-1]", "SLURM_NNODES": "2", "SLURM_GPUS_ON_NODE": "1"}
    slurm["PATH"] = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    command = ["bash", "accelerate_configs/slurm.sbatch", f"--main_process_port={free_port()}", one.recipe.__file__]
    command += one.arguments(steps=10**6, checkpoint_every="null")
    with subprocess.Popen(command, env=os.environ | slurm, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as job:
        try:
            wait_for_step(3)
        finally:
            job.send_signal(signal.SIGUSR1)
        job.wait(60)
    assert Path("requeued").read_text() == "requeue 7\n"
    assert steps("run") == [len(losses("run"))] and "2 processes" in Path("run/train.log").read_text()
