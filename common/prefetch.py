"""Preparing the coming batches on the host while the device works on this one."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from typing import TypeVar

from torch import Tensor

from common.state import TrainState

Batch = TypeVar("Batch")


def prefetch(state: TrainState, prepare: Callable[[int, Tensor], Batch], ahead: int) -> Iterator[Batch]:
    """`prepare(step, indices)` for each step from the state's on, on threads, up to so many steps `ahead`.

    An error is raised at the step that it belongs to.
    """
    while not ahead:
        yield prepare(state.step, state.next_batch())
    coming = copy(state)
    coming.epoch_losses = []
    pending = deque[Future[Batch]]()
    with ThreadPoolExecutor(ahead) as pool:
        while True:
            while len(pending) <= ahead:
                pending.append(pool.submit(prepare, coming.step, coming.next_batch()))
                coming.advance(0.0)
            yield pending.popleft().result()
