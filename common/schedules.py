"""Learning rates as functions of where the run stands. They keep no state, so resuming cannot upset them."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal, Self

import numpy as np
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from common.errors import UserError
from common.spec import MAX_NUMBER, Settings
from common.state import TrainState


class Schedule(Settings):
    """A learning rate over time. A bare number stands for a constant one."""

    kind: Literal["constant", "step", "exponential", "table", "warmup", "plateau", "cosine"] = "constant"
    """constant, step (cuts at intervals), exponential, table (listed rates), warmup (linear), plateau (cuts when the
    loss stalls) or cosine."""
    initial: NonNegativeFloat = 1e-3
    """The rate at the start."""
    final: NonNegativeFloat = 0.0
    """Where warmup and cosine end; the floor of the other kinds."""
    unit: Literal["epoch", "step"] = "epoch"
    """What `interval` and `length` count."""
    interval: PositiveInt | None = None
    """step: time between cuts. exponential: time in which the rate falls by `factor`; by default 1."""
    factor: PositiveFloat = 0.5
    """step, plateau: what a cut multiplies the rate by. exponential: the same, spread over an interval."""
    length: PositiveInt | None = None
    """warmup, cosine: time to reach `final`. By default the whole run, so extending the run changes the rate."""
    stairs: bool = False
    """exponential: fall at once when each interval is over."""
    table: tuple[tuple[PositiveInt, NonNegativeFloat], ...] = ()
    """table: pairs of a time and the rate once that much is over. Before the first, the rate is `initial`."""
    ramp: NonNegativeInt = 0
    """Any kind: in this many first steps, the rate is scaled up from nothing."""
    patience: PositiveInt = 10
    """plateau: epochs in which the loss must improve."""
    threshold: float = 0.0
    """plateau: the improvement to exceed."""
    cooldown: NonNegativeInt = 0
    """plateau: epochs after a cut without another."""

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, value: Any) -> Any:
        return {"initial": value} if isinstance(value, int | float) else value

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.kind == "step" and self.interval is None:
            raise ValueError("a step schedule needs an interval")
        if any(earlier[0] >= later[0] for earlier, later in pairwise(self.table)):
            raise ValueError("the times of a table must rise")
        return self

    def rate(self, clock: TrainState, since: Sequence[int] = (0, 0)) -> float:
        """The learning rate of the next step. Steps and epochs count from 1, after the numbers of both in `since`."""
        try:
            rate = self._unramped(clock, *since)
        except OverflowError:
            rate = math.inf
        if rate > MAX_NUMBER:
            raise UserError(f"A learning rate has grown to {rate:.3g}. Its `factor` is {self.factor:g}; lower that.")
        return rate * min(1.0, (clock.step - since[0] + 1) / max(1, self.ramp))

    def _unramped(self, clock: TrainState, steps_before: int, epochs_before: int) -> float:
        step = clock.step - steps_before + 1
        time = clock.epochs_done - epochs_before + 1 if self.unit == "epoch" else step
        share = min(1.0, time / self.length if self.length else step / max(1, clock.last_step - steps_before))
        match self.kind:
            case "step":
                assert self.interval
                return max(self.final, self.initial * self.factor ** (time // self.interval))
            case "exponential":
                intervals = (time - 1) / (self.interval or 1)
                return max(self.final, self.initial * self.factor ** (intervals // 1 if self.stairs else intervals))
            case "table":
                return next((rate for moment, rate in reversed(self.table) if moment < time), self.initial)
            case "plateau":
                return max(self.final, self.initial * self.factor ** self._num_cuts(clock.epoch_losses[epochs_before:]))
            case "warmup":
                return self.initial + (self.final - self.initial) * share
            case "cosine":
                return self.final + (self.initial - self.final) * (1 + math.cos(math.pi * share)) / 2
        return self.initial

    def _num_cuts(self, epoch_losses: Sequence[float]) -> int:
        if len(epoch_losses) <= self.patience:
            return 0
        losses = np.asarray(epoch_losses)
        best_before = np.minimum.accumulate(losses)[: -self.patience]
        best_lately = np.lib.stride_tricks.sliding_window_view(losses[1:], self.patience).min(axis=1)
        num_cuts = 0
        last_cut = -math.inf
        for epoch in np.flatnonzero(best_before - best_lately <= self.threshold).tolist():
            if epoch - last_cut > self.cooldown:
                num_cuts = num_cuts + 1
                last_cut = epoch
        return num_cuts
