"""A sweep among its neighbours in time: what they show of its cells, and how its objects are compared with them."""

# Axes: C cells of the sweep.

from functools import cached_property

import numpy as np

from recipes.models.flow.fitting import IDENTITY, REST, USUAL, Probes, fit, moved
from recipes.models.flow.motions import MOVING, transform
from recipes.models.flow.neighbours import Grid, evenly, groups_of
from recipes.models.flow.sweep import SQUASH, Sweep
from recipes.models.flow.tracks import Object

PROBES, MANY_PROBES = 48, 300
"""The points of an object that choose among its motions, and those that fit the chosen one. A track needs a third."""
FITTED_STEPS = (-1.5, 2.5)
"""An object's velocity is taken to hold for the sweeps in this span, where its own is at 0 and the next at 1."""
CHANGE = np.array([0.08, 0.02, 0.08, 0.02])
"""How much a track's motion tends to change from one sweep to the next."""
OWN_VEHICLE = 4.0
"""Metres from the sensor within which a cluster may be a part of its vehicle."""


class Window:
    def __init__(self, source: Sweep, target: Sweep, others: list[Sweep]) -> None:
        """`target` is the next sweep. The `others` are earlier or later."""
        self.source = source
        self.target = target
        self.seconds = target.time - source.time
        self.to_target = source.motion_to(target)
        self._xs = np.maximum.accumulate(target.cells[:, 0])  # They are in the order of x, to within a cell.
        self._sweeps = [(x, source.motion_to(x), (x.time - source.time) / self.seconds) for x in (target, *others)]
        self.is_long = len(others) > 1

    @cached_property
    def target_cells(self) -> np.ndarray:
        """In the source's frame."""
        return transform(self.target.cells, np.linalg.inv(self.to_target))

    def around(self, points: np.ndarray, margin: float) -> np.ndarray:
        """Rows of the target's cells in the box around some points, seen from above."""
        points = transform(points, self.to_target)[:, ::2]
        cells = self.target.cells
        low = points.min(axis=0) - margin
        high = points.max(axis=0) + margin
        first, end = np.searchsorted(self._xs, [low[0], high[0]])
        return first + np.flatnonzero((cells[first:end, 2] > low[1]) & (cells[first:end, 2] < high[1]))

    def own_vehicle(self, clusters: np.ndarray) -> np.ndarray:
        """[C] flags of the clusters near the sensor that keep their place in its frame while it moves."""
        cells = self.source.cells
        flags = np.zeros(len(clusters), bool)
        is_far = np.bincount(clusters, cells[:, 0] ** 2 + cells[:, 2] ** 2 > OWN_VEHICLE**2) > 0
        for rows in groups_of(clusters, np.flatnonzero(~is_far[clusters])):
            places = cells[rows], transform(cells[rows], self.to_target)
            riding, non_ground = (self.target.match(x)[0].clip(max=self.target.reach).mean() for x in places)
            flags[rows] = riding < min(MOVING, non_ground / 2)
        return flags

    def may_move(self, rows: np.ndarray) -> np.ndarray:
        """[C] flags of the cells, among these, whose place is empty in another sweep.

        Between two sweeps a walker hardly leaves their place, so in a window that short all cells are flagged.
        """
        flags = np.full(len(self.source.cells), not self.is_long)
        cells = self.source.cells.take(rows, axis=0)
        for other, motion, _ in self._sweeps:
            flags[rows] |= other.range_image.sees_through(transform(cells, motion))
        return flags

    def is_pattern(self, found: Object) -> bool:
        """Whether it only keeps pace with the sensor, as beams on a bare wall do, and leaves or takes no place."""
        cells = self.source.cells[evenly(found.rows, MANY_PROBES)]
        ends = moved(cells, found.middle, found.motion)
        if np.linalg.norm(transform(ends, self.to_target) - cells, axis=1).mean() > found.distance / 2:
            return False
        left = self.target.range_image.sees_through(transform(cells, self.to_target))
        return bool(np.mean(left | self.source.range_image.sees_through(ends)) < 0.02)

    def probes(self, found: Object, most: int = PROBES) -> list[Probes]:
        """For the next sweep, and then for the others that are near in time."""
        rows = evenly(found.rows, most)
        points = self.source.cells[rows]
        precisions = self.source.precisions(rows)
        return [Probes(points, precisions, *x) for x in self._sweeps if FITTED_STEPS[0] < x[2] < FITTED_STEPS[1]]

    def expected(self, found: Object) -> np.ndarray:
        """[4] the motion of its track; without one, rest."""
        return found.track.motion_in(self.source, self.seconds) if found.track else REST

    def polish(self, found: Object, steps: int) -> list[Probes]:
        """Fit its motion on many points, and on the target's that it lands on. Returns all of those."""
        most = MANY_PROBES // 3 if found.is_confirmed else MANY_PROBES
        probes = self.probes(found, most) + self._landed_on(found, most)
        is_usual = found.is_confirmed and (np.abs(found.motion - self.expected(found)) < 4 * CHANGE)[:3:2].all()
        prior = (self.expected(found), CHANGE) if is_usual else (REST, USUAL)
        found.motion = fit(probes, found.middle, found.motion, steps, *prior)
        return probes

    def _landed_on(self, found: Object, most: int) -> list[Probes]:
        """The target's cells that the moved object is nearer to than anything else is, to be moved back."""
        ends = moved(self.source.cells[found.rows], found.middle, found.motion)
        reach = self.source.reach
        rows = self.around(ends, reach)
        distances = Grid(ends * SQUASH, reach / 2).nearest(self.target_cells[rows] * SQUASH, reach)[0]
        rows = rows[distances < np.inf]
        distances = distances[distances < np.inf]
        gaps, others = self.source.match(self.target_cells[rows])
        if not len(rows := evenly(rows[(distances < gaps) | np.isin(others, found.rows)], most)):
            return []
        turn = self.to_target[:3, :3]
        precisions = turn.T @ self.target.precisions(rows) @ turn
        return [Probes(self.target_cells[rows], precisions, self.source, IDENTITY, -1.0)]
