"""A sweep as the solver works on it: level, with the sensor at the origin, and its ground set apart."""

# Axes: N points, C cells of non-ground points, Q places that are asked about.

from functools import cached_property

import numpy as np

from recipes.models.flow.ground import GROUND_THICKNESS, heights_above_ground
from recipes.models.flow.neighbours import Grid, thin
from recipes.models.flow.visibility import RangeImage
from recipes.models.kernels import kernel

CELL = 0.08
"""The solver works on the mean point of each cube of this side."""
SQUASH = np.array([1.0, 0.5, 1.0])
"""Heights count for less in a gap, as two sweeps cut an object at different heights."""
SPREAD = 0.01
"""The share of its distance from the sensor by which a point's link is longer, as beams spread."""
COARSE, NUM_NEIGHBOURS, NEIGHBOURHOOD = 0.2, 14, 4.0
"""A point's covariance is that of so many cells of this side, so that it spans several rings."""
NOISE = 0.015
"""Metres of scatter that even a perfect plane is given."""
ALONG = 8.0
"""Along a surface, the variance counts this many times: it goes on beyond the neighbours."""
SIDEWAYS = 2.0
"""But sideways on an upright surface only this many times, as a ring's points lie close and show where it ends."""
RING = 0.05
"""The share of a level line's variance that it is given across itself, as the next sweep cuts its surface elsewhere."""


class Sweep:
    def __init__(self, points: np.ndarray, pose: np.ndarray, time: float, has_ground: bool, reach: float) -> None:
        """`pose` leads to the world's frame. Points further apart than `reach` are never matched."""
        self.points = points
        self.pose = pose
        self.time = time
        self.has_ground = has_ground
        self.reach = reach
        self.heights = heights_above_ground(points) if has_ground else np.full(len(points), 2 * GROUND_THICKNESS)
        self.non_ground = np.flatnonzero(self.heights > GROUND_THICKNESS)
        self.cells, self.cell_of = thin(points.take(self.non_ground, axis=0), CELL)
        """[C, 3], and for each of the `non_ground` points its row of those."""
        self.range_image = RangeImage.of(points)
        self._grid = Grid(self.cells * SQUASH, reach / 2)
        coarse, self._coarse_of = thin(self.cells, COARSE)
        self._coarse = Grid(coarse, 2 * COARSE)
        self._precisions = np.full((len(coarse), 3, 3), np.nan)

    @cached_property
    def cell_heights(self) -> np.ndarray:
        heights = np.empty(len(self.cells))
        heights[self.cell_of] = self.heights[self.non_ground]
        return heights

    def motion_to(self, other: "Sweep") -> np.ndarray:
        """[4, 4] from this frame to the other's."""
        return np.linalg.inv(other.pose) @ self.pose

    def match(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[Q] distances to the nearest cells, and their rows; infinite and -1 if they are out of reach."""
        return self._grid.nearest(places * SQUASH, self.reach)

    def is_near(self, places: np.ndarray) -> np.ndarray:
        """[Q] flags of the places that have a non-ground point about them, as far as beams are apart."""
        return self._coarse.nearest(places, 0.5)[1] >= 0

    def precisions(self, rows: np.ndarray) -> np.ndarray:
        """[Q, 3, 3] inverse covariances of the points around these cells, each worked out once."""
        rows = self._coarse_of[rows]
        if len(new := np.unique(rows[np.isnan(self._precisions[rows, 0, 0])])):
            variances, axes = self._coarse.shapes(self._coarse.points[new], NEIGHBOURHOOD, NUM_NEIGHBOURS)
            self._precisions[new] = _precisions(variances, axes)
        return self._precisions.take(rows, axis=0)


def clusters_of(points: np.ndarray, link: float) -> np.ndarray:
    """[N] numbers of the pieces in which a level sweep's points are a `link` apart at most."""
    blocks, rows = thin(points * SQUASH, link / 2)
    links = link + SPREAD * np.hypot(blocks[:, 0], blocks[:, 2]).clip(max=80)
    return Grid(blocks, link + SPREAD * 10).clusters(links)[rows]


@kernel
def _precisions(variances: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """[Q, 3, 3] from the neighbours' [Q, 3] variances, the least first, and their axes."""
    precisions = np.zeros((len(axes), 3, 3))
    for at in range(len(axes)):
        middle = variances[at, 1]
        most = variances[at, 2]
        is_ring = (1 - axes[at, 1, 2] ** 2) * (1 - middle / (most + 1e-9)) ** 8
        is_upright = (1 - axes[at, 1, 0] ** 2) ** 4 * (1 - is_ring)
        sideways = -axes[at, 2, 0], 0.0, axes[at, 0, 0]
        for a in range(3):
            for b in range(3):
                precisions[at, a, b] = is_upright * sideways[a] * sideways[b] / (SIDEWAYS * middle + CELL**2)
                for axis in range(3):
                    variance = variances[at, axis] * (ALONG if axis else 1) + RING * is_ring * most + NOISE**2
                    precisions[at, a, b] += axes[at, a, axis] * axes[at, b, axis] / variance
    return precisions
