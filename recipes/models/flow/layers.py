"""Layers on a permutohedral lattice. Features are rows."""

# Axes: N inputs of a level, H its vertices, F offsets in a kernel, C channels.

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from recipes.models.flow.blocks import ConvolveActivateSlice, block_rows, is_large, row_by_row
from recipes.models.flow.lattice import Level, Links, displaced, kernel_size, link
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
        ctx.links = links
        result = features.new_zeros(count, weight.shape[1])
        for offset, places, vertices in _pieces(links):
            result.index_add_(0, places, linear(features.index_select(0, vertices), weight[offset]))
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        features, weight = ctx.saved_tensors
        of_features = torch.zeros_like(features)
        of_weight = torch.zeros_like(weight)
        for offset, places, vertices in _pieces(ctx.links):
            rows = gradient.index_select(0, places)
            of_features.index_add_(0, vertices, linear(rows, weight[offset].T))
            add_weight_gradient(of_weight[offset], features.index_select(0, vertices), rows)
        return of_features, of_weight, None, None


def _pieces(links: Links) -> list[tuple[int, Tensor, Tensor]]:
    if not links[0][0].is_cpu:
        return [(offset, *pair) for offset, pair in enumerate(links)]
    # `index_add_` is quicker with int64.
    parts = (zip(x.long().split(CPU_ROWS), y.long().split(CPU_ROWS), strict=True) for x, y in links)
    return [(offset, *pair) for offset, pairs in enumerate(parts) for pair in pairs]


def convolve(features: Tensor, weight: Tensor, links: Links, count: int) -> Tensor:
    return SparseConvolution.apply(*_autocast(features, weight), links, count)


def _autocast(features: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    device = features.device.type
    kind = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    return features.to(kind), weight.to(kind)


class _Splat(torch.autograd.Function):
    """The transpose of a slice. Its gradient is a slice, which needs none of the features."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, level: Level) -> Tensor:
        ctx.save_for_backward(level.corners, level.weights)
        inputs, _, weights, starts = level.by_vertex()
        return F.embedding_bag(inputs, features, starts, per_sample_weights=weights, mode="sum")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        corners, weights = ctx.saved_tensors
        return F.embedding_bag(corners, gradient.contiguous(), per_sample_weights=weights, mode="sum"), None


def splat(features: Tensor, level: Level, normalize: bool) -> Tensor:
    """[N, C] features of the inputs to [H, C] on the vertices."""
    if normalize:
        totals = level.weights.new_zeros(len(level.keys)).index_add_(
            0, level.corners.flatten(), level.weights.flatten()
        )
        level = replace(level, weights=level.weights / (totals[level.corners] + 1e-5))
    return _Splat.apply(features.to(level.weights), level)


class _Apart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.contiguous()


def with_skips(wide: Sequence[Tensor], skips: Sequence[Tensor]) -> Tensor:
    """All of their channels side by side.

    A skip's gradient waits until the way down. It is copied out, or it would keep that of all channels until then.
    """
    return torch.cat([*wide, *map(_Apart.apply, skips)], dim=1)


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
        self.slope = slope
        self.closed = closed

    @property
    def kernel(self) -> Kernel:
        kernel = self[0]
        assert isinstance(kernel, Kernel)
        return kernel

    def forward(self, features: Tensor, links: Links | None = None, then_slice: Level | None = None) -> Tensor:
        if links is None:
            return self.finish(self[0](features))
        if then_slice and self.ends_linearly and is_large(features) and len(then_slice.corners) < len(features):
            return self[1](self.sliced_early(features, links, then_slice))
        hidden = convolve(features, self.kernel.weight, links, len(features))
        return self.finish(hidden.add_(self.kernel.bias), then_slice)

    @property
    def ends_linearly(self) -> bool:
        """Whether one linear layer is all that follows the first activation. A slice may then come before it."""
        return len(self) == 2 and not self.closed

    def sliced_early(self, features: Tensor, links: Links, level: Level) -> Tensor:
        """[N, C] activations of the kernel, at the level's inputs."""
        features, weight = _autocast(features, self.kernel.weight)
        return ConvolveActivateSlice.apply(features, weight, self.kernel.bias, links, level, self.slope)

    def after(self, rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """This open stack of linear layers on `linear(rows, weight, bias)`.

        No activation parts that from the first layer, so they are one matrix. That saves about as much time as it takes
        to work the activations out again for the gradient, which is done for a large cloud.
        """
        first, *others = ((layer.get_parameter("weight"), layer.get_parameter("bias")) for layer in self)
        with torch.autocast(rows.device.type, enabled=False):
            joined = linear(first[0], weight.T), first[0] @ bias + first[1]

        def layers(hidden: Tensor, *weights: Tensor) -> Tensor:
            for index in range(0, len(weights), 2):
                hidden = linear(F.leaky_relu_(hidden, self.slope) if index else hidden, *weights[index : index + 2])
            return hidden

        return row_by_row(layers, rows, [x for pair in (joined, *others) for x in pair])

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
        self.match = match
        self.blur = blur
        self.displacement = displacement
        self.patch = patch

    def forward(self, source: Tensor, source_keys: Tensor, target: Tensor, target_keys: Tensor) -> Tensor:
        """[H, C] on the source's vertices. A pair's two clouds must have the same number in their keys.

        The first layer is linear, so it is a convolution of each cloud alone: of the source at its vertices, and of
        the target at the places that some displacement leads to. No patch is gathered once for each displacement.
        """
        kernel = self.match.kernel
        count = len(source)
        of_source, of_target = kernel.weight.split([source.shape[1], target.shape[1]], dim=2)
        places, which = displaced(source_keys, self.displacement)
        here = convolve(source, of_source, link(source_keys, source_keys, self.patch), count) + kernel.bias
        there = convolve(target, of_target, link(places, target_keys, self.patch), len(places))
        if count > block_rows(source) and torch.is_grad_enabled():  # The matches are large, and cheap to make again.
            return checkpoint(self._compare, here, there, which, use_reentrant=False, preserve_rng_state=False)
        return self._compare(here, there, which)

    def _compare(self, here: Tensor, there: Tensor, which: Tensor) -> Tensor:
        matches = self.match.finish(there.index_select(0, which.flatten()).view(*which.shape, -1) + here[:, None])
        weight = self.blur.kernel.weight.transpose(0, 1).flatten(1)  # [C′, F·C]
        return self.blur.finish(F.linear(matches.flatten(1), weight, self.blur.kernel.bias))
