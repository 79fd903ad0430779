"""gsplat on a CPU: its own wrappers, over the PyTorch versions that it tests its kernels against.

Blending is written out here, on gsplat's tile lists, since its version of that needs CUDA too.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import torch
from torch import Tensor

Launch = Callable[[str], AbstractContextManager[object]]
"""It is entered, with the kernel's name, around each kernel and each gradient of one."""


@contextmanager
def gsplat_on_the_cpu(launch: Launch = nullcontext) -> Iterator[None]:
    from gsplat.cuda import _torch_impl as reference
    from gsplat.cuda import _wrapper as wrapper

    def covariances(quats: Tensor, scales: Tensor, *options: bool) -> Any:
        found = reference._quat_scale_to_covar_preci(quats, scales, *options)
        return tuple(torch.zeros(0) if x is None else x for x in found)

    def projection(means: Tensor, _: None, quats: Tensor, scales: Tensor, *rest: Any) -> Any:
        return reference._fully_fused_projection(means, covariances(quats, scales)[0], *rest[:7])

    def tiles(centers: Tensor, radii: Tensor, depths: Tensor, *rest: Any) -> Any:
        assert radii.dtype == torch.int32
        return reference._isect_tiles(centers.detach(), radii, depths.detach(), *rest[3:7])

    kernels: dict[str, Callable[..., Any]] = {
        "_QuatScaleToCovarPreci": covariances,
        "_FullyFusedProjection": projection,
        "_SphericalHarmonics": lambda degree, dirs, coeffs, _: reference._spherical_harmonics(degree, dirs, coeffs),
        "_RasterizeToPixels": _blend,
        "intersect_tile": tiles,
        "intersect_offset": reference._isect_offset_encode,
    }

    def kernel(name: str) -> Callable[..., Any]:
        return partial(_Kernel.apply, partial(launch, name), kernels[name])

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(wrapper, "_make_lazy_cuda_func", kernel))
        for name in filter(partial(hasattr, wrapper), kernels):
            patches.enter_context(mock.patch.object(getattr(wrapper, name), "apply", kernel(name)))
        yield


class _Kernel(torch.autograd.Function):
    """A function as one step of the graph."""

    @staticmethod
    def forward(context: Any, launch: Any, function: Any, *arguments: Any) -> Any:
        assert all(x.is_contiguous() for x in arguments if isinstance(x, Tensor))
        with launch(), torch.enable_grad():
            inputs = [x.detach().requires_grad_(x.is_floating_point()) if torch.is_tensor(x) else x for x in arguments]
            found = function(*inputs)
            outputs = found if isinstance(found, tuple) else (found,)
            results = tuple(None if x is None else x.detach().clone() for x in outputs)
        context.kept = launch, arguments, inputs, outputs
        return results if isinstance(found, tuple) else results[0]

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        launch, arguments, inputs, outputs = context.kept
        with launch():
            pairs = [(x, g) for x, g in zip(outputs, gradients, strict=True) if x is not None and x.requires_grad]
            torch.autograd.backward([x for x, _ in pairs], [g for _, g in pairs])
            if hasattr(inputs[0], "absgrad"):
                arguments[0].absgrad = inputs[0].absgrad
            return None, None, *(getattr(x, "grad", None) for x in inputs)


def _blend(centers: Any, conics: Tensor, values: Tensor, opacities: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    _, _, width, height, tile, starts, listed, absgrad = rest
    assert absgrad
    centers.absgrad = torch.zeros_like(centers)
    image = values.new_zeros(starts.shape[1] * tile, starts.shape[2] * tile, values.shape[2] + 1)
    lists = listed.long().tensor_split(starts.flatten()[1:].tolist())
    within = torch.stack(torch.meshgrid(torch.arange(tile), torch.arange(tile), indexing="xy"), dim=2) + 0.5

    def note_sizes(ids: Tensor, gradient: Tensor) -> None:
        centers.absgrad[0, ids] += gradient.abs().sum(dim=(0, 1))

    for (row, column), ids in zip(product(*map(range, starts.shape[1:])), lists, strict=True):
        offsets = centers[0, ids] - (within + tile * torch.tensor([column, row]))[:, :, None]
        offsets.register_hook(partial(note_sizes, ids))
        dx, dy = offsets.unbind(dim=3)
        xx, xy, yy = conics[0, ids].T
        alphas = (opacities[0, ids] * torch.exp(-0.5 * (xx * dx**2 + yy * dy**2) - xy * dx * dy)).clamp(max=0.999)
        alphas = alphas * (alphas >= 1 / 255)
        weights = alphas * (1 - alphas).cumprod(dim=2) / (1 - alphas)
        blended = torch.cat([weights @ values[0, ids], weights.sum(dim=2, keepdim=True)], dim=2)
        image[row * tile : (row + 1) * tile, column * tile : (column + 1) * tile] = blended
    return image[None, :height, :width, :-1], image[None, :height, :width, -1:]
