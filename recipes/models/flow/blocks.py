"""The widest layers, a block of rows at a time, so that their activations never exist for a whole cloud."""

# Axes: N inputs of a level, H its vertices, F offsets in a kernel, C channels.

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from recipes.models.flow.lattice import Level, Links
from recipes.models.linear import add_weight_gradient, linear

BLOCK_ROWS = {"cpu": 3072, "other": 65536}
"""On a CPU, a block of 1,024 channels is small enough for the allocator to reuse. Elsewhere, it fills the device."""


def block_rows(x: Tensor) -> int:
    return BLOCK_ROWS["cpu" if x.is_cpu else "other"]


def is_large(rows: Tensor) -> bool:
    """Whether the memory that blocks save is worth the little time that they cost."""
    return len(rows) > 3 * block_rows(rows)


@dataclass
class _Block:
    """Consecutive vertices, numbered from 0."""

    size: int
    links: Links
    inputs: Tensor
    """The inputs that have a corner here, vertex after vertex."""
    vertices: Tensor
    """That corner."""
    weights: Tensor
    starts: Tensor
    """[size] where each vertex's inputs start."""


class ConvolveActivateSlice(torch.autograd.Function):
    """A sparse convolution of [H, C] features with a bias, then a leaky ReLU, then a slice to [N, C′].

    A slice has no weights to learn, so of the [H, C′] activations the gradient needs only the signs: a bit for each.
    """

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor, links: Links, level: Level, slope: float
    ) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.links = links
        ctx.level = level
        ctx.slope = slope
        ctx.signs = []
        result = level.weights.new_zeros(len(level.corners), len(bias))
        for block in _blocks(links, level):
            hidden = bias.to(features.dtype).repeat(block.size, 1)
            for offset, (places, vertices) in enumerate(block.links):
                hidden.index_add_(0, places, linear(features.index_select(0, vertices), weight[offset]))
            if any(ctx.needs_input_grad):
                ctx.signs.append(_packed(hidden > 0))
            hidden = F.leaky_relu_(hidden, slope).to(result.dtype)
            parts = (x.split(block_rows(x)) for x in (block.inputs, block.vertices, block.weights))
            for inputs, vertices, weights in zip(*parts, strict=True):
                result.index_add_(0, inputs, hidden.index_select(0, vertices).mul_(weights[:, None]))
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None, None]:
        features, weight = ctx.saved_tensors
        gradient = gradient.contiguous()
        of_features = torch.zeros_like(features)
        of_weight = torch.zeros_like(weight)
        of_bias = gradient.new_zeros(gradient.shape[1])
        for block, signs in zip(_blocks(ctx.links, ctx.level), ctx.signs, strict=True):
            of_hidden = F.embedding_bag(
                block.inputs, gradient, block.starts, per_sample_weights=block.weights, mode="sum"
            )
            of_hidden *= _unpacked(signs, of_hidden).mul_(1 - ctx.slope).add_(ctx.slope)
            of_bias += of_hidden.sum(dim=0)
            of_hidden = of_hidden.to(features.dtype)
            for offset, (places, vertices) in enumerate(block.links):
                rows = of_hidden.index_select(0, places)
                of_features.index_add_(0, vertices, linear(rows, weight[offset].T))
                add_weight_gradient(of_weight[offset], features.index_select(0, vertices), rows)
        return of_features, of_weight, of_bias, None, None, None


def _blocks(links: Links, level: Level) -> Iterator[_Block]:
    inputs, vertices, weights, starts = level.by_vertex()
    count = len(level.keys)
    edges = [*range(0, count, block_rows(weights)), count]
    if len(edges) == 2:  # The usual case on a GPU, for which the host need not wait.
        links = [(x.long(), y.long()) for x, y in links] if weights.is_cpu else links
        yield _Block(count, links, inputs, vertices, weights, starts)
        return
    marks = vertices.new_tensor(edges)
    ordered = [*(places for places, _ in links), vertices]
    *of_links, of_inputs = torch.stack([torch.searchsorted(x, marks.to(x.dtype)) for x in ordered]).tolist()
    for index, (first, last) in enumerate(pairwise(edges)):
        *spans, own = (slice(*cuts[index : index + 2]) for cuts in [*of_links, of_inputs])
        near = [((x[span] - first).long(), y[span].long()) for (x, y), span in zip(links, spans, strict=True)]
        yield _Block(
            last - first, near, inputs[own], vertices[own] - first, weights[own], starts[first:last] - own.start
        )


def _packed(flags: Tensor) -> Tensor:
    """Eight flags to a byte."""
    planes = F.pad(flags.view(torch.uint8).flatten(), (0, -flags.numel() % 8)).view(8, -1)
    packed = planes[0].clone()
    for plane in planes[1:]:
        packed.add_(packed).add_(plane)
    return packed


def _unpacked(packed: Tensor, like: Tensor) -> Tensor:
    """Those flags as ones and zeros."""
    shifts = torch.arange(7, -1, -1, device=packed.device).to(torch.uint8)[:, None]
    return ((packed >> shifts) & 1).flatten()[: like.numel()].view(like.shape).to(like.dtype)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], rows: Tensor, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(rows, *weights)
        device = rows.device.type
        ctx.function = function
        ctx.autocast = (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        return torch.cat([function(block, *weights) for block in rows.split(block_rows(rows))])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, *weights = (x.detach() for x in ctx.saved_tensors)
        of_rows = torch.empty_like(rows)
        totals = [torch.zeros_like(x.requires_grad_()) for x in weights]
        for block, of_result, of_block in zip(
            *(x.split(block_rows(x)) for x in (rows, gradient, of_rows)), strict=True
        ):
            with torch.enable_grad(), torch.autocast(*ctx.autocast):
                result = ctx.function(block.requires_grad_(), *weights)
            found, *of_weights = torch.autograd.grad(result, [block, *weights], of_result)
            of_block.copy_(found)
            for total, share in zip(totals, of_weights, strict=True):
                total += share
        return None, of_rows, *totals


def row_by_row(function: Callable[..., Tensor], rows: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """`function(rows, *weights)`, in which no row depends on another. For many rows, nothing within it is kept."""
    return _Recomputed.apply(function, rows, *weights) if is_large(rows) else function(rows, *weights)
