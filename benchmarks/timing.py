"""Timing two versions of a job side by side."""

import time
from collections.abc import Callable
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


def show(job: str, ours: float, plain: float, remark: str = "") -> None:
    print(f"{job:<44} ours {ours:8.3f} s   plain {plain:9.3f} s   {plain / ours:6.2f}×   {remark}", flush=True)
