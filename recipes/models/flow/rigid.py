"""The one rigid motion between two clouds, and the ground that they stand on."""

# Axes: N source points, M target points, K neighbours.

import numpy as np

CELL = 0.25
MAX_POINTS = 40_000
REACHES = (3.0, 1.5, 0.7, 0.3, 0.15, 0.08, 0.05)
"""In turn, the gap at which a match counts a quarter as much as a perfect one."""
GROUND_CELL = 1.0
GROUND_SLOPE = 0.12
GROUND_REACH = 4
"""In cells: how far the ground is followed under things that hide it."""
GROUND_THICKNESS = 0.25


def thin(points: np.ndarray, cell: float) -> tuple[np.ndarray, np.ndarray]:
    """The mean of the points in each cell of a grid, and for each point the row of its cell."""
    cells = np.floor((points - points.min(axis=0)) / cell).astype(np.int64)
    _, rows, counts = np.unique(cells @ [1 << 42, 1 << 21, 1], return_inverse=True, return_counts=True)
    return np.stack([np.bincount(rows, column) for column in points.T], axis=1) / counts[:, None], rows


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
    moving, tree = moving[:: -(-len(moving) // MAX_POINTS)], cKDTree(fixed)
    normals, flatness = local_planes(fixed, fixed)

    rotation, shift = Rotation.identity(), np.zeros(3)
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
            rotation, shift = turn * rotation, turn.apply(shift) + step[3:]
            if 20 * np.linalg.norm(step[:3]) + np.linalg.norm(step[3:]) < reach / 50:
                break
    return (rotation.apply(source - center) + shift + center - source).astype(np.float32)


def heights_above_ground(points: np.ndarray) -> np.ndarray:
    """[N] heights over the highest surface of gentle slope that stays under the points. Up is +y."""
    from scipy.spatial import cKDTree

    cells, rows = thin(points * [1, 0, 1], GROUND_CELL)
    lowest = np.full(len(cells), np.inf)
    np.minimum.at(lowest, rows, points[:, 1])
    distances, around = cKDTree(cells).query(
        cells, np.arange(1, 4 * GROUND_REACH**2), distance_upper_bound=GROUND_REACH * GROUND_CELL
    )
    # A stray return from below the road, as puddles give, must not pull the ground down.
    others = np.append(lowest, np.inf)[around[:, 1:9]]
    floor = np.partition(others, 2, axis=1)[:, 2]
    lowest = np.maximum(lowest, np.where(np.isfinite(floor), floor - 0.1, -np.inf))
    ground = np.append(lowest, 0)[around] + GROUND_SLOPE * (distances - GROUND_CELL).clip(min=0)
    return points[:, 1] - ground.min(axis=1)[rows]
