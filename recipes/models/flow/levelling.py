"""Which way is up in a sweep, and where its sensor stood, as the points show it."""

# Axes: N points, H planes that are tried.

from dataclasses import dataclass, replace

import numpy as np

from recipes.models.flow.motions import homogeneous, transform
from recipes.models.flow.neighbours import evenly, thin

UP = np.array([0.0, 1.0, 0.0])
MIN_POINTS = 100
SAMPLE = 6000
NUM_PLANES = 800
THICKNESS = 1 / 100
"""Of a plane, as a share of the scene's radius. No length here is in metres, as the unit is not yet known."""
LEAST_SHARE = 0.06
"""Of the scene, that a plane must have to be its ground."""
LEVEL = np.cos(np.radians(3))
"""A frame that is this near to level stays as it is."""
ABOUT_UP = np.cos(np.radians(35))
ROOF = 1.9
"""The usual height of a LiDAR on a car, in metres."""


@dataclass
class Level:
    frame: np.ndarray
    """[4, 4] from a scan's frame to one with y up and the sensor at the origin."""
    height: float | None
    """Of the sensor over the ground, if that was found."""
    has_ground: bool
    in_world: bool
    """Whether a scan's origin is that of a map, and not of the sensor or its vehicle."""
    share: float = 0.0
    """Of the scene, that lay in the ground's plane."""

    @classmethod
    def of(cls, points: np.ndarray, has_ground: bool, is_sure: bool = False, in_world: bool = False) -> "Level":
        """That of [N, 3] finite points. Up is likely to be y; if that `is_sure`, it is off by a tilt at most."""
        sample = evenly(points, SAMPLE).astype(float)
        sensor = np.median(sample, axis=0) if in_world else np.zeros(3)
        plane = _ground_plane(sample - sensor, is_sure) if has_ground and len(sample) >= MIN_POINTS else None
        if plane is None:
            return cls(homogeneous(np.eye(3), -sensor), None, has_ground, in_world)
        rotation = _upright(plane[0])
        height = plane[1]
        sensor = rotation @ sensor
        # No sensor looks down so little that it sees no ground within ten times its height. So this is a vehicle's
        # frame, which lies on the road.
        if in_world or height < np.quantile(np.linalg.norm(sample, axis=1), 0.02) / 10:
            sensor[1] += ROOF - height
            height = ROOF
        return cls(homogeneous(rotation, -sensor), height, has_ground, in_world, plane[2])

    def following(self, points: np.ndarray) -> "Level":
        """That of the next scan. It is this one, unless the ground has tilted or the sensor moves in the frame."""
        sample = transform(evenly(points, SAMPLE), self.frame)
        if self.height is not None and not self.in_world:
            radius, scene = _scene(sample)
            normal, _, share = _fitted(scene, UP, self.height / radius)
            if share > 0.8 * self.share and normal[1] > LEVEL:
                return self
        found = Level.of(sample, self.has_ground, True, self.in_world)
        return replace(found, frame=found.frame @ self.frame) if found.height or self.in_world else self


def is_in_world(points: np.ndarray) -> bool:
    """Whether the origin lies so far from the points that no sensor can have seen them from there."""
    sample = evenly(points, SAMPLE).astype(float)
    middle = np.median(sample, axis=0)
    return bool(np.linalg.norm(middle) > 4 * np.median(np.linalg.norm(sample - middle, axis=1)))


def spins_about_z(points: np.ndarray) -> bool:
    """Whether the rays from the origin keep near the plane z = 0, as those of a level LiDAR do indoors too."""
    sample = evenly(points, SAMPLE).astype(float)
    x, y, z = np.mean(sample**2 / ((sample**2).sum(axis=1, keepdims=True) + 1e-30), axis=0)
    return bool(z < min(x, y) / 2)


def _upright(up: np.ndarray) -> np.ndarray:
    """[3, 3] the rotation that takes `up` to y: quarter turns, and then what is left unless that is little."""
    from scipy.spatial.transform import Rotation

    axis = int(np.abs(up).argmax())
    turn = np.roll(np.eye(3), 1 - axis, axis=0) * ([[1]] if up[axis] > 0 else [[-1], [-1], [1]])
    return turn if (turn @ up)[1] > LEVEL else Rotation.align_vectors(UP, turn @ up)[0].as_matrix() @ turn


def _scene(points: np.ndarray) -> tuple[float, np.ndarray]:
    """The points' radius, and in units of that a sample of them that counts near and far surfaces alike."""
    radius = float(np.quantile(np.linalg.norm(points, axis=1), 0.75)) or 1.0
    return radius, evenly(thin(points / radius, 3 * THICKNESS)[0], 1000)


def _fitted(points: np.ndarray, normal: np.ndarray, offset: float) -> tuple[np.ndarray, float, float]:
    """A plane that is fitted to the points near another, and the share of the points that those are."""
    for _ in range(3):
        if len(near := points[np.abs(points @ normal + offset) < THICKNESS]) < 3:
            break
        fitted = np.linalg.eigh(np.cov(near.T))[1][:, 0]
        normal = fitted * np.copysign(1, fitted @ normal)
        offset = -near.mean(axis=0) @ normal
    return normal, offset, len(near) / len(points)


def _ground_plane(points: np.ndarray, is_sure: bool) -> tuple[np.ndarray, float, float] | None:
    """The normal of the ground, the origin's height over it, and its share of the scene.

    It is the plane that much of the scene lies in, with the rest close above and next to nothing below. A wall can be
    such a plane too, but sensors see walls head-on and the ground at a slant.
    """
    seen = evenly(points, 1500)
    radius, points = _scene(points)
    first, second, third = points[np.random.default_rng(0).integers(len(points), size=(3, NUM_PLANES))]
    normals = np.cross(second - first, third - first)
    normals[: NUM_PLANES // 8] = UP  # Three points seldom all lie on a floor of which little shows.
    normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-30
    tried = np.abs(normals[:, 1]) > ABOUT_UP if is_sure else normals.any(axis=1)
    normals, offsets = normals[tried], -(normals * first).sum(axis=1)[tried]
    heights = (normals @ points.T + offsets[:, None]).astype(np.float32)  # [H, N]
    signs = np.sign(normals[:, 1]) if is_sure else np.where(heights.mean(axis=1) < 0, -1, 1)
    normals = normals * signs[:, None]
    offsets = offsets * signs
    heights = heights * signs[:, None].astype(np.float32)

    shares = (np.abs(heights) < THICKNESS).mean(axis=1)
    scores = shares * (1 - 4 * (heights < -5 * THICKNESS).mean(axis=1)) / (np.abs(heights).mean(axis=1) + THICKNESS)
    depths = -normals @ seen.T / radius
    ranges = np.linalg.norm(seen, axis=1) / radius
    head_on = ((np.abs(depths - offsets[:, None]) < offsets[:, None] / 6) & (ranges < 1.06 * depths)).any(axis=1)
    beliefs = np.where(normals[:, 1] > ABOUT_UP, np.where(head_on, 0.5, 2), np.where(head_on, 0.1, 1))
    scores *= beliefs * (shares > LEAST_SHARE)
    # A cloud whose ground was taken out is still flat along its vertical.
    flat = points[:, 1] - np.quantile(points[:, 1], 0.05)
    if scores.max(initial=0) <= LEAST_SHARE / (np.abs(flat).mean() + THICKNESS):
        return None
    normal, offset, share = _fitted(points, normals[scores.argmax()], offsets[scores.argmax()])
    return normal, float(offset * radius), share
