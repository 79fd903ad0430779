"""Timing the phases of a training step, for `profile_steps`."""

import time
from collections import defaultdict

import torch

WARM_UP_STEPS = 10


class Stopwatch:
    """`lap(name)` books the time since the last lap. It does nothing until started."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._last: float | None = None

    def start(self) -> None:
        self._last = _now()

    def lap(self, name: str) -> None:
        if self._last is not None:
            before, self._last = self._last, _now()
            self.seconds[name] += self._last - before

    def table(self, num_steps: int) -> str:
        phases = {**self.seconds, "whole step": sum(self.seconds.values())}
        lines = [f"  {name:<12} {1000 * seconds / num_steps:10.2f} ms" for name, seconds in phases.items()]
        return "\n".join([f"Mean of {num_steps} steps, after {WARM_UP_STEPS} to warm up:", *lines])


def _now() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()
