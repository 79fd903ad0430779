"""The choice of a device, launchers' settings that would change results, and processes that stop answering."""

import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState

from benchmarks.processes import Job
from common.checkpointer import Checkpointer
from common.cli import command_line
from common.console import logging_to_terminal
from common.devices import accelerator_options, compile_if_asked
from common.errors import UserError
from common.state import TrainState
from common.workers import cores_per_process
from recipes import starter
from tests.helpers import ROOT, refusal, rows, steps
from tests.promises import faults

SHORT = ["--spec=demo", "--run=run", "--set=steps=4", "--set=batch_size=8"]
TIMEOUT_SECONDS = 1.5


@pytest.fixture
def machine(monkeypatch):
    """Makes PyTorch report an accelerator of this kind, or none."""

    def pretend(kind):
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: bool(kind))
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: kind and torch.device(kind))

    monkeypatch.delenv("ACCELERATE_USE_CPU", raising=False)
    return pretend


@pytest.fixture
def fresh_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    ("present", "asked", "on_cpu"),
    [
        ("mps", "auto", True),
        ("mps", "mps", False),
        ("cuda", "auto", False),
        ("cuda", "cuda", False),
        ("cuda", "cpu", True),
        (None, "auto", True),
    ],
)
def test_a_gpu_is_used_unasked_except_on_a_mac(machine, present, asked, on_cpu):
    machine(present)
    assert accelerator_options(starter.Spec(device=asked))["cpu"] == on_cpu


def test_a_mac_is_told_how_to_use_its_gpu(machine, capsys):
    machine("mps")
    with logging_to_terminal(is_main=True):
        accelerator_options(starter.Spec())
    assert "Using the CPU. --set device=mps" in capsys.readouterr().out


def test_a_device_that_the_launch_lacks_is_refused(machine, monkeypatch):
    machine("mps")
    assert "device is cuda, and this launch has only mps" in refusal(starter, *SHORT, device="cuda")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    with pytest.raises(UserError, match="only cpu"):
        accelerator_options(starter.Spec(device="mps"))


@pytest.mark.parametrize("name", ["DeepSpeed", "FSDP", "Megatron-LM"])
def test_a_sharding_config_is_refused_before_anything_is_written(monkeypatch, name):
    monkeypatch.setenv(f"ACCELERATE_USE_{name.upper().replace('-', '_')}", "true")
    message = refusal(starter, *SHORT)
    assert name in message and "--config_file" in message and not Path("run").exists()


def test_compiling_leaves_tf32_off(monkeypatch, fresh_accelerate):
    backends, compiled = (torch.backends.cudnn, torch.backends.cuda.matmul), []
    for backend in backends:
        backend.allow_tf32 = True
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "INDUCTOR")
    monkeypatch.setattr(torch.nn.Module, "compile", lambda _, **options: compiled.append(options["backend"]))
    accelerator = Accelerator(**accelerator_options(starter.Spec(device="cpu")))
    assert accelerator.state.dynamo_plugin.backend == "NO"  # With any other, Accelerate turns TF32 on for a GPU.
    compile_if_asked(accelerator, torch.nn.Linear(1, 1))
    assert compiled == ["inductor"] and not any(backend.allow_tf32 for backend in backends)


def score_slowly_then_hang(rank):
    def score(proceed, *_):
        time.sleep(TIMEOUT_SECONDS + 1)
        return proceed()

    if rank == 1:
        faults._around(Checkpointer, "record_evaluation", score)
        faults._around(
            TrainState, "next_batch", lambda proceed, state: time.sleep(600 * (state.step == 3)) or proceed()
        )


@pytest.mark.slow
def test_a_hanging_step_ends_the_other_processes_and_a_long_evaluation_does_not():
    arguments = [*SHORT, "--set=eval_every=2", f"--set=step_timeout_minutes={TIMEOUT_SECONDS / 60}"]
    with Job(starter.__file__, arguments, 2, score_slowly_then_hang) as job:
        job.processes[0].join(60)
        assert job.wait(0) == [1, None], job.printed
        (message,) = [line for line in job.printed.splitlines() if "error" in line.lower()]
        assert "has not answered in step_timeout_minutes" in message and "Traceback" not in job.printed
    assert [row["step"] for row in rows("run") if "val/sdf_error" in row] == [2] and steps("run") == [2, 3]


def test_a_collective_that_another_ones_timeout_has_closed_gets_the_same_message():
    with pytest.raises(SystemExit, match="has not answered"), command_line():
        raise RuntimeError("Application timeout caused pair closure")


@pytest.mark.slow
def test_an_update_that_fp16_skips_is_logged():
    with Job(starter.__file__, SHORT, before=faults.overflow) as job:
        assert job.wait() == [0], job.printed
    logged = [(row["skipped"], row["loss_scale"]) for row in rows("run") if "loss" in row]
    assert logged == [(0, 1024), (1, 512), (0, 512), (0, 512)]
    log = Path("run/train.log").read_text()
    assert log.count("overflowed") == 1 and "Step 2 overflowed" in log


SETTINGS_AT_TORCH = """
import os, runpy, sys

def stop_at_torch(event, details):
    if event == "import" and details[0] == "torch":
        print(os.environ.get("KMP_BLOCKTIME"), flush=True)
        os._exit(0)

sys.addaudithook(stop_at_torch)
runpy.run_path(sys.argv[1])
"""


@pytest.mark.parametrize("name", ["deepsdf", "metasdf", "nerf", "splats", "sceneflow", "starter"])
@pytest.mark.parametrize(("own", "spins"), [({}, "1"), ({"OMP_WAIT_POLICY": "active"}, "None")])
def test_threads_are_told_to_spin_briefly_before_torch_loads_unless_the_user_has_chosen(name, own, spins):
    environment = {key: x for key, x in os.environ.items() if not key.startswith(("GOMP_", "KMP_"))}
    command = [sys.executable, "-c", SETTINGS_AT_TORCH, ROOT / "recipes" / f"{name}.py"]
    assert (
        subprocess.check_output(command, env=environment | own | {"PYTHONPATH": str(ROOT)}, text=True) == f"{spins}\n"
    )


def test_a_containers_quota_limits_the_threads(monkeypatch):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128), raising=False)
    for quota, cores in ((128, 64), (6, 6)):
        monkeypatch.setattr("joblib.externals.loky.backend.context._cpu_count_cgroup", lambda _, quota=quota: quota)
        assert cores_per_process() == cores


FAULTS_OF_A_STEP = """
import resource, sys
from common.memory import keep_freed_memory
if sys.argv[1:]:
    keep_freed_memory()
for _ in range(5):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    len([bytearray(1 << 20) for _ in range(40)])
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is a setting of glibc")
def test_a_step_reuses_the_memory_of_the_last():
    plain, kept = (
        int(subprocess.check_output([sys.executable, "-c", FAULTS_OF_A_STEP, *x], cwd=ROOT)) for x in ([], ["keep"])
    )
    assert kept < plain / 10
