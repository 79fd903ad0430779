"""Splitting one batch over processes and into micro-batches, without changing its result."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn

from common import draws, gradients
from common.buffers import FIRST_STEPS, BufferWatch, weight_sums
from common.console import log
from common.errors import UserError, some
from common.gradients import prepared_modules, prepared_parameters
from common.memory import ran_out_of_memory
from common.state import TrainState
from common.stopping import Interrupted

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Diverged(ArithmeticError):
    """A loss, gradient or weight is no longer a finite number."""


def split_evenly(items: range, num_parts: int) -> list[range]:
    """Consecutive parts whose sizes differ by one at most; some are empty if there are too few items."""
    return [items[len(items) * k // num_parts : len(items) * (k + 1) // num_parts] for k in range(num_parts)]


@dataclass
class MicroBatch:
    indices: Tensor
    """[B] of its items in the data, on the device."""
    positions: Tensor
    """[B] where those stand in the whole batch. Random draws depend on these, never on the process."""
    span: slice
    """The same as a slice, which takes its rows of the whole batch's tensors without copying them."""
    share: float
    """Its size over that of the whole batch."""
    weight: float
    """What to multiply its mean loss by: its share, times the number of processes, as gradients are averaged."""
    state: TrainState
    totals: dict[str, Tensor] = field(repr=False)

    def record(self, **means: Tensor | float) -> None:
        """Add means over this micro-batch, `loss` among them, to those of the whole batch."""
        for name, mean in means.items():
            value = torch.as_tensor(mean).detach().to(self.positions.device, torch.float32, non_blocking=True)
            self.totals[name] = self.totals.get(name, 0) + value.reshape(()) * self.share

    def uniform(self, count: int, purpose: str) -> Tensor:
        """[B, count] numbers between 0 and 1, the same for an item however the batch is split."""
        return draws.uniform(self.positions, count, self.state.spec.seed, purpose, self.state.step)

    def normal(self, count: int, purpose: str) -> Tensor:
        """The same from a standard normal distribution."""
        return draws.normal(self.positions, count, self.state.spec.seed, purpose, self.state.step)

    def integers(self, count: int, purpose: str) -> Tensor:
        """The same from the integers below 2⁶²."""
        return draws.integers(self.positions, count, self.state.spec.seed, purpose, self.state.step)


