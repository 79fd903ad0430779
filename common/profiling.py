"""Timing the phases of a training step, for `profile_steps`."""

import time
from collections import defaultdict
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

WARM_UP_STEPS = 10


class Stopwatch:
    """`lap(name)` books the time since the last lap. It does nothing until started."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._last: float | None = None
        self._phase = "data"

    def start(self) -> None:
        self._last = _now()

    def lap(self, name: str) -> None:
        if self._last is not None:
            before, self._last = self._last, _now()
            self.seconds[name] += self._last - before

    def follow(self, accelerator: Accelerator, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Take the laps unasked: at the first module that a pass enters, and around `backward` and the update."""
        backward = accelerator.backward

        def enter(phase: str) -> None:
            if phase != self._phase:
                self.lap(self._phase)
                self._phase = phase

        def timed_backward(*args: Any, **kwargs: Any) -> None:
            enter("backward")
            backward(*args, **kwargs)
            enter("data")

        accelerator.backward = timed_backward
        for module in (model, *model.children()):
            module.register_forward_pre_hook(torch.compiler.disable(lambda *_: enter("forward")))
        model.register_forward_hook(torch.compiler.disable(lambda *_: enter("loss")))
        optimizer = getattr(optimizer, "optimizer", optimizer)
        optimizer.register_step_pre_hook(lambda *_: enter("update"))
        optimizer.register_step_post_hook(lambda *_: enter("data"))

    def table(self, num_steps: int) -> str:
        names = {"data": "data and all else"}
        phases = {names.get(name, name): x for name, x in self.seconds.items()}
        phases["whole step"] = sum(self.seconds.values())
        lines = [f"  {name:<18} {1000 * seconds / num_steps:10.2f} ms" for name, seconds in phases.items()]
        return "\n".join([f"Mean of {num_steps} steps, after {WARM_UP_STEPS} to warm up:", *lines])


def _now() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()
