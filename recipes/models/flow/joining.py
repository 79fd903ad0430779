"""Clusters that are parts of one object. A part that joins another is left with no rows."""

from itertools import combinations

import numpy as np

from recipes.models.flow.fitting import cost, fit
from recipes.models.flow.neighbours import Grid
from recipes.models.flow.sweep import SQUASH
from recipes.models.flow.tracks import Object
from recipes.models.flow.window import Window

NEAR = 1.5
"""Metres within which two clusters may be parts of one object."""
FAST = 0.3
"""Metres a sweep that nobody walks."""


def join_images(window: Window, objects: list[Object], steps: int) -> None:
    """Let each two fast neighbours try one motion together.

    Two LiDARs that look out of step, as Argoverse 2's do, see a fast object twice. Alone, each image of it fits
    either of the next sweep's.
    """
    fast = sorted((x for x in objects if x.distance > FAST), key=lambda x: -len(x.rows))
    joined = list[Object]()
    for first, second in combinations(fast, 2):
        if first in joined or second in joined or np.linalg.norm(first.middle - second.middle) > 4 * NEAR:
            continue
        if _differ(window, first, second) or not _near(window, first, [second]):
            continue
        both = window.probes(first), window.probes(second)
        allowed = [_hardly_worse(cost(y, x.middle, x.motion)) for x, y in zip((first, second), both, strict=True)]
        starts = first.motion, second.motion, (first.motion + second.motion) / 2
        motions = [fit([both[0][0], both[1][0]], first.middle, x * [1, 1, 1, 0], steps) for x in starts]
        excesses = np.array([[cost(probes, first.middle, x) for probes in both] for x in motions]) - allowed
        if (agree := (excesses < 0).all(axis=1)).any():
            first.motion = motions[np.where(agree, excesses.sum(axis=1), np.inf).argmin()]
            _join(second, first)
            joined += first, second


def join_parts(window: Window, parts: list[Object], steps: int) -> None:
    """Give each part to the larger moving one nearby whose motion suits it."""
    middles = np.array([x.middle for x in parts])
    for whole in sorted((x for x in parts if x.moves), key=lambda x: -len(x.rows)):
        if not (size := len(whole.rows)):
            continue
        radius = np.linalg.norm(window.source.cells[whole.rows] - whole.middle, axis=1).max()
        nearby = np.flatnonzero(np.linalg.norm(middles - whole.middle, axis=1) < 2 * (radius + NEAR))
        around = [parts[k] for k in nearby if 0 < len(parts[k].rows) < size and _may_join(window, parts[k], whole)]
        for part in _near(window, whole, [x for x in around if whole.track and x.track is whole.track], 2 * NEAR):
            if np.abs(part.motion - whole.motion)[:3].max() < FAST / 3:
                _join(part, whole)
        for part in _near(window, whole, [x for x in around if len(x.rows)]):
            probes = window.probes(part)
            own = cost(probes, part.middle, part.motion)
            if cost(probes, whole.middle, whole.motion) < (_hardly_worse(own) if part.moves else 0.7 * own - 0.1):
                _join(part, whole)
        if len(whole.rows) > 1.1 * size:
            window.polish(whole, steps)


def _near(window: Window, whole: Object, parts: list[Object], gap: float = NEAR) -> list[Object]:
    cells = window.source.cells
    grid = Grid(cells[whole.rows] * SQUASH, gap / 2) if parts else None
    return [x for x in parts if grid and grid.nearest(cells[x.rows] * SQUASH, gap)[1].max() >= 0]


def _differ(window: Window, first: Object, second: Object) -> bool:
    """Whether both have been followed for a while, at different velocities: one may be overtaking the other."""
    gap = np.linalg.norm((window.expected(first) - window.expected(second))[:3])
    return bool(first.is_confirmed and second.is_confirmed and gap > FAST)


def _may_join(window: Window, part: Object, whole: Object) -> bool:
    """People who walk side by side keep their own tracks."""
    are_two = part.is_confirmed and whole.track is not None and part.track is not whole.track
    is_with_it = whole.distance > FAST and not _differ(window, part, whole)
    return not are_two or is_with_it or 4 * len(part.rows) < len(whole.rows)


def _join(part: Object, whole: Object) -> None:
    whole.track = max((x.track for x in (whole, part) if x.track), key=lambda x: x.times_moving, default=None)
    whole.rows = np.concatenate([whole.rows, part.rows])
    part.rows = part.rows[:0]


def _hardly_worse(cost: float) -> float:
    return 1.3 * cost + 0.1
