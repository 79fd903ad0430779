"""A GPU that is played by the CPU, to count what a step would launch on a real one and how often the host would wait.

Tensors that were sent to it say that they are on `cuda`, so the code takes its paths for a GPU. As on a real one,
mixing them with the host's tensors is an error.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from traceback import extract_stack
from typing import Any
from unittest import mock

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda")
ROOT = Path(__file__).parents[1]
WAITING = {"_local_scalar_dense", "nonzero", "_unique2", "unique_consecutive", "masked_select", "bincount", "equal"}
"""Operators whose result, or its size, the host needs."""
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
MIXING = {"__getitem__", "__setitem__", "__set__", "copy_", "_has_compatible_shallow_copy_type"}
FREE = {"empty", "empty_like", "new_empty", "empty_strided", "detach", "_unsafe_view", "lift_fresh"}


def is_there(value: object) -> bool:
    return isinstance(value, Tensor) and getattr(value.untyped_storage(), "is_on_gpu", False)


class PretendGpu:
    def __init__(self) -> None:
        self.operations = 0
        self.waits = Counter[str]()
        """By the function of this project that waited."""
        self.destination: bool | None = None
        """Whether the call under way puts its result on the GPU; None if that follows from its inputs."""
        self.in_kernel = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        with (
            mock.patch.object(Accelerator, "device", GPU),
            mock.patch.object(torch.cuda, "mem_get_info", lambda _: (1 << 34, 1 << 34)),
            _Calls(self),
            _Operators(self),
        ):
            yield

    @contextmanager
    def kernel(self, name: str) -> Iterator[None]:
        """One of gsplat's, whatever stands in for it."""
        self.operations += 1
        if name == "intersect_tile":
            self.wait()
        self.in_kernel = True
        try:
            yield
        finally:
            self.in_kernel = False

    def wait(self) -> None:
        folders = str(ROOT / "recipes"), str(ROOT / "common")
        ours = [f"{Path(x.filename).name}:{x.name}" for x in extract_stack() if x.filename.startswith(folders)]
        self.waits[ours[-1] if ours else "elsewhere"] += 1


class _Calls(TorchFunctionMode):
    """Sees devices as Python names them."""

    def __init__(self, gpu: PretendGpu) -> None:
        self.gpu = gpu

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        gpu = self.gpu
        kwargs = dict(kwargs or {})
        name = getattr(getattr(func, "__self__", None), "__name__", "") if func.__name__ == "__get__" else func.__name__
        if gpu.in_kernel:
            return func(*args, **kwargs)
        if func is Tensor.backward:  # With this mode on, for gradients that are written in Python.
            with self:
                return torch.autograd.backward(args[0], **{"grad_tensors": kwargs.pop("gradient"), **kwargs})
        there = bool(args) and is_there(args[0])
        if there and name in ("device", "is_cpu", "is_cuda"):
            return {"device": GPU, "is_cpu": False, "is_cuda": True}[name]
        if there and name in ("numpy", "__array__"):
            raise TypeError("A tensor on the GPU cannot be a NumPy array.")
        if there and name in ("tolist", "new_tensor"):
            gpu.wait()
        if name in ("to", "cpu"):
            return self._move(args[0], *(args[1:] if name == "to" else ["cpu"]), **kwargs)
        if name == "_parse_to" or not (kwargs.get("device") or name == "new_tensor"):
            places = {is_there(x) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.ndim}
            if len(places) > 1 and name not in MIXING:
                raise RuntimeError(f"{name} was given tensors of both the GPU and the host.")
            return func(*args, **kwargs)
        to_gpu = torch.device(kwargs["device"]).type == "cuda" if kwargs.get("device") else there
        if to_gpu and not there and name in ("tensor", "as_tensor"):
            gpu.wait()
        wanted = kwargs.pop("requires_grad", False)
        made = self._on(to_gpu, lambda: func(*args, **kwargs | {"device": "cpu"}).clone())
        return made.requires_grad_() if wanted else made

    def _move(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        kwargs.pop("copy", None)
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        to_gpu = is_there(tensor) if device is None else device.type == "cuda" or any(map(is_there, args))
        if to_gpu == is_there(tensor):
            return tensor.to(dtype=dtype)
        if not (to_gpu and non_blocking):
            self.gpu.wait()
        return self._on(to_gpu, lambda: tensor.to(dtype=dtype, copy=True))

    def _on(self, to_gpu: bool, make: Callable[[], Tensor]) -> Tensor:
        before = self.gpu.operations
        self.gpu.destination = to_gpu
        try:
            made = make()
        finally:
            self.gpu.destination = None
        self.gpu.operations = before + to_gpu
        return made


class _Operators(TorchDispatchMode):
    """Sees each kernel, those of the backward pass too."""

    def __init__(self, gpu: PretendGpu) -> None:
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        gpu = self.gpu
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        there = gpu.in_kernel or any(map(is_there, inputs))
        if func.is_view or not (there if gpu.destination is None else gpu.destination):
            return result
        is_mixed = any(x.ndim and not is_there(x) for x in inputs)
        if not gpu.in_kernel and gpu.destination is None:
            gpu.operations += name not in FREE
            has_mask = name in INDEXING and any(x is not None and x.dtype == torch.bool for x in args[1])
            if name in WAITING or has_mask or (is_mixed and name in (*INDEXING, "copy_")):
                gpu.wait()
        for output in tree_leaves(result):
            if isinstance(output, Tensor):
                output.untyped_storage().is_on_gpu = True  # type: ignore[attr-defined]
        return result
