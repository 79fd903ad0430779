"""The sensor's own motion between two sweeps: `rigid.icp_flow`'s method on a sample, with the normals of both."""

# Axes: N sampled source points.

import numpy as np

from recipes.models.flow.motions import homogeneous, transform
from recipes.models.flow.rigid import CELL, thin
from recipes.models.flow.surfaces import Surface, nearest

STAGES = ((3.0, 1000), (1.5, 1000), (0.7, 1000), (0.3, 1000), (0.15, 2000), (0.08, 2000), (0.05, 6000))
"""In turn, the gap at which a match counts a quarter as much as a perfect one, and about how many are made."""
NEAR = 0.3
"""The first such gap, if poses give a start."""
MAX_STEPS = 8


def sensor_motion(source: Surface, target: Surface, start: np.ndarray | None = None) -> np.ndarray:
    """[4, 4] the rigid motion that lays most of the source on the target, found near `start` if that is given."""
    from scipy.spatial.transform import Rotation

    motion, center = np.eye(4) if start is None else start, np.median(target.points[::16], axis=0)
    order = np.random.default_rng(0).permutation(len(source.points))
    for reach, count in (stage for stage in STAGES if start is None or stage[0] <= NEAR):
        rows = np.sort(order[:count])
        points, own_normals = source.points[rows], source.planes(rows)[0]
        for _ in range(MAX_STEPS):
            moved = transform(points, motion)
            distances, matches = nearest(target.tree, moved, 3 * reach + 1)
            normals, variances = target.planes(matches)
            # A ring moves with the sensor, so a line of points must not be taken for a plane.
            weights = ((variances[:, 1] - variances[:, 0]) / (variances[:, 2] + 1e-12) + 1e-3) * (distances < np.inf)
            if reach < NEAR:  # The mean of both normals is right on a curved surface too.
                others = own_normals @ motion[:3, :3].T
                cosines = np.einsum("nd,nd->n", others, normals)
                normals, weights = (normals + others * np.sign(cosines)[:, None]) / 2, weights * cosines**8
            gaps = np.einsum("nd,nd->n", target.points[matches] - moved, normals)
            weights = weights / (1 + (gaps / reach) ** 2) ** 2
            slopes = np.hstack([np.cross(moved - center, normals), normals])  # [N, 6]
            step = np.linalg.solve((slopes.T * weights) @ slopes + 1e-3 * np.eye(6), slopes.T @ (weights * gaps))
            turn = Rotation.from_rotvec(step[:3]).as_matrix()
            motion = homogeneous(turn, center - turn @ center + step[3:]) @ motion
            if 20 * np.linalg.norm(step[:3]) + np.linalg.norm(step[3:]) < reach / 50:
                break
    return motion


def contradictions(source: np.ndarray, target: np.ndarray, motions: list[np.ndarray]) -> list[float]:
    """The metres by which each [4, 4] motion is off, if the one that ICP finds fits the clouds much better; else 0."""
    first, second = (Surface(thin(cloud.astype(float), CELL)[0]) for cloud in (source, target))
    sample = first.points[:: -(-len(first.points) // 3000)]
    places = [transform(sample, x) for x in (sensor_motion(first, second), *motions)]
    misses = [np.mean(nearest(second.tree, moved, CELL)[0] == np.inf) for moved in places]
    gaps = [float(np.median(np.linalg.norm(moved - places[0], axis=1))) for moved in places]
    return [gap if missed > misses[0] + 0.05 else 0 for gap, missed in zip(gaps[1:], misses[1:], strict=True)]
