"""The still world of a drive: all sweeps less their objects, and less what any sweep saw through.

The second rule is DUFOMap's (Duberg et al. 2024): a place that was once seen to be empty can hold only what moves.
It takes out the trails of objects that were never tracked, and those that stood for a while. Far vehicles in a queue
may stay, as no sweep sees through their places.
"""

# Axes: N points of a view, M points of the map.

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from recipes.models.flow.ground import GROUND_THICKNESS
from recipes.models.flow.motions import transform
from recipes.models.flow.neighbours import evenly, groups_of, thin
from recipes.models.flow.sweep import Sweep
from recipes.models.flow.visibility import RangeImage

VOXEL = 0.2
MAX_POINTS = 50_000
"""Of each sweep. The next ones fill the gaps."""
RANGE = 60.0
"""Metres from the sensor beyond which points are left out: they are too sparse to tell what moves."""
MAX_HEIGHT = 4.5
"""Nothing higher above the ground is taken to move."""
MARGIN = 0.25
"""Metres by which beams must go past a voxel."""
TILE = 20.0


@dataclass
class View:
    """What a sweep adds to the map, in its level frame."""

    points: np.ndarray
    """[N, 3]"""
    heights: np.ndarray
    """[N] above the ground."""
    range_image: RangeImage

    @classmethod
    def of(cls, sweep: Sweep, is_scenery: np.ndarray) -> "View":
        near = np.einsum("nd,nd->n", sweep.points, sweep.points) < RANGE**2
        rows = evenly(np.flatnonzero(is_scenery & near & (sweep.heights > -GROUND_THICKNESS)), MAX_POINTS)
        points, voxels = thin(sweep.points.take(rows, axis=0), VOXEL)
        heights = np.empty(len(points), np.float32)
        heights[voxels] = sweep.heights[rows]
        return cls(points.astype(np.float32), heights, sweep.range_image)


def static_map(views: Callable[[], Iterable[tuple[View, np.ndarray]]]) -> tuple[np.ndarray, np.ndarray]:
    """[M, 3] points and their [M] heights above the ground. `views` gives each with its pose, and is called twice."""
    voxels = np.zeros((0, 5))
    waiting = []
    for view, pose in views():
        waiting.append(np.column_stack([transform(view.points, pose), view.heights, np.ones(len(view.points))]))
        if sum(map(len, waiting)) > max(len(voxels), 500_000):  # So each point is merged only a few times.
            voxels = _merged(np.vstack([voxels, *waiting]))
            waiting = []
    voxels = _merged(np.vstack([voxels, *waiting]))
    points = np.ascontiguousarray(voxels[:, :3])
    heights = voxels[:, 3]
    hits = voxels[:, 4]

    suspects = np.flatnonzero((heights > GROUND_THICKNESS) & (heights < MAX_HEIGHT))
    misses = np.zeros(len(points))
    centres, tile_of = thin(points[suspects], TILE)
    tiles = [suspects[rows] for rows in groups_of(tile_of, np.arange(len(suspects)))]
    for view, pose in views():
        near = np.flatnonzero(np.linalg.norm(centres - pose[:3, 3], axis=1) < RANGE)
        rows = np.concatenate([suspects[:0], *(tiles[k] for k in near)])
        misses[rows] += view.range_image.sees_through(transform(points.take(rows, axis=0), np.linalg.inv(pose)), MARGIN)
    # Beams also pass a thin pole or a leaf now and then.
    is_still = misses <= hits / 2
    return points[is_still], heights[is_still]


def _merged(rows: np.ndarray) -> np.ndarray:
    """Of x, y, z, the height and the number of hits: one row for each voxel."""
    voxels = thin(np.floor(rows[:, :3] / VOXEL), 1.0)[1]
    hits = np.bincount(voxels, rows[:, 4])
    return np.column_stack([*(np.bincount(voxels, x * rows[:, 4]) / hits for x in rows.T[:4]), hits])
