"""Which points of a scan do not belong to its surface: lone ones, haze, and clumps that lie apart."""

import numpy as np

from recipes.models.scans.thinning import cells_of, pieces_of

NEIGHBOURS = 12
CELLS = 150
"""Points are judged one for each cell of a grid this fine, so that a dense clump counts for its size alone."""
SPARSE = 3.0
"""How many times the usual distance to its neighbours makes a point suspect."""
FLAT = 0.45
"""A neighbourhood that is thinner than this, beside its width, looks like a surface."""
LENGTH = 0.75
"""The usual width of a round neighbourhood, beside its length."""
NEAR = 0.25
"""A small piece of surface belongs to the scan if it comes within this share of the scan's size."""
LARGE = 0.15
"""A piece with this share of the largest one's area belongs to it anywhere."""


def find_outliers(points: np.ndarray, scene: bool = False) -> np.ndarray:
    """[N] flags for [N, 3] points. Parts that are merely scanned more sparsely than the rest are kept.

    A `scene` also keeps surfaces that lie far from the rest, and the lines that a LiDAR draws on them.
    """
    centred = points - np.median(points, axis=0)
    return _outliers(centred, _size(centred) / CELLS, scene)


def _size(points: np.ndarray) -> float:
    """About the width of the cloud, if up to half of it lies anywhere else."""
    median, most = np.quantile(np.linalg.norm(points - np.median(points, axis=0), axis=1), [0.5, 0.8])
    return 2 * float(min(most, 2 * median))


def _outliers(centred: np.ndarray, cell: float, scene: bool) -> np.ndarray:
    from scipy.spatial import cKDTree

    first, cell_of = cells_of(centred, cell) if cell else (np.arange(0), np.arange(0))
    if len(first) < 4 * NEIGHBOURS:  # Too few to tell a surface from haze.
        return (np.linalg.norm(centred, axis=1) > 1.5 * CELLS * cell) & (cell > 0)
    points = centred[first]
    gaps, neighbours = cKDTree(points).query(points, NEIGHBOURS + 1)
    spacing = gaps[:, 1:].mean(axis=1)
    patches = points[neighbours]
    spreads = np.linalg.svd(patches - patches.mean(axis=1, keepdims=True), compute_uv=False)
    widths = LENGTH * spreads[:, 0] if scene else spreads[:, 1]
    thickness = np.median((spreads[:, 2] / widths.clip(min=1e-9 * cell))[neighbours], axis=1)

    lone = spacing > SPARSE * np.median(spacing[neighbours[:, 1:]], axis=1)
    hazy = (spacing > SPARSE * np.quantile(spacing, 0.4)) & (thickness > FLAT)
    kept = np.flatnonzero(~(lone | hazy))
    flat = points[kept[thickness[kept] < FLAT]]
    if len(flat) > 20 * NEIGHBOURS and (size := _size(flat)) > 5 * CELLS * cell:  # Most points were in one clump.
        return _outliers(centred, size / CELLS, scene)
    outliers = np.ones(len(points), bool)
    outliers[kept] = _in_clumps(points[kept], spacing[kept], thickness[kept], CELLS * cell, scene)
    return outliers[cell_of]


def _in_clumps(points: np.ndarray, spacing: np.ndarray, thickness: np.ndarray, size: float, scene: bool) -> np.ndarray:
    from scipy.spatial import cKDTree

    usual = np.median(spacing)
    pieces = pieces_of(points, max(0.03 * size, 2 * usual))
    areas = np.bincount(pieces, spacing.clip(max=2 * usual) ** 2)
    thicknesses = np.bincount(pieces, thickness) / np.bincount(pieces)
    like_surface = thicknesses < max(FLAT, 1.2 * thicknesses[areas.argmax()])
    # In a sparse scan nothing looks flat. A piece that does not is kept only for lying near.
    accepted = (areas == areas.max()) | ((thicknesses < FLAT) & (areas >= LARGE * areas.max()))
    accepted |= scene & (thicknesses < FLAT) & (np.bincount(pieces) > NEIGHBOURS)
    reach = NEAR * np.ptp(points[accepted[pieces]], axis=0).max()
    while len(waiting := np.flatnonzero((like_surface & ~accepted)[pieces])):
        near = cKDTree(points[accepted[pieces]]).query(points[waiting], distance_upper_bound=reach)[0] < reach
        if not near.any():
            break
        accepted[pieces[waiting[near]]] = True
    return ~accepted[pieces]
