"""Where a run stands, and which items come next."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import draws
from common.errors import UserError
from common.spec import Interval, RunSpec
from common.stopping import Stop

MAX_STORED_ORDER = 1 << 20
"""The order of more items than this, such as the pixels of a capture, is worked out a stretch at a time."""
ORDER_AHEAD = 1 << 15


@dataclass
class TrainState:
    """Counts finished steps and epochs. The place in the epoch is kept in items, so the batch size may change."""

    spec: RunSpec
    num_items: int
    drop_last: bool = False
    """Leave out the short batch that ends an epoch."""

    step: int = 0
    epochs_done: int = 0
    items_done: int = 0
    epoch_losses: list[float] = field(default_factory=list)
    """Mean loss of each finished epoch."""
    loss_sum: float = 0.0
    steps_in_epoch: int = 0

    def __post_init__(self) -> None:
        if not (self.spec.steps or self.spec.epochs):
            raise UserError("Neither steps nor epochs is set. Give the run a length, such as --set steps=1000.")
        self.batch_size = min(self.spec.batch_size, self.num_items)
        self.stop = Stop(self.spec.max_minutes)
        self.loss = 0.0
        """Of the last finished step."""
        self.endless = False
        """For `profile_steps`, which may be more than the run has."""
        self._known = (-1, range(0))  # An epoch, and places in it.
        self._order = torch.empty(0)  # The items at those places.

    @property
    def last_step(self) -> int:
        if self.spec.epochs is None:
            return self.spec.steps or 0
        later_epochs = self.spec.epochs - self.epochs_done - 1
        if later_epochs < 0:
            return self.step
        return self.step + self._batches_after(self.items_done) + later_epochs * self._batches_after(0)

    @property
    def finished(self) -> bool:
        return self.step >= self.last_step and not self.endless

    @property
    def epoch(self) -> int:
        """The epoch of the last finished step, from 1."""
        return self.epochs_done + (self.items_done > 0)

    def next_batch(self) -> Tensor:
        """[B] indices of the next step's items, the same on every process. Each epoch has its own order."""
        epoch, known = self._known
        first = self.items_done
        end = min(first + self.batch_size, self.num_items)
        labels = (self.spec.seed, "order", self.epochs_done)
        if epoch != self.epochs_done or first not in known or end > known.stop:
            if self.num_items > MAX_STORED_ORDER:
                known = range(first, min(end + ORDER_AHEAD, self.num_items))
                order = draws.shuffled(np.arange(known.start, known.stop), self.num_items, *labels)
            else:
                known = range(self.num_items)
                order = draws.generator(*labels).permutation(self.num_items)
            self._known = (self.epochs_done, known)
            self._order = torch.from_numpy(order)
        return self._order[first - known.start : end - known.start]

    def advance(self, loss: float) -> None:
        """Count a finished step."""
        self.loss = loss = float(loss)
        self.step += 1
        self.items_done += self.batch_size
        self.loss_sum += loss
        self.steps_in_epoch += 1
        self.settle()

    def settle(self) -> None:
        """End the epoch if no batch is left in it, as also happens when a resumed run has a larger batch."""
        if self._batches_after(self.items_done) <= 0:
            self.epoch_losses.append(self.loss_sum / max(1, self.steps_in_epoch))
            self.epochs_done += 1
            self.items_done = 0
            self.loss_sum = 0.0
            self.steps_in_epoch = 0

    def every(self, interval: Interval | None) -> bool:
        """Whether the last finished step ended one of these intervals."""
        if interval is None or self.step == 0:
            return False
        if isinstance(interval, int):
            return self.step % interval == 0
        return self.items_done == 0 and self.epochs_done % int(interval.split()[0]) == 0

    def at(self, moment: Interval) -> bool:
        """Whether the last finished step is this one, or ended this epoch."""
        return moment == self.step or (self.items_done == 0 and moment == f"{self.epochs_done} epochs")

    def reached(self, moment: Interval | None) -> bool:
        """Whether this many steps, or epochs, are finished. None stands for the start."""
        if isinstance(moment, str):
            return self.epochs_done >= int(moment.split()[0])
        return self.step >= (moment or 0)

    def state_dict(self) -> dict[str, Any]:
        names = ("step", "epochs_done", "items_done", "epoch_losses", "loss_sum", "steps_in_epoch")
        return {name: getattr(self, name) for name in names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.settle()

    def _batches_after(self, items_done: int) -> int:
        full, rest = divmod(max(0, self.num_items - items_done), self.batch_size)
        return full + (rest > 0 and not self.drop_last)
