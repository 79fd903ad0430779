"""Rigid motions as [4, 4] matrices that multiply columns from the left. Up is +y."""

# Axes: N points.

import math

import numpy as np

from recipes.models.kernels import kernel

MOVING = 0.05
"""Metres by which a point's flow must differ from the scene's for it to count as moving, as in Argoverse 2."""


def homogeneous(matrix: np.ndarray, shift: np.ndarray | float = 0.0) -> np.ndarray:
    motion = np.eye(4)
    motion[:3, :3] = matrix
    motion[:3, 3] = shift
    return motion


def rotation_about(vector: np.ndarray) -> np.ndarray:
    """[3, 3] the rotation about a vector, by its length in radians."""
    x, y, z = vector
    angle = math.hypot(*vector) + 1e-30
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]]) / angle
    return np.eye(3) + math.sin(angle) * cross + (1 - math.cos(angle)) * cross @ cross


def transform(points: np.ndarray, motion: np.ndarray) -> np.ndarray:
    """Of [..., 3] points, in doubles."""
    rows = np.ascontiguousarray(points, float).reshape(-1, 3)
    return _transformed(rows, np.ascontiguousarray(motion, float)).reshape(points.shape)


@kernel
def _transformed(points: np.ndarray, motion: np.ndarray) -> np.ndarray:
    """BLAS takes several times as long over three columns, and starts threads for it."""
    moved = np.empty_like(points)
    for at in range(len(points)):
        x, y, z = points[at, 0], points[at, 1], points[at, 2]
        for axis in range(3):
            moved[at, axis] = motion[axis, 0] * x + motion[axis, 1] * y + motion[axis, 2] * z + motion[axis, 3]
    return moved


def flow_of(points: np.ndarray, motion: np.ndarray) -> np.ndarray:
    """[N, 3] float32 flow of points that all have one motion."""
    return (transform(points, motion) - points).astype(np.float32)


def in_other_axes(motion: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """The same motion, for points that were multiplied by the [3, 3] `axes`."""
    return homogeneous(axes) @ motion @ homogeneous(np.linalg.inv(axes))


def turned(points: np.ndarray, yaws: np.ndarray) -> np.ndarray:
    """[N, 3] points, each turned about the up axis by its own angle: from z towards x."""
    x, y, z = points.T
    cos = np.cos(yaws)
    sin = np.sin(yaws)
    return np.stack([cos * x + sin * z, y, cos * z - sin * x], axis=1)


def require_rigid(motions: np.ndarray) -> np.ndarray:
    """[..., 4, 4] as float64. Raises ValueError unless each is a rotation and a shift."""
    motions = motions.astype(float)
    rotations = motions[..., :3, :3]
    if not (
        np.isfinite(motions).all()
        and np.allclose(rotations @ rotations.mT, np.eye(3), atol=2e-3)
        and np.allclose(motions[..., 3, :], [0, 0, 0, 1], atol=1e-6)
        and (np.linalg.det(rotations) > 0).all()
    ):
        raise ValueError("a matrix in it is not a rotation with a shift in its last column")
    return motions


def rigid_fit(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """[4, 4] that takes [N, 3] points nearest to their ends, by least squares."""
    first = start.mean(axis=0, dtype=float)
    second = end.mean(axis=0, dtype=float)
    left, _, right = np.linalg.svd((end - second).T @ (start - first))
    rotation = left * [1, 1, np.linalg.det(left @ right)] @ right
    return homogeneous(rotation, second - rotation @ first)
