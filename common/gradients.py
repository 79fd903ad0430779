"""Averaging gradients over processes once in a step, whatever each process did in that step.

DistributedDataParallel by itself expects one backward pass after each forward pass of the wrapped module, on every
process, and waits for ever otherwise. So all passes run under `no_sync`, and its reducer is started for a process's
last micro-batch, whose backward pass then overlaps the exchange. `finish` completes whatever that pass left out.
"""

import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

_WRAPPERS: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
"""What `accelerator.prepare` has wrapped models in. Accelerate keeps no list of them."""


@register_module_module_registration_hook
def _note_wrapper(parent: nn.Module, name: str, child: nn.Module) -> None:
    if isinstance(parent, DistributedDataParallel):
        _WRAPPERS.add(parent)


def prepared_modules(accelerator: Accelerator) -> list[nn.Module]:
    """All prepared models and their parts, each once. `modules()` would work out every name, in every step."""
    modules = list(dict.fromkeys(accelerator._models))
    known = {None, *modules}
    for module in modules:
        for child in module._modules.values():
            if child not in known:
                known.add(child)
                modules.append(child)
    return modules


def prepared_parameters(accelerator: Accelerator, modules: list[nn.Module]) -> list[Tensor]:
    """Those of the `prepared_modules` and of all prepared optimisers, each once, in the same order on every process."""
    found = [x for module in modules for x in module._parameters.values() if x is not None]
    found += [x for optimizer in accelerator._optimizers for group in optimizer.param_groups for x in group["params"]]
    return list({id(x): x for x in found}.values())


def keep_own_buffers() -> None:
    """A wrapper would send its buffers round in a forward pass, which not every process makes."""
    for wrapper in _WRAPPERS:
        wrapper.broadcast_buffers = False


class _Touch(torch.autograd.Function):
    """Depends on parameters and gives them no gradient, which tells the reducer that none will come."""

    @staticmethod
    def forward(context: Any, *parameters: Tensor) -> Tensor:
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, ...]:
        return (None,) * len(context.needs_input_grad)


class _Start(torch.autograd.Function):
    """Only inside such a function does the reducer's remark that no parameter is unused become a Python warning."""

    @staticmethod
    def forward(context: Any, reducer: Any, outputs: list[Tensor]) -> None:
        reducer.prepare_for_backward(outputs)


class GradientExchange:
    """For the result of `accelerator.prepare(model)`. On one process it does nothing."""

    def __init__(self, accelerator: Accelerator, model: nn.Module) -> None:
        self.accelerator, self.wrapper = accelerator, model if isinstance(model, DistributedDataParallel) else None
        self.reduced: list[Tensor] = []
        """The parameters that the wrapper's reducer exchanges."""
        self.started = False
        self._layout: list[tuple[int, torch.Size]] = []
        self._pending: dict[Tensor, None] = {}
        self._hooks = ExitStack()
        keep_own_buffers()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Around all of a step's passes, for all prepared models."""
        keep_own_buffers()
        if self.wrapper:
            trained: list[Tensor] = [x for x in self.wrapper.parameters() if x.requires_grad]
            if (layout := [(id(x), x.shape) for x in trained]) != self._layout:  # One has grown or was frozen.
                self.reduced, self._layout = trained, layout
                self.reset()
        with ExitStack() as paused:
            for wrapper in _WRAPPERS:
                paused.enter_context(wrapper.no_sync())
            yield

    def start(self) -> None:
        """From now on a gradient is sent as soon as it is there. A second one for the same parameter is an error."""
        if self.wrapper and self.reduced and not self.started:
            self.started, self._pending = True, dict.fromkeys(self.reduced)
            for parameter in self.reduced:
                node = torch.autograd.graph.get_gradient_edge(parameter).node
                self._hooks.callback(node.register_prehook(partial(self._expect, parameter)).remove)
                self._hooks.callback(node.register_hook(partial(self._tick, parameter)).remove)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "find_unused_parameters=True was specified")
                _Start.apply(self.wrapper.reducer, [_Touch.apply(*self.reduced)])

    def finish(self) -> None:
        """Every process calls it once in each attempt at a step. What no process gave a gradient still has none."""
        with torch.enable_grad(), self._hooks:
            self.start()
            self.started = False
            if self._pending:
                _Touch.apply(*self._pending).backward()

    def reset(self) -> None:
        """Build the reducer again: for other parameters, or after a backward pass that broke off."""
        if self.wrapper and self.reduced:
            attributes = self.wrapper.__getstate__()
            del self.wrapper.logger, self.wrapper.reducer  # It holds on to each parameter's old shape.
            self.wrapper.__setstate__(attributes)

    def average(self, tensors: Sequence[Tensor]) -> None:
        """For gradients that the reducer does not know. A missing one counts as zeros."""
        for dtype in dict.fromkeys(x.dtype for x in tensors):
            group = [x for x in tensors if x.dtype == dtype]
            gradients = [torch.zeros_like(x) if x.grad is None else x.grad.to_dense() for x in group]
            flat = torch.cat([gradient.flatten().to(self.accelerator.device) for gradient in gradients])
            means = self.accelerator.reduce(flat, "mean").split([x.numel() for x in group])
            for tensor, mean in zip(group, means, strict=True):
                tensor.grad = torch.empty_like(tensor).copy_(mean.view(tensor.shape))

    def _expect(self, parameter: Tensor, *_: object) -> None:
        if parameter not in self._pending:
            raise RuntimeError("For several backward passes in a micro-batch, use @retry_on_out_of_memory.")

    def _tick(self, parameter: Tensor, *_: object) -> None:
        del self._pending[parameter]
