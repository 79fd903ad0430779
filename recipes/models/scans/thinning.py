"""Fewer points, more evenly spread, by way of a grid."""

import numpy as np

from recipes.models.scans.cells import side_by_side


def cells_of(points: np.ndarray, width: float) -> tuple[np.ndarray, np.ndarray]:
    """The first point in each cell of a grid, and for every point the number of its cell."""
    cells = (points / width).clip(-(2**19), 2**19 - 1) // 1 + 2**19
    return np.unique(cells.astype(np.int64) @ [1 << 40, 1 << 20, 1], return_index=True, return_inverse=True)[1:]


def cell_means(values: np.ndarray, cell_of: np.ndarray) -> np.ndarray:
    """[C, D] means of [N, D] values."""
    return np.column_stack([np.bincount(cell_of, column) for column in values.T]) / np.bincount(cell_of)[:, None]


def evenly_first(points: np.ndarray, width: float) -> np.ndarray:
    """An order that takes one point of each cell, then a second, and so on. Sparse parts so outlast any thinning."""
    cell_of = cells_of(points, width)[1]
    by_cell = np.argsort(cell_of, kind="stable")
    counts = np.bincount(cell_of)
    turns = np.empty(len(points), np.int64)
    turns[by_cell] = np.arange(len(points)) - np.repeat(counts.cumsum() - counts, counts)
    return np.argsort(turns, kind="stable")


def pieces_of(points: np.ndarray, gap: float) -> np.ndarray:
    """[N] numbers of the pieces that a cloud falls into, where it has gaps of about this width."""
    from scipy.sparse import coo_array, csgraph
    from scipy.spatial import cKDTree

    first, cell_of = cells_of(points, gap / 3)
    links = cKDTree(points[first]).query_pairs(gap, output_type="ndarray").T
    graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), shape=(len(first),) * 2)
    return csgraph.connected_components(graph, directed=False)[1][cell_of]


def nearest(points: np.ndarray, places: np.ndarray, ranks: range) -> tuple[np.ndarray, np.ndarray]:
    """[M, K] distances and rows of the points nearest to each place, by rank from 1. Both are sorted meanwhile, which
    for millions is several times as fast."""
    from scipy.spatial import cKDTree

    rows = side_by_side(points)
    order = side_by_side(places)
    found = cKDTree(points[rows], balanced_tree=False).query(places[order], ranks[: len(points) - ranks[0] + 1])
    back = np.empty_like(order)
    back[order] = np.arange(len(order))
    return found[0][back], rows[found[1]][back]


def spacing_of(points: np.ndarray) -> float:
    """The side of the square of surface that a typical point has to itself. The points are in random order."""
    from scipy.spatial import cKDTree

    count = min(6, len(points) - 1)
    return float(np.median(cKDTree(points).query(points[:2000], count + 1)[0][:, -1]) * np.sqrt(np.pi / count))


def heavy_noise_of(points: np.ndarray) -> float:
    """The noise of a cloud in which it exceeds the spacing, so that small patches are not flat. Otherwise 0."""
    from scipy.spatial import cKDTree

    tree = cKDTree(points)
    noise = 0.0
    size = 12
    while size <= min(800, len(points) / 40):
        patches = points[tree.query(points[:1000], size)[1]]
        spreads = np.linalg.svd(patches - patches.mean(axis=1, keepdims=True), compute_uv=False) / size**0.5
        is_flat = np.median(spreads[:, 2] / spreads[:, 1].clip(min=1e-12)) < 0.5
        noise = 0.0 if is_flat and size == 12 else float(np.median(spreads[:, 2]))
        if is_flat:
            break
        size *= 2
    return noise
