"""Two clouds as pillars seen from above, and which pillars the network compares. Nothing here is learnt."""

# Axes: N source points, P pillars of both clouds with the source's first, E pairs of them, Q patches, K neighbours.

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from recipes.models.transfers import send

BANDS = (0.25, 0.55, 0.9, 1.3, 1.8, 2.6, 3.8)
"""Their tops, in metres over the lowest points nearby. What is higher is not seen, and does not move."""
NUM_INPUTS = 3 * len(BANDS) + 2
FLOOR_CELL = 2.0
PATCH = 4
"""A patch is what a connected piece has in a square of this many pillars each way."""
NUM_NEIGHBOURS = 8
ROW = 1 << 24
"""A cell's key is x times this, plus z."""


@dataclass
class Grid:
    inputs: Tensor
    """[P, NUM_INPUTS] for each band, whether it has points and where in the pillar; the top; and their number."""
    is_target: Tensor
    around: Tensor
    """[P, 9] the pillars of the same cloud around each; P where there is none."""
    farther: Tensor
    """[P, 9] the same, two cells apart."""
    twins: Tensor
    """[P] the other cloud's pillar in the same cell, or P."""
    voters: Tensor
    """[E] source pillars,"""
    matches: Tensor
    """[E] target pillars in reach of them,"""
    ballots: Tensor
    """[E] and the places of their patches and displacements in a [Q, D] table."""
    patch_of_point: Tensor
    """[N], with Q for none."""
    patch_of_pillar: Tensor
    """[P], with Q for none. A target pillar belongs to a patch that is close by."""
    sizes: Tensor
    """[Q] numbers of source pillars."""
    pieces: Tensor
    """[Q] numbers of the connected pieces."""
    neighbours: Tensor
    """[Q, K] the nearest other patches."""
    relations: Tensor
    """[Q, K, 5] whether each exists and is of the same piece, its distance, and the sizes of both pieces."""

    @classmethod
    def of(cls, source: np.ndarray, target: np.ndarray, cell: float, radius: int, device: torch.device) -> "Grid":
        from scipy.spatial import cKDTree

        points = np.vstack([source, target]).astype(float)
        heights = _over_the_floor(points)
        seen = heights < BANDS[-1]
        seen[[0, len(source)]] = True  # So that neither cloud is empty.
        scaled = points[seen][:, ::2] / cell
        in_target = np.flatnonzero(seen) >= len(source)
        cells = np.floor(scaled).astype(np.int64)
        keys, first, rows = np.unique(_keys(cells) + in_target * ROW**2, return_index=True, return_inverse=True)
        inputs = _describe(rows, scaled - cells - 0.5, heights[seen].clip(max=BANDS[-1] - 1e-6))
        cells = cells[first]
        is_target = in_target[first]
        side = 2 * radius + 1
        own = cells[~is_target]

        trees = cKDTree(own), cKDTree(cells[is_target])
        pieces = _connected(len(own), *trees[0].query_pairs(2.1, output_type="ndarray").T)
        _, first, patches = np.unique(
            _keys(own // PATCH) + pieces * (ROW**2 >> 6), return_index=True, return_inverse=True
        )
        count = len(first)
        sizes = np.bincount(patches)
        pairs = trees[0].sparse_distance_matrix(trees[1], radius + 0.5, output_type="ndarray")
        voters = pairs["i"]
        matches = pairs["j"] + len(own)
        places = cells @ [side, 1]
        ballots = (patches * side**2 - places[: len(own)] + side**2 // 2)[voters] + places[matches]
        nearest = trees[0].query(cells[is_target], distance_upper_bound=2.1)[1]

        middles = np.stack([np.bincount(patches, x) / sizes for x in own.T], axis=1)
        distances, neighbours = cKDTree(middles).query(
            middles, np.arange(2, 2 + NUM_NEIGHBOURS), distance_upper_bound=3 * PATCH
        )
        exists = neighbours < count
        neighbours = neighbours % count
        extents = np.log(np.bincount(pieces))[pieces[first]] / 4
        same = pieces[first][neighbours] == pieces[first][:, None]
        relations = exists, same, np.where(exists, distances, 0) / PATCH, extents[:, None], extents[neighbours]

        patch_of_point = np.full(len(source), count)
        patch_of_point[seen[: len(source)]] = patches[rows[~in_target]]
        arrays = {
            "inputs": inputs,
            "is_target": is_target.astype(float),
            "around": _find(keys, keys[:, None] + _SQUARE),
            "farther": _find(keys, keys[:, None] + 2 * _SQUARE),
            "twins": _find(keys, keys + np.where(is_target, -1, 1) * ROW**2),
            "voters": voters,
            "matches": matches,
            "ballots": ballots,
            "patch_of_point": patch_of_point,
            "patch_of_pillar": np.r_[patches, np.append(patches, count)[nearest]],
            "sizes": sizes.astype(float),
            "pieces": pieces[first],
            "neighbours": neighbours,
            "relations": np.stack(np.broadcast_arrays(*relations), axis=2),
        }
        typed = {name: x.astype(np.float32 if x.dtype.kind == "f" else np.int64) for name, x in arrays.items()}
        return cls(**{name: send(x, device) for name, x in typed.items()})


def _keys(cells: np.ndarray) -> np.ndarray:
    return cells[..., 0] * ROW + cells[..., 1]


_SQUARE = _keys(np.mgrid[-1:2, -1:2].reshape(2, -1).T)


def _find(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Rows of the sorted `keys`; their number for a key that is not there."""
    rows = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
    return np.where(keys[rows] == wanted, rows, len(keys))


def _over_the_floor(points: np.ndarray) -> np.ndarray:
    """Heights over the lowest point within two coarse cells, so that neither the sensor's height nor hills matter."""
    keys, rows = np.unique(_keys(np.floor(points[:, ::2] / FLOOR_CELL).astype(np.int64)), return_inverse=True)
    lowest = np.full(len(keys) + 1, np.inf)
    np.minimum.at(lowest, rows, points[:, 1])
    around = _find(keys, keys[:, None] + _keys(np.mgrid[-2:3, -2:3].reshape(2, -1).T))
    return points[:, 1] - lowest[around].min(axis=1)[rows]


def _describe(pillars: np.ndarray, offsets: np.ndarray, heights: np.ndarray) -> np.ndarray:
    count = pillars.max() + 1
    slots = pillars * len(BANDS) + np.searchsorted(BANDS, heights)
    numbers, x, z = (np.bincount(slots, x, count * len(BANDS)).reshape(count, -1) for x in (None, *offsets.T))
    tops = np.zeros(count)
    np.maximum.at(tops, pillars, heights)
    means = [3 * sums / numbers.clip(min=1) for sums in (x, z)]
    return np.column_stack([numbers > 0, *means, tops / 2, np.log(numbers.sum(axis=1).clip(max=8)) / 2])


def _connected(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[count] numbers of the connected pieces of a graph, whose edges join `first` to `second`."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    return connected_components(graph, directed=False)[1].astype(np.int64)
