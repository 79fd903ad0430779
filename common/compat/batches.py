"""`Cut`, which sums the gradients of a model that was not prepared. `MicroBatches` has taken its place."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from accelerate.utils.memory import clear_device_cache
from torch import Tensor

from common.batches import Diverged, split_evenly
from common.console import log
from common.errors import UserError
from common.memory import ran_out_of_memory
from common.stopping import Interrupted, Stop


class Cut:
    """Hands out this process's parts of a batch, and sums losses and gradients over all parts and processes.

    for places in cut.parts(batch_size, parameters):
        with cut.retry_if_out_of_memory():
            terms = ...  # sums over the items at `places`, divided by a count for the whole batch
            accelerator.backward(sum(terms.values()))
            cut.add(terms)
    terms = cut.sum()
    """

    def __init__(
        self,
        accelerator: Accelerator,
        min_parts: int = 1,
        max_items: int | None = None,
        item_size_key: str = "the size of an item",
        stop: Stop | None = None,
    ) -> None:
        """A part has at most `max_items`. `item_size_key` is what to lower when a single item does not fit."""
        self.accelerator, self.min_parts, self.max_items = accelerator, min_parts, max_items
        self.item_size_key, self.stop = item_size_key, stop or Stop()
        self._leaves: Sequence[Tensor] = ()
        self._terms: dict[tuple[str, bool], Tensor] = {}
        self._part_size, self._ran_out = 0, False

    def parts(self, batch_size: int, leaves: Sequence[Tensor]) -> Iterator[Tensor]:
        """Places in the batch, a part at a time. `leaves` are the tensors whose gradients are wanted."""
        self._leaves = leaves
        share = split_evenly(range(batch_size), self.accelerator.num_processes)[self.accelerator.process_index]
        while True:
            self._terms, self._ran_out = {}, False
            for leaf in leaves:
                leaf.grad = None
            num_parts = max(min(self.min_parts, batch_size), math.ceil(len(share) / (self.max_items or batch_size)))
            for part in filter(None, split_evenly(share, num_parts)):
                if self.stop.signum:  # Launchers allow five seconds, and a step may take longer.
                    return
                self._part_size = len(part)
                yield torch.arange(part.start, part.stop, device=self.accelerator.device)
                if self._ran_out:
                    clear_device_cache(garbage_collection=True)
                    break
            else:
                return

    @contextmanager
    def retry_if_out_of_memory(self) -> Iterator[None]:
        """When memory runs out, `parts` starts this process's share again in parts of half the size."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not ran_out_of_memory(error):
                raise
            if self._part_size == 1:
                raise UserError(f"Out of memory on a single item. Lower {self.item_size_key}.") from None
            self.max_items, self._ran_out = self._part_size // 2, True
            log.warning(
                f"Out of memory on process {self.accelerator.process_index}: repeating the step in parts of "
                f"{self.max_items}. Results do not change.",
                extra={"every_process": True},
            )

    def add(self, terms: dict[str, Tensor], **others: Tensor) -> None:
        """Book a part's terms of the loss, and `others` that are summed in the same way but are not in the loss."""
        for in_loss, values in ((True, terms), (False, others)):
            for name, value in values.items():
                self._terms[name, in_loss] = self._terms.get((name, in_loss), 0) + value.detach().float().reshape(())

    def sum(self) -> dict[str, float]:
        """Leave the whole batch's gradient on every leaf, and return its `loss` and each term of it.

        Raises before any weight changes if a process was told to stop or a value is not finite.
        """
        values = torch.stack(list(self._terms.values())).tolist() if self._terms else []  # Waits for the device.
        own_terms = dict(zip(self._terms, values, strict=True))
        reports = gather_object([(own_terms, self.stop.signum, time.monotonic() > self.stop.deadline)])
        if signum := max(signum for _, signum, _ in reports):
            raise Interrupted(signum, agreed=True)
        self.stop.time_is_up = any(late for _, _, late in reports)
        terms: dict[tuple[str, bool], float] = {}
        for process_terms, _, _ in reports:
            terms |= {name: terms.get(name, 0.0) + term for name, term in process_terms.items()}

        gradients: Sequence[Tensor] = [torch.zeros_like(x) if x.grad is None else x.grad for x in self._leaves]
        if self.accelerator.num_processes > 1:
            flat = self.accelerator.reduce(torch.cat([gradient.flatten() for gradient in gradients]), "sum")
            gradients = flat.split([x.numel() for x in self._leaves])
        for leaf, gradient in zip(self._leaves, gradients, strict=True):
            leaf.grad = gradient.view_as(leaf)

        loss = sum(term for (_, in_loss), term in terms.items() if in_loss)
        if not math.isfinite(loss):
            raise Diverged(f"the loss is {loss}")
        if scaler := self.accelerator.scaler:  # Under fp16 an overflow is routine: the scaler skips that update.
            scaler.scale(gradients[0].new_zeros(()))  # Its first use sets it up, and this process may have had no part.
        elif not torch.stack([x.sum() for x in gradients]).sum().isfinite():
            raise Diverged("a gradient is not finite")
        return {"loss": loss} | {name: term for (name, _), term in terms.items()}
