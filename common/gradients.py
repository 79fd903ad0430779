"""Averaging gradients over processes once in a step, whatever each process did in that step.

DistributedDataParallel expects one backward pass after each forward pass, on every process, and waits for ever
otherwise. So all passes run under `no_sync`, and `accelerator.reduce` averages the gradients after the last.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from weakref import WeakKeyDictionary

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

_WRAPPERS: WeakKeyDictionary[DistributedDataParallel, list[torch.Size]] = WeakKeyDictionary()
"""What `accelerator.prepare` has wrapped models in, with their parameters' shapes. Accelerate keeps no such list."""


@register_module_module_registration_hook
def _note_wrapper(parent: nn.Module, name: str, child: nn.Module) -> None:
    if isinstance(parent, DistributedDataParallel):
        _WRAPPERS[parent] = [x.shape for x in child.parameters()]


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


@contextmanager
def no_sync(accelerator: Accelerator) -> Iterator[None]:
    """`accelerator.no_sync` for all prepared models."""
    keep_own_buffers()
    with ExitStack() as paused:
        for wrapper, known_shapes in list(_WRAPPERS.items()):
            if (shapes := [x.shape for x in wrapper.parameters()]) != known_shapes:
                _WRAPPERS[wrapper] = shapes
                _renew_accumulators(wrapper)
            paused.enter_context(accelerator.no_sync(wrapper))
        yield


def _renew_accumulators(model: nn.Module) -> None:
    """A wrapper holds on to autograd's node for each parameter, which refuses a gradient of another shape than the
    first. Autograd makes a new node when a parameter changes its type."""
    for parameter in model.parameters():
        values = parameter.data
        parameter.data = values.new_empty(0, dtype=torch.float64 if values.dtype != torch.float64 else torch.float32)
        parameter.data = values


def average(accelerator: Accelerator, tensors: Sequence[Tensor]) -> None:
    """Give each tensor the mean of its gradients on all processes. A missing one counts as zeros."""
    for dtype in dict.fromkeys(x.dtype for x in tensors):
        group = [x for x in tensors if x.dtype == dtype]
        gradients = [torch.zeros_like(x) if x.grad is None else x.grad.to_dense() for x in group]
        flat = torch.cat([gradient.flatten().to(accelerator.device) for gradient in gradients])
        means = accelerator.reduce(flat, "mean").split([x.numel() for x in group])
        for tensor, gradient, mean in zip(group, gradients, means, strict=True):
            tensor.grad = gradient.copy_(mean.view(tensor.shape))
