"""Each sweep of a drive in turn: levelled, rid of its skew, and placed on the local map."""

# Axes: N points of a sweep.

from dataclasses import dataclass, replace

import numpy as np

from recipes.models.flow.levelling import MIN_POINTS, Level
from recipes.models.flow.local_map import Fix, LocalMap
from recipes.models.flow.motions import homogeneous, rotation_about, transform
from recipes.models.flow.odometry import cells_of

MAX_STEPS = 5
"""A velocity is kept up for at most so many times the span that it was measured over."""


@dataclass
class Scan:
    """A sweep as it was recorded, in metres and in about the model's axes."""

    points: np.ndarray
    """[N, 3], all finite."""
    time: float
    """In seconds."""
    offsets: np.ndarray | None = None
    """[N] seconds from then until each point was measured, if the sensor's motion meanwhile is still in them."""
    pose: np.ndarray | None = None
    """[4, 4] to some world's frame, if that is given."""

    @property
    def is_usable(self) -> bool:
        return len(self.points) >= MIN_POINTS

    def motion_to(self, other: "Scan") -> np.ndarray | None:
        """[4, 4] from this frame to the other's, if the poses of both are given."""
        return None if self.pose is None or other.pose is None else np.linalg.inv(other.pose) @ self.pose


@dataclass
class Placement:
    """All that has been worked out of where a scan lies."""

    time: float
    level: Level
    twist: np.ndarray
    """[4, 4] the rate at which the sensor moved during the scan, in the scan's frame. Zero if there is no skew."""
    middle: float
    """The offset that the points are brought to. ICP is steadiest with that of the middle of the sweep."""
    fix: Fix
    cells: np.ndarray
    """What the local map takes of it; nothing if the scan is not usable."""
    given: np.ndarray | None

    @property
    def frame(self) -> np.ndarray:
        """[4, 4] from the scan's frame at its `time` to that of `points`."""
        return self.level.frame @ _exp(-self.middle * self.twist)

    @property
    def pose(self) -> np.ndarray:
        """[4, 4] from the scan's frame at its `time` to the world's."""
        return self.fix.pose @ self.frame

    def points(self, scan: Scan) -> np.ndarray:
        """[N, 3] level, with the sensor at the origin."""
        points = scan.points
        if scan.offsets is not None and self.twist.any():
            seconds = (scan.offsets - self.middle)[:, None]
            velocities = transform(points, self.twist)
            turning = transform(velocities, self.twist) - self.twist[:3, 3]
            points = points + seconds * (velocities + seconds / 2 * turning)
        return transform(points, self.level.frame)


class Odometry:
    """Its state is a function of the placements that it was told to `remember`, so a stopped drive can go on."""

    def __init__(self, level: Level) -> None:
        """`level` is that of the first scan."""
        self._level = level
        self._map = LocalMap()
        self._last = list[Placement]()

    def remember(self, placement: Placement) -> None:
        if len(placement.cells):
            self._map.add(placement.cells, placement.fix)
            self._level = placement.level
            self._last = [*self._last[-1:], placement]

    def place(self, scan: Scan, following: Scan | None = None) -> Placement:
        """The `following` scan tells how fast the sensor went in the first one, which its skew depends on."""
        twist = _twist(*self._last) if len(self._last) == 2 else np.zeros((4, 4))
        has_skew = scan.is_usable and scan.offsets is not None and not self._level.in_world
        if not self._last and has_skew and following and following.is_usable:
            trial = Odometry(self._level)
            trial.remember(first := trial.place(scan))
            twist = _twist(first, trial.place(replace(following, offsets=None)))
        elif len(self._last) == 1:
            twist = self._last[0].twist

        level = self._level.following(scan.points) if scan.is_usable and self._last else self._level
        middle = float(scan.offsets.mean()) if scan.offsets is not None and has_skew else 0.0
        found = Placement(scan.time, level, twist * has_skew, middle, Fix(np.eye(4)), np.zeros((0, 3)), scan.pose)
        is_known = bool(self._last) and scan.pose is not None and self._last[-1].given is not None
        if self._last:
            found.fix.pose = self._expected(scan, twist) @ np.linalg.inv(found.frame)
        if scan.is_usable:
            found.cells = cells_of(found.points(scan))
            found.fix = self._map.locate(found.cells, found.fix.pose, is_known)
        if has_skew and self._last:  # Again, with the velocity that it has just shown.
            found.twist = _twist(self._last[-1], found)
            found.cells = cells_of(found.points(scan))
            found.fix = self._map.locate(found.cells, found.fix.pose, is_known=True)
        return found

    def _expected(self, scan: Scan, twist: np.ndarray) -> np.ndarray:
        """[4, 4] its pose: by the given ones, or else if the sensor keeps its velocity."""
        last = self._last[-1]
        if scan.pose is not None and last.given is not None:
            return last.pose @ np.linalg.inv(last.given) @ scan.pose
        span = last.time - self._last[0].time or np.inf
        return last.pose @ _exp(twist * min(scan.time - last.time, MAX_STEPS * span) * (not self._level.in_world))


def _twist(first: Placement, second: Placement) -> np.ndarray:
    """[4, 4] the logarithm of the sensor's motion in a second, to third order. It is measured between the middles."""
    step = np.linalg.inv(first.fix.pose @ first.level.frame) @ second.fix.pose @ second.level.frame
    twist = (step - np.linalg.inv(step)) / 2 / (second.time - first.time)
    twist[:3, :3] = (twist[:3, :3] - twist[:3, :3].T) / 2
    return twist


def _exp(twist: np.ndarray) -> np.ndarray:
    """[4, 4] the motion of a twist. SciPy's `expm` wakes threads that then spin for a tenth of a second."""
    turn = twist[[2, 0, 1], [1, 2, 0]]
    # The chord of the arc, to second order.
    return homogeneous(rotation_about(turn), rotation_about(turn / 2) @ twist[:3, 3])
