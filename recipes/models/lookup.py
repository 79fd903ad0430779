"""Interpolating in a table of features."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class WeightedRows(torch.autograd.Function):
    """[M, C] weighted sums of rows of a [·, C] table, for [M, K] indices and weights. Only the table has a gradient.

    A node's channels lie side by side, which makes this several times as fast as `grid_sample`. The gradient is the
    same kind of sum the other way round, and far quicker than `embedding_bag`'s own.
    """

    @staticmethod
    def forward(ctx: Any, table: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(indices, weights)
        ctx.num_rows = len(table)
        ctx.bag = indices.shape[1]
        return F.embedding_bag(indices, table, per_sample_weights=weights, mode="sum")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        indices, weights = (tensor.flatten() for tensor in ctx.saved_tensors)
        rows, order = indices.sort(stable=True)
        counts = count(rows, ctx.num_rows)
        starts = counts.cumsum(0) - counts
        weights = weights.index_select(0, order)
        return F.embedding_bag(order // ctx.bag, gradient, starts, per_sample_weights=weights, mode="sum"), None, None


def count(values: Tensor, length: int) -> Tensor:
    """How often each of `range(length)` occurs. Unlike `bincount`, it does not make the host wait for a GPU."""
    return values.new_zeros(length).index_add_(0, values, torch.ones_like(values))