class MicroBatches:
    """Gradient accumulation that stays exact when the shares are uneven, or a process has none.

        for batch in micro_batches(state.next_batch()):  # They run under `no_sync`.
            loss = ...  # A mean over the items `batch.indices`.
            accelerator.backward(loss * batch.weight)
            batch.record(loss=loss)
        losses = micro_batches.means

    After the loop, every prepared parameter has the whole batch's gradient on every process, however it was used:
    through the model's `forward` or not, in one backward pass or in several.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        model: nn.Module,
        state: TrainState,
        max_size: int | None = None,
        item_size_key: str = "the size of an item",
    ) -> None:
        """`model` is as `prepare` returned it. `item_size_key` is what to lower when a single item does not fit."""
        self.accelerator = accelerator
        self.state = state
        self.max_size = max_size
        self.item_size_key = item_size_key
        self.means: dict[str, float] = {}
        """What was recorded in the last batch."""
        self.model = model
        self._buffers = BufferWatch()
        self._no_sync = ExitStack()
        self._leaves: list[Tensor] = []
        self._earlier_gradients: dict[Tensor, Tensor] = {}
        self._loops = (-1, 0)
        """A step, and how many loops over micro-batches it has finished."""
        self._size = 0
        """Of the micro-batch that is being worked on; 0 outside the loop."""
        self._warned = False
        gradients.keep_own_buffers()

    def __call__(self, indices: Tensor, leaves: Sequence[Tensor] = ()) -> Iterator[MicroBatch]:
        """This process's share of a batch. `leaves` are tensors, besides parameters, whose gradients are wanted."""
        accelerator = self.accelerator
        state = self.state
        totals = dict[str, Tensor]()
        if self._size:
            raise UserError("The loop over micro-batches was left early. Use `continue` in it, not `break`.")
        share = self.share(len(indices))
        count = max(state.spec.gradient_accumulation_steps, math.ceil(len(share) / (self.max_size or len(indices))))
        parts = split_evenly(share, min(count, len(share)))
        indices = indices.to(accelerator.device, non_blocking=True)
        self.means = {}
        modules = prepared_modules(accelerator)
        self._leaves = [*prepared_parameters(accelerator, modules), *leaves]
        labels = self._labels()
        self._buffers.begin(modules)
        self._no_sync.enter_context(gradients.no_sync(accelerator))
        for part in parts:
            if state.stop.is_overdue:
                return self._conclude({}, gave_up=True)
            draws.seed_global_generators(accelerator.device, *labels, part.start)
            self._size = len(part)
            fraction = len(part) / len(indices)
            positions = torch.arange(part.start, part.stop, device=indices.device)
            span = slice(part.start, part.stop)
            weight = fraction * accelerator.num_processes
            yield MicroBatch(indices[span], positions, span, fraction, weight, state, totals)
        draws.seed_global_generators(accelerator.device, *labels, "update")
        self._conclude(totals, was_split=len(parts) > 1)
        self._loops = state.step, labels[-1] + 1

    def share(self, batch_size: int) -> range:
        """The positions in a batch that are this process's."""
        return split_evenly(range(batch_size), self.accelerator.num_processes)[self.accelerator.process_index]

    def _labels(self) -> tuple[int, int, int]:
        step, count = self._loops
        return self.state.spec.seed, self.state.step, count if step == self.state.step else 0

    def _conclude(self, totals: dict[str, Tensor], **flags: bool) -> None:
        """Exchange gradients and news. Raises, on all processes and before any update, if the step does not stand."""
        accelerator = self.accelerator
        self._size = 0
        self._no_sync.close()
        sums = [x.grad.sum().to(accelerator.device) for x in self._leaves if x.grad is not None]
        figures = [*totals.values(), *([torch.stack(sums).sum().float()] if sums else [])]
        values = torch.stack(figures).tolist() if figures else []  # The step's one wait for the device.
        report: dict[str, Any] = {
            "totals": dict(zip(totals, values, strict=False)),
            "finite": not sums or math.isfinite(values[-1]),
            "gradients": [k for k, x in enumerate(self._leaves) if x.grad is not None],
            "buffers": self._buffers.changed(),
            "weights": self._weight_sums(),
            "stop": self.state.stop.report(),
        }
        reports = gather_object([report | flags])
        self.state.stop.agree([x["stop"] for x in reports])
        if any(x.get("gave_up") for x in reports):
            self._undo()
            raise Interrupted(self.state.stop.agreed_signum, agreed=True)
        self._check_replicas(reports)
        if accelerator.num_processes > 1:
            used = sorted({k for x in reports for k in x["gradients"]})
            gradients.average(accelerator, [self._leaves[k] for k in used])

        self.means = {"loss": 0.0}
        for name, total in (pair for x in reports for pair in x["totals"].items()):
            self.means[name] = self.means.get(name, 0.0) + total
        if not math.isfinite(self.means["loss"]):
            raise Diverged(f"the loss is {self.means['loss']}")
        if scaler := accelerator.scaler:  # Under fp16 an overflow is routine: the scaler skips that update.
            scaler.scale(torch.zeros((), device=accelerator.device))  # Sets it up, also on a process with no share.
        elif not all(x["finite"] for x in reports):
            raise Diverged("a gradient is not finite")
        self._buffers.num_steps += 1

    def _weight_sums(self) -> list[tuple[str, float]]:
        if self.accelerator.num_processes == 1 or self._buffers.num_steps >= FIRST_STEPS:
            return []
        return weight_sums(self.accelerator._models)

    def _check_replicas(self, reports: list[dict[str, Any]]) -> None:
        changed = {name for x in reports for name in x["buffers"]}
        first = reports[0]["weights"]
        for report in reports:
            changed |= {
                name for (name, a), (_, b) in zip(first, report["weights"], strict=True) if abs(a - b) > 1e-3 * a
            }
        if self._buffers.has_batch_norm and (len(reports) > 1 or reports[0].get("was_split")) and not self._warned:
            self._warned = True
            log.warning(
                "Batch normalisation sees one micro-batch at a time, so results depend on how a batch is split."
            )
        if changed and (len(reports) > 1 or reports[0].get("was_split")):
            self._undo()
            raise UserError(
                f"{some(sorted(changed))} is changed by each micro-batch or process for itself, so it depends on how "
                "the batch is split. Sum its increments in a local tensor, and after the loop add accelerator.reduce "
                "of that."
            )

    def _recover(self, error: BaseException) -> bool:
        """Whether the step may be tried again after this error in a micro-batch."""
        size = self._size
        self._size = 0
        self._no_sync.close()
        if size and ran_out_of_memory(error):
            if size == 1:
                self._buffers.undo()
                raise UserError(f"Out of memory on a single item. Lower {self.item_size_key}.") from None
            self.max_size = size // 2
            log.info(
                f"Out of memory on process {self.accelerator.process_index}: repeating the step in micro-batches of "
                f"{self.max_size}. Results do not change.",
                extra={"every_process": True},
            )
            return True
        return False

    def _undo(self) -> None:
        self._buffers.undo()
        for leaf in self._leaves:
            leaf.grad = self._earlier_gradients[leaf].clone() if leaf in self._earlier_gradients else None


def retry_on_out_of_memory(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a function that is given `MicroBatches` and loops over them: call it again with smaller ones.

    It is a function that is retried, because only leaving it frees the tensors and the graph of the failed pass.
    """

    @wraps(function)
    def retrying(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        (micro_batches,) = (x for x in (*args, *kwargs.values()) if isinstance(x, MicroBatches))
        accelerator = micro_batches.accelerator
        loops = micro_batches._loops
        # A step may have other losses, whose gradients a retry must keep.
        parameters = prepared_parameters(accelerator, prepared_modules(accelerator))
        micro_batches._earlier_gradients = {x: x.grad.clone() for x in parameters if x.grad is not None}
        while True:
            micro_batches._loops = loops
            draws.seed_global_generators(accelerator.device, *micro_batches._labels(), "batch")
            try:
                return function(*args, **kwargs)
            except (RuntimeError, MemoryError) as error:
                if not micro_batches._recover(error):
                    raise
            clear_device_cache(garbage_collection=True)  # Only here is the error gone, with the tensors of its frames.
            micro_batches._undo()

    return retrying
