"""The zero level of a field, on cells that are small only where a scan is dense: dual marching cubes on an octree.

Its cubes join the centres of the eight leaves around each corner (Schaefer and Warren 2004), so it has no cracks.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from recipes.models.scans.cells import (
    CORNERS,
    STRIDES,
    children_of,
    coordinates_of,
    distinct,
    find,
    grown,
    keys_of,
    parents_of,
)
from recipes.models.scans.octree import occupied_cells

if TYPE_CHECKING:
    from trimesh import Trimesh

WIDEST_CELL = 0.04
CUBE = CORNERS[[0, 4, 6, 2, 1, 5, 7, 3]]
"""The corners in libigl's order."""


def contour(
    field: Callable[[np.ndarray], np.ndarray],
    box: np.ndarray,
    points: np.ndarray,
    widths: np.ndarray,
    resolution: int,
    widest: float = WIDEST_CELL,
) -> "Trimesh":
    """The closed surface of what is inside both the field and the [2, 3] box, which lies within ±2.

    Cells are as small as the [N] `widths` at the points. They are down to a quarter of that if a grid of this
    `resolution` has smaller ones. Away from the points they are up to `widest`.
    """
    import igl
    from trimesh import Trimesh

    width, occupied = occupied_cells(points, np.clip(2 / resolution, widths / 4, widths))
    cells = grown(keys_of(np.zeros((1, 3))), tuple(range(-3, 3)))
    levels = list[tuple[np.ndarray, np.ndarray]]()
    num_leaves = 0
    centres = []
    values = []
    cubes = []
    while len(cells):
        places = (coordinates_of(cells) + 0.5) * width
        found = np.maximum(field(places), np.maximum(box[0] - places, places - box[1]).max(axis=1))
        split = np.abs(found) < width
        if width < widest:
            finer = occupied[len(levels) + 1] if len(levels) + 1 < len(occupied) else cells[:0]
            split &= find(distinct(parents_of(grown(finer))), cells) >= 0
        levels.append((cells, np.where(split, -1, num_leaves + np.cumsum(~split) - 1)))
        num_leaves += len(cells) - int(split.sum())
        centres.append(places[~split])
        # A value of zero would put several vertices on one place, and readers that merge them would open the mesh.
        values.append(np.where(found < 0, np.minimum(found, -1e-2 * width), np.maximum(found, 1e-2 * width))[~split])
        cubes.append(_crossed_cubes(levels, np.concatenate(values) < 0))
        cells = children_of(cells[split])
        width = width / 2
    vertices, faces = igl.marching_cubes(np.concatenate(values), np.vstack(centres), np.vstack(cubes))[:2]
    return Trimesh(vertices, faces[(faces != np.roll(faces, 1, axis=1)).all(axis=1)], process=False)


def _crossed_cubes(levels: list[tuple[np.ndarray, np.ndarray]], inside: np.ndarray) -> np.ndarray:
    """[C, 8] the leaves around each corner whose smallest ones are of the last level, if they differ in sign.

    A level is its cells, and the number of each as a leaf, or -1 if it is split.
    """
    cells, numbers = levels[-1]
    lowest = grown(cells[numbers >= 0], (-1, 0))
    columns = []
    for step in CUBE @ STRIDES:
        keys = lowest + step
        waiting = np.arange(len(lowest))
        leaves = np.full(len(lowest), -1)
        for cells, numbers in reversed(levels):
            rows = find(cells, keys)
            leaves[waiting[rows >= 0]] = numbers[rows[rows >= 0]]
            keys = parents_of(keys[rows < 0])
            waiting = waiting[rows < 0]
        columns.append(leaves)
    cubes = np.column_stack(columns)
    cubes = cubes[(cubes >= 0).all(axis=1)]
    return cubes[inside[cubes].sum(axis=1) % 8 > 0]
