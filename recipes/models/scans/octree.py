"""A smooth field as a sum of quadratic B-splines on ever finer grids, each only where the points call for it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from recipes.models.scans.cells import STRIDES, distinct, find, grown, keys_of, parents_of

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MAX_DEPTH = 17
CHUNK = 1 << 15
"""Points that are worked on at once, so that their stencils stay in the cache."""


@dataclass
class Level:
    """One grid. A spline is centred on each of its `nodes`, and reaches into the cells around that."""

    width: float
    free: np.ndarray
    """The nodes that add something of their own. The others only carry on what the coarser grids say."""
    covered: np.ndarray
    """The cells that those reach."""
    nodes: np.ndarray
    """The nodes that reach the covered cells."""
    start: int
    """How many nodes the coarser grids have."""


class Octree:
    """A field on it is an array with a coefficient for each node, which sums up that grid and the coarser ones."""

    def __init__(self, points: np.ndarray, widths: np.ndarray) -> None:
        """With cells of about these [N] widths around the points."""
        width, occupied = occupied_cells(points, widths)
        self.levels = list[Level]()
        self.size = 0
        for depth, cells in enumerate(occupied):
            covered = grown(free := grown(cells))
            self.levels.append(Level(width / 2**depth, free, covered, grown(covered), self.size))
            self.size += len(self.levels[-1].nodes)

    def stencils(self, points: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
        """In chunks: the [n] rows of some points, the [n, 27] nodes that bear on them, and the splines' [3, n, 3]
        values and slopes along each axis. Points that no grid covers are left out."""
        waiting = np.arange(len(points))
        for level in reversed(self.levels):
            keys = keys_of(points[waiting] / level.width)
            order = np.argsort(keys, kind="stable")
            keys = keys[order]
            waiting = waiting[order]
            here = find(level.covered, keys) >= 0
            keys = keys[here]
            rows = waiting[here]
            waiting = waiting[~here]
            columns = (np.indices((3, 3)).reshape(2, -1).T - 1) @ STRIDES[:2] - 1
            for begin in range(0, len(rows), CHUNK):
                part = slice(begin, begin + CHUNK)
                first = (np.searchsorted(level.nodes, keys[part] + columns[:, None]).T + level.start).astype(np.int32)
                nodes = (first[..., None] + np.arange(3, dtype=np.int32)).reshape(-1, 27)
                yield rows[part], nodes, *splines_at(points[rows[part]] / level.width, level.width)

    def values(self, field: np.ndarray, points: np.ndarray) -> np.ndarray:
        values = np.zeros(len(points))
        for rows, nodes, splines, _ in self.stencils(points):
            values[rows] = np.einsum("nk,nk->n", field[nodes], outer(*splines))
        return values

    def matrices(self, points: np.ndarray) -> list["csr_array"]:
        """Four [N, size] matrices, which take a field to its values at the points and to its slopes along each axis."""
        from scipy.sparse import csr_array

        columns = np.zeros((len(points), 27), np.int32)
        weights = np.zeros((4, len(points), 27), np.float32)
        for rows, nodes, (x, y, z), (dx, dy, dz) in self.stencils(points):
            columns[rows] = nodes
            weights[:, rows] = outer(x, y, z), outer(dx, y, z), outer(x, dy, z), outer(x, y, dz)
        starts = np.arange(0, columns.size + 1, 27, dtype=np.int32)
        return [csr_array((x.ravel(), columns.ravel(), starts), (len(points), self.size)) for x in weights]

    def subdivision(self, depth: int) -> "csr_array":
        """The matrix that writes a field of the grid above on the nodes of this one: Chaikin's corner cutting."""
        from scipy.sparse import csr_array

        coarse = self.levels[depth - 1].nodes
        fine = self.levels[depth].nodes
        lowest = parents_of(fine - STRIDES.sum())
        columns = np.empty((len(fine), 4, 2), np.int32)
        for index, step in enumerate((0, STRIDES[1], STRIDES[0], STRIDES[0] + STRIDES[1])):
            columns[:, index, 0] = np.searchsorted(coarse, lowest + step)
        columns[..., 1] = columns[..., 0] + 1
        shares = np.array([[0.25, 0.75], [0.75, 0.25]], np.float32)[np.indices((2, 2, 2)).reshape(3, -1)]
        kinds = sum((fine & stride > 0) << shift for stride, shift in zip(STRIDES, (2, 1, 0), strict=True))
        starts = np.arange(0, columns.size + 1, 8, dtype=np.int32)
        return csr_array((outer(*shares)[kinds].ravel(), columns.ravel(), starts), (len(fine), len(coarse)))


def occupied_cells(points: np.ndarray, widths: np.ndarray) -> tuple[float, list[np.ndarray]]:
    """The coarsest width, from 1 to 2, and on each grid the cells that hold a point which wants them that small."""
    width = 2 ** (np.log2(np.median(widths)) % 1)
    depths = np.log2(width / widths).round().clip(0, MAX_DEPTH).astype(np.int8)
    occupied = [np.empty(0, np.int64)]
    for depth in range(depths.max(), -1, -1):
        own = keys_of(points[depths == depth] * (2**depth / width))
        occupied.append(distinct(np.append(parents_of(occupied[-1]), own)))
    return width, occupied[:0:-1]


def splines_at(places: np.ndarray, width: float) -> tuple[np.ndarray, np.ndarray]:
    """[3, N, 3] values and slopes of the three splines along each axis, at places that are measured in cells."""
    t = (places - np.floor(places)).astype(np.float32).T
    values = np.stack([(1 - t) ** 2 / 2, 0.75 - (t - 0.5) ** 2, t**2 / 2], axis=-1)
    return values, np.stack([t - 1, 1 - 2 * t, t], axis=-1) / np.float32(width)


def outer(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    return np.einsum("ni,nj->nij", np.einsum("ni,nj->nij", x, y).reshape(-1, x.shape[1] ** 2), z).reshape(len(x), -1)
