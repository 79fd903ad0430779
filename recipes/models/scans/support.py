"""The table or floor that a scanned object stands on."""

import numpy as np

from recipes.models.scans.thinning import evenly_first, spacing_of

NUM_TRIALS = 500
NUM_PROBES = 3000
TOLERANCE = 0.012
"""Of the unit sphere: a point this near a trial's plane counts for it."""
MIN_SHARE = 0.15
"""Of the scan's area, which the plane must have."""
MAX_BEHIND = 0.25
"""Of the other points, which may lie on its far side, as the legs of a table do."""
MIN_BEYOND = 1 / 3
"""Of the plane's points, which must lie outside the footprint of the rest. Otherwise it is a side of the object."""


def above_support(points: np.ndarray) -> np.ndarray | None:
    """[N] flags of the points that stand on the scan's largest plane, by RANSAC. None if it has no such plane."""
    probes = points[evenly_first(points, 0.04)[:NUM_PROBES]]
    a, b, c = np.random.default_rng(0).choice(probes, (3, NUM_TRIALS))
    normals = np.cross(b - a, c - a)
    lengths = np.linalg.norm(normals, axis=1)
    near = np.abs(probes @ normals.T - (a * normals).sum(axis=1)) < TOLERANCE * lengths
    if (inliers := near[:, near.sum(axis=0).argmax()]).mean() < MIN_SHARE:
        return None
    for _ in range(3):
        centre = probes[inliers].mean(axis=0)
        *along, normal = np.linalg.svd(probes[inliers] - centre, full_matrices=False)[2]
        heights = (probes - centre) @ normal
        band = max(5 * np.median(np.abs(heights[inliers])), 0.2 * spacing_of(probes))
        inliers = np.abs(heights) <= band
    heights = (points - centre) @ normal
    fewer, more = sorted([heights > band, heights < -band], key=np.count_nonzero)
    if not more.any() or fewer.sum() > MAX_BEHIND * (fewer.sum() + more.sum()):
        return None
    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
    directions = np.column_stack([np.cos(angles), np.sin(angles)]) @ along  # [16, 3] within the plane
    footprint = np.quantile(points[more] @ directions.T, 0.99, axis=0)
    beyond = (probes[inliers] @ directions.T > footprint).any(axis=1)
    return more if beyond.mean() >= MIN_BEYOND else None
