"""Timing two versions of a job side by side."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import torch


def seconds(job: Callable[[], object]) -> float:
    began = time.perf_counter()
    job()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - began


def side_by_side(jobs: dict[str, Callable[[], object]], rounds: int = 5) -> dict[str, float]:
    """Median seconds of each job, after a warm-up. They take turns, so that a busy spell hits them alike."""
    times = [{name: seconds(job) for name, job in jobs.items()} for _ in range(rounds + 1)]
    return {name: median(round_[name] for round_ in times[1:]) for name in jobs}


def alone(prepare: Callable[[], Callable[[], object]]) -> tuple[float, float]:
    """Seconds and peak GiB of one call of the job that `prepare` returns, in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, prepare).result()


def _measure(prepare: Callable[[], Callable[[], object]]) -> tuple[float, float]:
    spent = seconds(prepare())
    if torch.accelerator.is_available():
        return spent, torch.accelerator.max_memory_allocated() / 2**30
    # Linux's getrusage would report the peak of the parent, if that was higher.
    return spent, int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20


def show(job: str, ours: float, plain: float, remark: str = "") -> None:
    print(f"{job:<44} ours {ours:8.3f} s   plain {plain:9.3f} s   {plain / ours:6.2f}×   {remark}", flush=True)
