"""A network's flow for clouds that are denser than those it learnt from, or too large for the memory."""

# Axes: N source points, M target points.

from functools import cache
from itertools import cycle

import torch
from torch import Tensor, nn

from common import draws
from common.console import log
from common.memory import ran_out_of_memory

FEWEST_POINTS = 256
MARGIN = 4.0
"""Metres by which a slab of the target reaches beyond that of the source."""


def flow_in_shares(
    network: nn.Module, source: Tensor, target: Tensor, shown: tuple[Tensor, Tensor], points: int | None
) -> Tensor:
    """[N, 3] flow of the rows that are `shown` of the source, and zero on the others.

    The clouds are dealt into random shares, each as dense as a whole cloud of so many `points`.
    """
    random = draws.generator("shares")
    flow = torch.zeros_like(source)
    counts = [max(1, round(len(cloud) / (points or len(cloud)))) for cloud in (source, target)]
    sources, targets = (rows[random.permutation(len(rows))].chunk(n) for rows, n in zip(shown, counts, strict=True))
    for rows, others in zip(sources, cycle(targets)):
        flow[rows] = _in_slabs(network, source[rows], target[others])
    return flow


def _in_slabs(network: nn.Module, source: Tensor, target: Tensor) -> Tensor:
    """[N, 3] flow. If memory runs out, the scene is cut in two slabs that overlap, each as dense as the whole."""
    try:
        return network([source], [target])[0]
    except (RuntimeError, MemoryError) as error:
        if len(source) < FEWEST_POINTS or not ran_out_of_memory(error):
            raise
    _tell_once()
    axis = int(source.std(dim=0).argmax())
    flow = torch.empty_like(source)
    count = len(source)
    order = source[:, axis].argsort(stable=True)
    for sign, rows in ((1, order[: 5 * count // 8]), (-1, order.flip(0)[: 5 * count // 8])):
        along = sign * target[:, axis]
        half = (count + 1) // 2
        near = along <= torch.maximum(sign * source[rows[-1], axis] + MARGIN, along.min())
        flow[rows[:half]] = _in_slabs(network, source[rows], target[near])[:half]
    return flow


@cache
def _tell_once() -> None:
    message = "Out of memory: going on with a part of the scene at a time. The flow differs a little for that."
    log.info(message, extra={"every_process": True})
