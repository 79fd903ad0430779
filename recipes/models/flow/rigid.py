"""The one rigid motion between two clouds, by the plain ICP that is the baseline of every score."""

# Axes: N source points, M target points, K neighbours.

import numpy as np

from recipes.models.flow.neighbours import thin

CELL = 0.25
MAX_POINTS = 40_000
REACHES = (3.0, 1.5, 0.7, 0.3, 0.15, 0.08, 0.05)
"""In turn, the gap at which a match counts a quarter as much as a perfect one."""


def local_planes(points: np.ndarray, surface: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[N, 3] unit normals of a thinned `surface` near each point, and [N] flatnesses from 0 to 1.

    A ring of a LiDAR sweep moves with the sensor, so a line of points must not be taken for a plane.
    """
    from scipy.spatial import cKDTree

    around = surface[cKDTree(surface).query(points, np.arange(1, 1 + min(16, len(surface))))[1]]  # [N, K, 3]
    around = around - around.mean(axis=1, keepdims=True)
    spreads, axes = np.linalg.eigh(around.mT @ around)
    return axes[..., 0], (spreads[:, 1] - spreads[:, 0]) / (spreads[:, 2] + 1e-12) + 1e-3


def icp_flow(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """[N, 3] flow of the rigid motion that lays most of the source on the target, by robust point-to-plane ICP."""
    from scipy.spatial import cKDTree
    from scipy.spatial.transform import Rotation

    center = np.median(source, axis=0).astype(float)
    moving, fixed = (thin(cloud - center, CELL)[0] for cloud in (source, target))
    moving = moving[:: -(-len(moving) // MAX_POINTS)]
    tree = cKDTree(fixed)
    normals, flatness = local_planes(fixed, fixed)

    rotation = Rotation.identity()
    shift = np.zeros(3)
    for reach in REACHES:
        points = moving[:: max(1, len(moving) // 4000)] if reach > 0.2 else moving
        for _ in range(8):
            moved = rotation.apply(points) + shift
            distances, nearest = tree.query(moved)
            gaps = ((fixed[nearest] - moved) * normals[nearest]).sum(axis=1)
            weights = flatness[nearest] / (1 + (gaps / reach) ** 2) ** 2 * (distances < 3 * reach + 4 * CELL)
            slopes = np.hstack([np.cross(moved, normals[nearest]), normals[nearest]])  # [N, 6]
            step = np.linalg.solve((slopes.T * weights) @ slopes + 1e-3 * np.eye(6), slopes.T @ (weights * gaps))
            turn = Rotation.from_rotvec(step[:3])
            rotation = turn * rotation
            shift = turn.apply(shift) + step[3:]
            if 20 * np.linalg.norm(step[:3]) + np.linalg.norm(step[3:]) < reach / 50:
                break
    return (rotation.apply(source - center) + shift + center - source).astype(np.float32)
