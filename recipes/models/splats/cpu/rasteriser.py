"""The kernels as one differentiable function."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from recipes.models.splats.cpu import blending, projection
from recipes.models.splats.cpu.lanes import WIDTH
from recipes.models.splats.cpu.threads import in_parallel
from recipes.models.splats.formulas import Gaussians, Viewpoint

TASK = 16384
"""Splats that a thread projects at a time."""


def rasterise(splats: Gaussians, view: Viewpoint, fade: Tensor, probe: Tensor) -> Tensor:
    """As `plain.rasterise`."""
    return _Rasterise.apply(view, fade, *splats, probe)


class _Rasterise(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, view: Viewpoint, fade: Tensor, *tensors: Tensor) -> Tensor:
        splats = tuple(x.detach().contiguous().numpy() for x in tensors[:-1])
        count = len(fade)
        splats += (projection.through_lens(view, tensors[0].detach()),)
        numbers = projection.flat(view)
        cutoffs = np.array([view.faintest, view.hidden], np.float32)
        fades = fade.contiguous().numpy()
        ellipses = torch.empty(count, WIDTH).numpy()  # PyTorch starts it on a cache line.
        spans = torch.empty(3, count).numpy()
        tasks = [(start, min(count, start + TASK)) for start in range(0, count, TASK)]
        in_parallel(lambda task: projection.project(splats, fades, numbers, ellipses, spans, *task), tasks)

        keys, starts, first_slots = blending.list_by_band(spans, -(-view.height // blending.BAND))
        lists = ((band, keys[starts[band] : starts[band + 1]]) for band in range(len(starts) - 1))
        bands = sorted(lists, key=lambda band: -len(band[1]))  # Small ones last, so that threads end together.
        image = torch.empty(9 if view.has_planes else 6, view.height, view.width).numpy()

        def draw(band: Any) -> None:
            band[1].sort()
            blending.blend(ellipses, band[1], band[0], cutoffs, image)

        in_parallel(draw, bands)
        result = torch.from_numpy(image)
        context.save_for_backward(result, *tensors)
        context.kept = splats, numbers, cutoffs, ellipses, spans, tasks, bands, first_slots
        return result

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        splats, numbers, cutoffs, ellipses, spans, tasks, bands, first_slots = context.kept
        image = context.saved_tensors[0].detach().numpy()
        gradient = gradients[0].contiguous().numpy()
        slots = torch.empty(first_slots[-1], WIDTH).numpy()
        in_parallel(
            lambda band: blending.blend_backward(
                ellipses, spans, band[1], band[0], cutoffs, image, gradient, first_slots, slots
            ),
            bands,
        )
        results = [torch.empty(x.shape) for x in context.saved_tensors[1:]]
        out = tuple(x.numpy() for x in results)
        in_parallel(lambda task: projection.project_backward(splats, numbers, slots, first_slots, out, *task), tasks)
        return None, None, *results
