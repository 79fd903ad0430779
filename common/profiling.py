"""Timing the phases of a training step, for `profile_steps`."""

import time
from collections import defaultdict
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

WARM_UP_STEPS = 10
LOGS = "logs and checkpoints"
UNDECIDED = "after backward"


class Stopwatch:
    """`lap(name)` books the time since the last lap. It does nothing until started."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._last: float | None = None
        self._phase: str | None = None

    def start(self) -> None:
        self._last = _now()

    def lap(self, name: str) -> None:
        if self._last is not None:
            before = self._last
            self._last = _now()
            self.seconds[name] += self._last - before

    def enter(self, phase: str) -> None:
        """End the phase that `follow` is in. What came after a backward pass is data, unless the update comes next."""
        if self._phase and self._phase != phase:
            self.lap(self._phase if self._phase != UNDECIDED else "data" if phase == "forward" else "update")
            self._phase = phase

    def follow(self, accelerator: Accelerator, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Take the laps unasked: at the first module that a pass enters, and around Accelerate's calls.

        The update lasts from the last backward pass until the step is logged, so it has the exchange of gradients.
        """
        self._phase = "data"
        backward = accelerator.backward
        log = accelerator.log
        zero_grad = optimizer.zero_grad

        def timed_backward(*args: Any, **kwargs: Any) -> None:
            self.enter("backward")
            backward(*args, **kwargs)
            self.enter(UNDECIDED)

        def timed_log(*args: Any, **kwargs: Any) -> None:
            if self._phase == "update":
                self.enter(LOGS)
            log(*args, **kwargs)

        def timed_zero_grad(*args: Any, **kwargs: Any) -> None:
            phase = self._phase or "data"
            self.enter("update")
            zero_grad(*args, **kwargs)
            self.enter(phase)

        vars(accelerator).update(backward=timed_backward, log=timed_log)
        vars(optimizer).update(zero_grad=timed_zero_grad)
        for module in (model, *model.children()):
            module.register_forward_pre_hook(torch.compiler.disable(lambda *_: self.enter("forward")))
        model.register_forward_hook(torch.compiler.disable(lambda *_: self.enter("loss")))
        getattr(optimizer, "optimizer", optimizer).register_step_pre_hook(lambda *_: self.enter("update"))

    def table(self, num_steps: int) -> str:
        """A profiled run writes no logs or checkpoints, so those have no line."""
        phases = {name: x for name, x in self.seconds.items() if name != LOGS}
        phases["whole step"] = sum(phases.values())
        lines = [f"  {name:<12} {1000 * seconds / num_steps:10.2f} ms" for name, seconds in phases.items()]
        return "\n".join([f"Mean of {num_steps} steps, after {WARM_UP_STEPS} to warm up:", *lines])


def _now() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()
