"""A first guess at how far each thing has gone: the shift that lays most of its points on occupied cells."""

# Axes: N probes, C things, D shifts.

import numpy as np

from recipes.models.flow.clusters import Groups

CELL = np.array([0.2, 0.4, 0.2])
STRIDES = np.array([1, 1 << 20, 1 << 10])
SIZE = 1 << 24
"""Cells are looked up in a table that wraps round every 205 m, and every 6.4 m upward."""
NEARBY = [((0, 0, 0), 4), ((0, 1, 0), 3), ((1, 0, 0), 2), ((0, 0, 1), 2)]
"""What a point scores in an occupied cell, and beside one."""


def best_shifts(probes: np.ndarray, groups: Groups, target: np.ndarray, max_motion: float, count: int) -> np.ndarray:
    """[C, count, 3] the best shifts that lie well apart, for [N, 3] probes that come group by group."""
    table, keys = np.zeros(SIZE, np.uint8), _keys(target)
    for offset, score in NEARBY[::-1]:
        for sign in (1, -1):
            table[(keys + sign * (STRIDES @ offset)) % SIZE] = score
    radius = int(max_motion / CELL[0])
    steps = np.insert(np.mgrid[-radius : radius + 1, -radius : radius + 1].reshape(2, -1).T, 1, 0, axis=1)
    steps = steps[np.argsort(lengths := np.linalg.norm(steps, axis=1), kind="stable")[: (lengths <= radius).sum()]]
    keys, offsets, found = _keys(probes), steps @ STRIDES, np.zeros((groups.count, count, 3))
    for group, own in enumerate(np.split(keys, groups.sizes.cumsum()[:-1])):
        scores = table.take((own[:, None] + offsets) & (SIZE - 1)).sum(axis=0, dtype=np.int32)  # [D]
        for rank in range(count * (len(own) > 0)):
            found[group, rank] = (best := steps[scores.argmax()]) * CELL  # Of equals, the shortest.
            scores[np.abs(steps - best).max(axis=1) <= 2] = -1
    return found


def _keys(points: np.ndarray) -> np.ndarray:
    return np.floor(points / CELL).astype(np.int64) @ STRIDES
