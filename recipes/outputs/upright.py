"""The frame in which a scene is handed over: the subject at zero, y up, the floor level and the front at +z."""

# Axes: N points.

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from recipes.data.photos.placement import up_direction
from recipes.models.cameras import Camera
from recipes.models.radiance.rendering import Scene

MOST_TILT = np.radians(12)
"""Of a floor, from the level that the cameras suggest."""
FLOOR_THICKNESS = 0.01
"""As a share of the subject's size."""
LEAST_FLOOR = 0.08
"""The share of the subject's splats that a floor must hold."""


@dataclass
class Upright:
    """A point p of the cameras' frame lies at `scale · rotation @ (p − center)` in it."""

    center: np.ndarray
    rotation: np.ndarray
    scale: float = 1.0

    @classmethod
    def of(cls, scene: Scene, cameras: Sequence[Camera], surface: np.ndarray, turn: Sequence[float]) -> Self:
        """The floor is sought among [N, 3] `surface` points. `turn` is degrees about x, y and z in turn."""
        from scipy.spatial.transform import Rotation

        offsets = surface - scene.center
        near = offsets[np.abs(offsets / scene.half_sides).max(axis=1, initial=0) < 1.5]
        up = level_up(near, up_direction(cameras), max(scene.half_sides))
        front = -np.mean([camera.forward for camera in cameras], axis=0)
        if np.linalg.norm(np.cross(up, front)) < 0.3:  # There is no clear front.
            upright, _ = Rotation.align_vectors([0.0, 1.0, 0.0], up)
        else:
            upright, _ = Rotation.align_vectors(np.eye(3)[1:], [up, front], weights=[np.inf, 1])
        return cls(np.array(scene.center), (Rotation.from_euler("xyz", turn, degrees=True) * upright).as_matrix())

    def points(self, points: np.ndarray) -> np.ndarray:
        return self.scale * (points - self.center) @ self.rotation.T

    def camera(self, camera: Camera) -> Camera:
        pose = np.column_stack([self.rotation @ camera.camera_to_world[:, :3], self.points(camera.position)])
        return replace(camera, camera_to_world=pose)


def level_up(points: np.ndarray, up: np.ndarray, size: float) -> np.ndarray:
    """The [3] normal of the floor among [N, 3] points of a subject of this `size`; without a floor, `up` itself."""
    from scipy.linalg import null_space

    points = points[:: 1 + len(points) // 10_000]
    thickness = FLOOR_THICKNESS * size
    slopes = np.linspace(-np.tan(MOST_TILT), np.tan(MOST_TILT), 41)
    normals = up + np.stack(np.meshgrid(slopes, slopes), axis=2).reshape(-1, 2) @ null_space(up[None]).T
    best = np.zeros(len(points), bool)
    for normal in normals if len(points) > 100 else []:
        heights = points @ normal
        layers = ((heights - heights.min()) / thickness).astype(int)
        counts = np.convolve(np.bincount(layers), [1, 1])  # Of two layers, as the floor may lie between them.
        if counts.max() > best.sum():
            best = np.isin(layers, [counts.argmax() - 1, counts.argmax()])
    if best.sum() < max(100, LEAST_FLOOR * len(points)):
        return up
    _, spreads, axes = np.linalg.svd(points[best] - points[best].mean(axis=0), full_matrices=False)
    normal = axes[2] * np.sign(axes[2] @ up)
    return normal if spreads[1] > 10 * spreads[2] and normal @ up > np.cos(MOST_TILT) else up
