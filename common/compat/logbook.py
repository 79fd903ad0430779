"""`Logbook`, on top of the `Checkpointer` that has taken its place."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from common.checkpointer import Checkpointer
from common.checkpoints import Checkpoint
from common.devices import LONG_WAIT, set_timeout
from common.report.live import SECONDS_BETWEEN_REPORTS as SECONDS_BETWEEN_REPORTS
from common.report.page import Pictures
from common.run import Run
from common.spec import Interval
from common.state import TrainState
from common.stopping import Interrupted


class Logbook(Checkpointer):
    def __init__(
        self,
        run: Run,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        clock: TrainState,
        start: Checkpoint | None,
        evaluations: dict[str, Interval | None] | None = None,
        notes: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(run, model, optimizer, clock, start, evaluations, notes)
        self.clock, self.stop = clock, clock.stop

    @property
    def due(self) -> list[str]:
        return self.should_evaluate

    @due.setter
    def due(self, names: list[str]) -> None:
        self.should_evaluate = names

    @property
    def running(self) -> bool:
        if self.stop.time_is_up and not (self.clock.finished or self.spec.profile_steps):
            raise Interrupted(0, agreed=True)
        return bool(self.due) or not self.clock.finished

    def record_step(self, values: dict[str, float]) -> None:
        self.clock.advance(values["loss"])
        self.accelerator.log(values, step=self.clock.step)
        self._end_step()

    def scoring(self) -> AbstractContextManager[None]:
        return self.evaluating()

    def record_scores(
        self,
        scores: dict[str, float],
        error: float | None,
        items: dict[str, dict[str, float]] | None = None,
        pictures: Pictures | None = None,
    ) -> None:
        self.accelerator.log(scores, step=self.clock.step)
        self.record_evaluation(error, items, pictures)

    def _begin_step(self) -> None:
        super()._begin_step()
        set_timeout(self.accelerator, LONG_WAIT)

    def _follow_phases(self) -> None:
        """Such a recipe takes its own laps."""

    def _refuse_loaders(self) -> None:
        if self.accelerator.num_processes > 1:
            super()._refuse_loaders()
