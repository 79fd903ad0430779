"""A cloud as a surface: nearest points, and normals that are worked out only where they are asked for."""

# Axes: N points, K neighbours.

from typing import TYPE_CHECKING

import numpy as np
import torch

if TYPE_CHECKING:
    from scipy.spatial import cKDTree

NUM_NEIGHBOURS = 16
MANY = 1500
"""Fewer queries than this are not worth a second thread."""


def tree_of(points: np.ndarray) -> "cKDTree":
    from scipy.spatial import cKDTree

    return cKDTree(points, balanced_tree=False, compact_nodes=False)  # Much quicker to build, and as quick to ask.


def nearest(
    tree: "cKDTree", points: np.ndarray, reach: float = np.inf, k: int | np.ndarray = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Distances and rows. Where nothing is in `reach`, the distance is infinite and the row is 0."""
    workers = torch.get_num_threads() if len(points) * np.size(k) > MANY else 1
    distances, rows = tree.query(points, k, distance_upper_bound=reach, workers=workers)
    return distances, np.where(rows < tree.n, rows, 0)


class Surface:
    """`points` should be thinned, so that a point's neighbours span several of a LiDAR's rings."""

    def __init__(self, points: np.ndarray) -> None:
        self.points, self.tree = points, tree_of(points)
        self._planes = np.full((len(points), 6), np.nan)

    def planes(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """At these points: [N, 3] unit normals, and [N, 3] variances along the normal and the two other axes."""
        if len(new := np.unique(rows[np.isnan(self._planes[rows, 0])])):
            ranks = np.arange(1, 1 + min(NUM_NEIGHBOURS, len(self.points)))
            around = self.points.take(nearest(self.tree, self.points[new], k=ranks)[1], axis=0)  # [N, K, 3]
            around -= np.einsum("nkd->nd", around)[:, None] / len(ranks)
            variances, axes = np.linalg.eigh(around.mT @ around / len(ranks))
            self._planes[new] = np.hstack([axes[..., 0], variances.clip(min=0)])
        planes = self._planes.take(rows, axis=0)
        return planes[:, :3], planes[:, 3:]
