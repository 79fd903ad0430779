"""Keeping freed memory at hand, and running out of memory outside a training step."""

import ctypes
import os
import platform
from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from common.console import log

Result = TypeVar("Result")

M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
KEPT_BYTES = 256 << 20
LARGEST_KEPT_BYTES = 32 << 20


def keep_freed_memory() -> None:
    """glibc would give a step's tensors back to the kernel, which clears them page by page for the next step."""
    users_choice = os.environ.keys() & {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"}
    if platform.libc_ver()[0] == "glibc" and not users_choice:
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT_BYTES)


def ran_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        return should_reduce_batch_size(error) or "std::bad_alloc" in str(error)
    return isinstance(error, MemoryError)


class Chunks:
    """Does work a slice at a time. When memory runs out, the slices are halved from then on."""

    def __init__(self, size: int) -> None:
        self.size = size

    def map(self, function: Callable[[slice], Result], count: int) -> list[Result]:
        """`function` of consecutive slices of `range(count)`. A call that fails must have changed nothing."""
        results = []
        start = 0

        def next_slice() -> Result:
            return function(slice(start, min(count, start + self.size)))

        while start < count:
            results.append(self.retry(next_slice, count - start))
            start += self.size
        return results

    def cat(self, function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        """`function(rows)` for a gradient, inside `retry`. Split, it is computed again in the backward pass."""
        if len(rows) <= self.size:
            return function(rows)
        return torch.cat([checkpoint(function, part, use_reentrant=False) for part in rows.split(self.size)])

    def retry(self, function: Callable[[], Result], count: int) -> Result:
        """Call a function that works on `count` items, `size` at a time, until it has the memory for that."""
        while True:
            try:
                return function()
            except (RuntimeError, MemoryError) as error:
                if min(self.size, count) == 1 or not ran_out_of_memory(error):
                    raise
            clear_device_cache(garbage_collection=True)  # Only here is the error gone, with the tensors of its frames.
            self.size = min(self.size, count) // 2
            _tell_once(self.size)


@cache
def _tell_once(size: int) -> None:
    log.info(f"Out of memory: going on with {size:,} at a time. Results do not change.", extra={"every_process": True})
