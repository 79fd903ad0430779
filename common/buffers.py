"""Buffers that change in a forward pass. Each process changes its own, by the items that it happens to get."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

FIRST_STEPS = 3
"""For this many steps of a launch all values are compared. Later, PyTorch's count of in-place changes is trusted."""


class BufferWatch:
    """Tells which buffers the micro-batches changed, and undoes that when a step is given up or repeated."""

    def __init__(self) -> None:
        self.num_steps = 0
        self.has_batch_norm = False
        self._changing: set[tuple[nn.Module, str]] = set()
        self._before: list[tuple[nn.Module, str, Tensor, int, Tensor | None]] = []

    def begin(self, modules: list[nn.Module]) -> None:
        self._before = [
            (module, name, x, x._version, x.clone() if self._is_copied(module, name) else None)
            for module in modules
            for name, x in module._buffers.items()
            if x is not None and name not in module._non_persistent_buffers_set
        ]

    def changed(self) -> list[str]:
        """Their names, less those of normalisation layers, which set `has_batch_norm`."""
        names = []
        for module, name, buffer, version, copy in self._before:
            now = getattr(module, name)
            if copy is None:
                differs = now is not buffer or now._version != version
            else:
                differs = now.shape != copy.shape or not torch.allclose(now, copy, rtol=0, atol=0, equal_nan=True)
            if differs:
                self._changing.add((module, name))
                self.has_batch_norm |= isinstance(module, _NormBase)
                names += [] if isinstance(module, _NormBase) else [f"{type(module).__name__}.{name}"]
        return names

    def undo(self) -> None:
        for module, name, _, _, copy in self._before:
            if copy is not None:
                setattr(module, name, copy)
        self._before = []

    def _is_copied(self, module: nn.Module, name: str) -> bool:
        return self.num_steps < FIRST_STEPS or (module, name) in self._changing


def weight_sums(models: list[nn.Module]) -> list[tuple[str, float]]:
    """A number for each parameter and buffer, by which processes can tell that theirs are no longer the same."""
    return [
        (f"{type(module).__name__}.{name}", x.detach().float().abs().sum().item())
        for model in models
        for module in model.modules()
        for name, x in (module._parameters | module._buffers).items()
        if x is not None and not isinstance(module, _NormBase) and name not in module._non_persistent_buffers_set
    ]
