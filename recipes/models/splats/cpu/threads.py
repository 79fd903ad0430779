"""Threads for kernels that release the GIL. Numba's own bring a second OpenMP runtime, which aborts on macOS."""

import ctypes
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any, TypeVar

import torch

Task = TypeVar("Task")

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@cache
def _pool(size: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size)


@cache
def _openmp() -> Any:
    """PyTorch's own threads spin between its operations, and would leave a pool no core. On Linux they can be used."""
    return getattr(ctypes.CDLL(None), "GOMP_parallel", None) if sys.platform == "linux" else None


def in_parallel(function: Callable[[Task], object], tasks: Iterable[Task]) -> None:
    """On as many threads as PyTorch has. Tasks write to separate places, so that number changes no result."""
    pending = iter(list(tasks))
    others = torch.get_num_threads() - 1
    errors = []

    def work(_: object = None) -> None:
        try:
            for task in pending:
                function(task)
        except BaseException as error:
            errors.append(error)

    if others and (parallel := _openmp()):
        parallel(_Callback(work), None, others + 1, 0)
    else:
        futures = [_pool(others).submit(work) for _ in range(others)]
        work()
        wait(futures)
    if errors:
        raise errors[0]
