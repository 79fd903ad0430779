"""Threads for kernels that release the GIL. Numba's own bring a second OpenMP runtime, which aborts on macOS."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import TypeVar

import torch

Task = TypeVar("Task")


@cache
def _pool(size: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size)


def in_parallel(function: Callable[[Task], object], tasks: Iterable[Task]) -> None:
    """On as many threads as PyTorch has. Tasks write to separate places, so that number changes no result."""
    pending, others = iter(list(tasks)), torch.get_num_threads() - 1

    def work() -> None:
        for task in pending:
            function(task)

    futures = [_pool(others).submit(work) for _ in range(others)]
    try:
        work()
    finally:
        wait(futures)
    for future in futures:
        future.result()
