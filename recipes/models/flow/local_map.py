"""The last few keyframes of a drive, merged, for ICP to place each new sweep on. Up is +y."""

# Axes: N points.

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from recipes.models.flow.motions import transform
from recipes.models.flow.neighbours import thin
from recipes.models.flow.odometry import CELL, FINE, MANY, MISFIT, MOST, NEAR, SOME, Sample, Surface, robust_weights

NUM_KEYFRAMES = 5
KEYFRAME_METRES = 3.0
KEYFRAME_RADIANS = 0.15
CONE_PRIOR = 100.0
"""The square metres of evidence for a cone that count as much as the belief that there is none."""
MAX_CONE = 0.01


@dataclass
class Fix:
    """Where ICP has put a sweep."""

    pose: np.ndarray
    """[4, 4] from its frame to the world's."""
    free: np.ndarray = field(default_factory=lambda: np.zeros((0, 3)))
    """[0 to 3, 3] directions, in its frame, that the scene leaves free. Along those, the pose is the expected one."""
    fit: float = np.inf
    """How well it lies on the local map."""
    cone: np.ndarray = field(default_factory=lambda: np.zeros(2))
    """The weight of its evidence for a cone, and that times the slope that it shows."""


class LocalMap:
    """It also calibrates the sensor's elevations.

    Where all beams point a little higher or lower than they are said to, level ground looks like a cone, and each
    sweep is pitched to fit the last one's. KITTI's 0.2° would lift a trajectory by half a metre in 100 m.
    """

    def __init__(self) -> None:
        self._keyframes: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=NUM_KEYFRAMES)
        self._merged: tuple[Surface, np.ndarray] | None = None
        self._last_fit = self._first_fit = np.inf
        self._evidence = np.array([CONE_PRIOR, 0])
        self._cone = 0.0

    def add(self, cells: np.ndarray, fix: Fix) -> None:
        """Take note of a sweep. It is kept if the sensor has moved on, or the scene has changed.

        The map starts anew where that sweep's place on it is in doubt, or it shows only part of a turn.
        """
        is_lost = fix.fit < self._last_fit / 2 < np.inf
        self._last_fit = np.inf if is_lost else fix.fit
        if is_lost or len(fix.free) or (self._keyframes and len(cells) > 2 * max(len(x) for x, _ in self._keyframes)):
            self._keyframes.clear()
        elif self._keyframes:
            self._evidence = self._evidence + fix.cone
            self._first_fit = fix.fit if self._first_fit == np.inf else self._first_fit
            step = np.linalg.inv(self._keyframes[-1][1]) @ fix.pose
            is_near = np.linalg.norm(step[:3, 3]) < KEYFRAME_METRES and np.trace(step) > 4 - KEYFRAME_RADIANS**2
            if is_near and fix.fit > 0.8 * self._first_fit:
                return
        self._keyframes.append((cells, fix.pose))
        self._cone = np.clip(self._evidence[1] / self._evidence[0], -MAX_CONE, MAX_CONE)
        self._merged = None
        self._first_fit = np.inf

    def locate(self, cells: np.ndarray, expected: np.ndarray, is_known: bool = False) -> Fix:
        """Place a sweep near its `expected` pose. Unless that `is_known` or fits well, other starts are tried too."""
        if not self._keyframes:
            return Fix(expected)
        origin = self._keyframes[-1][1]
        surface, ranges = self._merge()
        start = np.linalg.inv(origin) @ expected
        for count in (MANY, MOST) if self._last_fit < np.inf else (MOST,):  # A bare scene needs all that it has.
            sample = Sample.of(self._calibrated(cells), surface, count)
            some = sample.some(slice(SOME))
            motion = some.fitted(start, NEAR + FINE[:1])
            is_surprise = np.linalg.norm((motion - start)[:3, 3]) > MISFIT or some.fit(motion) < 0.85 * self._last_fit
            if (is_surprise or count == MOST) and not is_known:
                motion = some.fitted(sample.searched(start), FINE[:1])
            motion, free = sample.settled(motion, start, is_known)
            if is_known or not len(free):
                break
        return Fix(origin @ motion, free @ motion[:3, :3], some.fit(motion), self._cone_shown(sample, motion, ranges))

    def _merge(self) -> tuple[Surface, np.ndarray]:
        """The keyframes in the frame of the newest, and the [N] ranges that their points were seen at."""
        if self._merged is None:
            to_newest = np.linalg.inv(self._keyframes[-1][1])
            parts = [transform(self._calibrated(cells), to_newest @ pose) for cells, pose in self._keyframes]
            points = np.vstack(parts)
            ranges = np.concatenate([_ranges(cells) for cells, _ in self._keyframes])
            if len(parts) > 1:
                points, rows = thin(points, CELL)
                ranges = np.bincount(rows, ranges) / np.bincount(rows)
            self._merged = Surface(points, np.array([(to_newest @ x)[:3, 3] for _, x in self._keyframes])), ranges
        return self._merged

    def _calibrated(self, cells: np.ndarray) -> np.ndarray:
        points = cells.astype(float)
        points[:, 1] += self._cone * _ranges(cells)
        return points

    def _cone_shown(self, sample: Sample, motion: np.ndarray, ranges: np.ndarray) -> np.ndarray:
        """By least squares, together with the pose. A cone shows where a point is now seen at another range."""
        rows, weights = sample.matched(motion, FINE[-1])
        matches = sample.target.grid.nearest(transform(sample.points, motion), 1.0)[1]
        rows = np.insert(rows, 6, rows[:, 4] * (_ranges(sample.points) - ranges[matches]), axis=1)
        products = np.einsum("n,nd,ne->de", robust_weights(weights, rows[:, 7], FINE[-1]), rows, rows, optimize=True)
        left = products[6, 6:] - products[6, :6] @ np.linalg.solve(
            products[:6, :6] + 1e-3 * np.eye(6), products[:6, 6:]
        )
        return np.array([left[0], left[1] + left[0] * self._cone])


def _ranges(points: np.ndarray) -> np.ndarray:
    return np.sqrt(points[:, 0] ** 2 + points[:, 2] ** 2)
