"""Layers on a permutohedral lattice. Features are rows."""

# Axes: N inputs of a level, H its vertices, F offsets in a kernel, C channels.

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipes.models.flow.lattice import Level, Links, kernel_size, link, offsets
from recipes.models.linear import Linear, add_weight_gradient, linear
from recipes.models.lookup import WeightedRows

CPU_ROWS = 2048
"""On a CPU, this many rows are gathered and multiplied at once, so that they are still in the cache."""


class SparseConvolution(torch.autograd.Function):
    """[count, C′] sums over offsets of neighbours' [H, C] features times [F, C′, C] weights.

    Only neighbours that exist are multiplied, and they are gathered again for the gradient rather than kept.
    """

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, links: Links, count: int) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.links, result = links, features.new_zeros(count, weight.shape[1])
        for offset, places, vertices in _pieces(links):
            result.index_add_(0, places, linear(features.index_select(0, vertices), weight[offset]))
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        features, weight = ctx.saved_tensors
        of_features, of_weight = torch.zeros_like(features), torch.zeros_like(weight)
        for offset, places, vertices in _pieces(ctx.links):
            rows = gradient.index_select(0, places)
            of_features.index_add_(0, vertices, linear(rows, weight[offset].T))
            add_weight_gradient(of_weight[offset], features.index_select(0, vertices), rows)
        return of_features, of_weight, None, None


def _pieces(links: Links) -> list[tuple[int, Tensor, Tensor]]:
    if not links[0][0].is_cpu:
        return [(offset, *pair) for offset, pair in enumerate(links)]
    parts = (zip(places.split(CPU_ROWS), vertices.split(CPU_ROWS), strict=True) for places, vertices in links)
    return [(offset, *pair) for offset, pairs in enumerate(parts) for pair in pairs]


def convolve(features: Tensor, weight: Tensor, links: Links, count: int) -> Tensor:
    device = features.device.type
    kind = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    return SparseConvolution.apply(features.to(kind), weight.to(kind), links, count)


def splat(features: Tensor, level: Level, normalize: bool) -> Tensor:
    """[N, C] features of the inputs to [H, C] on the vertices."""
    features = F.pad(features.to(level.weights), (0, 1), value=1.0)  # The last channel adds up the weights.
    shares = (level.weights[..., None] * features[:, None]).flatten(0, 1)
    sums = shares.new_zeros(len(level.keys), shares.shape[1]).index_add(0, level.corners.flatten(), shares)
    return sums[:, :-1] / (sums[:, -1:].detach() + 1e-5) if normalize else sums[:, :-1]


def slice_(features: Tensor, level: Level) -> Tensor:
    """[H, C] features on the vertices to [N, C] at the inputs."""
    return WeightedRows.apply(features.to(level.weights), level.corners, level.weights)


class Kernel(nn.Module):
    """The weights of a convolution. The model gives them their first values."""

    def __init__(self, radius: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(kernel_size(radius), outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs))


class Stack(nn.ModuleList):
    """Layers of these widths with an activation between them, and after them if `closed`.

    Given a radius, the first is a `Kernel`, which the caller applies in its own way before it calls `finish`.
    """

    def __init__(self, widths: Sequence[int], slope: float, closed: bool, radius: int | None = None) -> None:
        first = Linear(*widths[:2]) if radius is None else Kernel(radius, *widths[:2])  # type: ignore[arg-type]
        super().__init__([first, *(Linear(a, b) for a, b in pairwise(widths[1:]))])
        self.slope, self.closed = slope, closed

    @property
    def kernel(self) -> Kernel:
        kernel = self[0]
        assert isinstance(kernel, Kernel)
        return kernel

    def forward(self, features: Tensor, links: Links | None = None, then_slice: Level | None = None) -> Tensor:
        if links is None:
            return self.finish(self[0](features))
        hidden = convolve(features, self.kernel.weight, links, len(features))
        return self.finish(hidden.add_(self.kernel.bias), then_slice)

    def finish(self, hidden: Tensor, then_slice: Level | None = None) -> Tensor:
        for index in range(1, len(self)):
            hidden = F.leaky_relu_(hidden, self.slope)
            if then_slice and index == len(self) - 1 and not self.closed and len(then_slice.corners) < len(hidden):
                return self[index](slice_(hidden, then_slice))  # Both are linear, and this way round has fewer rows.
            hidden = self[index](hidden)
        hidden = F.leaky_relu_(hidden, self.slope) if self.closed else hidden
        return slice_(hidden, then_slice) if then_slice else hidden


class Correlation(nn.Module):
    """Compares the patch around each source vertex with the target's patches at each displacement from it."""

    def __init__(self, match: Stack, blur: Stack, displacement: int, patch: int) -> None:
        super().__init__()
        self.match, self.blur, self.displacement, self.patch = match, blur, displacement, patch

    def forward(self, source: Tensor, source_keys: Tensor, target: Tensor, target_keys: Tensor) -> Tensor:
        """[H, C] on the source's vertices. A pair's two clouds must have the same number in their keys.

        The first layer is linear, so it is a convolution of each cloud alone: of the source at its vertices, and of
        the target at the places that some displacement leads to. No patch is gathered once for each displacement.
        """
        kernel, count = self.match.kernel, len(source)
        of_source, of_target = kernel.weight.split([source.shape[1], target.shape[1]], dim=2)
        places, which = (source_keys[:, None] + offsets(self.displacement, source.device)).unique(return_inverse=True)
        here = convolve(source, of_source, link(source_keys, source_keys, self.patch), count) + kernel.bias
        there = convolve(target, of_target, link(places, target_keys, self.patch), len(places))
        matches = self.match.finish(there.index_select(0, which.flatten()).view(*which.shape, -1) + here[:, None])
        weight = self.blur.kernel.weight.transpose(0, 1).flatten(1)  # [C′, F·C]
        return self.blur.finish(F.linear(matches.flatten(1), weight, self.blur.kernel.bias))
