"""A first guess at how far an object has gone: the shift that lays most of its points on occupied cells."""

# Axes: N probes, M target points.

import numpy as np

from recipes.models.kernels import kernel

CELL = np.array([0.2, 0.4, 0.2])
NEARBY = [((0, 0, 1), 2), ((1, 0, 0), 2), ((0, 1, 0), 3), ((0, 0, 0), 4)]
"""What a point scores beside an occupied cell, and in one."""


def best_shifts(probes: np.ndarray, target: np.ndarray, max_motion: float, count: int) -> list[np.ndarray]:
    """The best `count` level shifts that lie well apart, from [N, 3] probes to [M, 3] points."""
    radius = int(max_motion / CELL[0])
    cells, occupied = (np.floor(x / CELL).astype(np.int64) for x in (probes, target))
    margin = np.array([radius, 0, radius]) + 2
    corner = cells.min(axis=0) - margin
    table = np.zeros(cells.max(axis=0) + margin - corner + 1, np.uint8)
    occupied = occupied - corner
    occupied = occupied[((occupied > 0) & (occupied < np.array(table.shape) - 1)).all(axis=1)]
    for offset, score in NEARBY:
        for sign in (1, -1):
            table[tuple((occupied + sign * np.array(offset)).T)] = score
    lengths = np.hypot(*np.ogrid[-radius : radius + 1, -radius : radius + 1])
    scores = np.where(lengths <= radius, _scores(table, cells - corner, radius) - lengths / (radius + 1), -np.inf)
    shifts = []
    for _ in range(count):
        i, j = divmod(int(scores.argmax()), 2 * radius + 1)  # Of equals, the shortest.
        shifts.append(np.array([i - radius, 0, j - radius]) * CELL)
        scores[max(0, i - 2) : i + 3, max(0, j - 2) : j + 3] = -np.inf
    return shifts


@kernel
def _scores(table: np.ndarray, cells: np.ndarray, radius: int) -> np.ndarray:
    scores = np.zeros((2 * radius + 1, 2 * radius + 1), np.int32)
    for at in range(len(cells)):
        x = cells[at, 0] - radius
        y = cells[at, 1]
        z = cells[at, 2] - radius
        for i in range(2 * radius + 1):
            for j in range(2 * radius + 1):
                scores[i, j] += table[x + i, y, z + j]
    return scores
