"""What moves in a sweep, by the sweeps around it: a motion for each cluster, and a test that it is real."""

# Axes: C cells of the sweep.

import numpy as np
from pydantic import Field, PositiveFloat

from common.spec import Settings
from recipes.models.flow.evidence import MOST_BENT, bending, has_moved
from recipes.models.flow.fitting import REST, cost, fit
from recipes.models.flow.ground import GROUND_THICKNESS
from recipes.models.flow.joining import FAST, join_images, join_parts
from recipes.models.flow.motions import MOVING, transform
from recipes.models.flow.neighbours import evenly
from recipes.models.flow.search import best_shifts
from recipes.models.flow.sweep import Sweep
from recipes.models.flow.tracks import MIN_POINTS, Object, Track
from recipes.models.flow.window import PROBES, Window

STARTS, FIRST_STEPS = 2, 6
"""Shifts from the search that are tried for each object, beside standing still; and the steps from each."""
AT_REST = 0.5
"""A cluster that fits several sweeps with so low a loss where it stands is not tried elsewhere. Most bushes do."""
SLIDES = (0, -0.35, 0.35, 0.7)
"""Metres a sweep by which a long object is tried faster."""
LONG = 2.5
MIN_HEIGHT = 0.2
MAX_HEIGHT = 4.5
MAX_CLEARANCE = 1.2


class LabelFreeSpec(Settings):
    reach: PositiveFloat = 0.4
    """The distance in metres beyond which a point counts as unmatched, and has almost no gradient."""
    max_motion: float = Field(default=3.5, gt=0, le=10)
    """The farthest that an object moves between two sweeps, in metres, the sensor's own motion apart."""
    link: PositiveFloat = 0.4
    """Points this close belong to one object. A further 1 % of their distance from the sensor is allowed."""
    max_size: PositiveFloat = 20.0
    """Nothing longer than this moves."""
    min_gain: float = Field(default=0.15, ge=0, lt=1)
    """An object moves only if that lowers its loss by this share, and the gain is significant over its points."""
    steps: int = Field(default=40, ge=0, le=10_000)
    """The most steps in fitting an object's motion."""
    teacher_decay: float = Field(default=0.99, ge=0, le=1)
    """loss: teacher: the share of its weights that the teacher keeps at each step. The rest are the student's."""


def find_objects(
    window: Window, clusters: np.ndarray, tracks: dict[int, Track], spec: LabelFreeSpec, guess: np.ndarray | None = None
) -> list[Object]:
    """Those that move, and those of confirmed tracks that stand; the largest first.

    Args:
        clusters: [C] numbers; -1 for cells to leave out.
        tracks: by cluster, the track that is expected there.
        guess: [C, 3] flow that takes the place of the search. An object that it moves needs half the evidence.
    """
    source = window.source
    first_steps = min(spec.steps, FIRST_STEPS)
    parts, upright = _parts(source, clusters, tracks, spec.max_size)
    may_move = window.may_move(np.concatenate([np.zeros(0, int), *(x.rows for x in upright)]))
    candidates = [x for x in upright if x.track or may_move[x.rows].sum() > min(0.03 * len(x.rows), 5)]
    if window.is_long:
        candidates = [x for x in candidates if x.track or cost(window.probes(x), x.middle, REST) > AT_REST]
    is_lost = np.zeros(len(clusters), bool)
    may_be_still = clusters >= 0
    for found in candidates:
        places = transform(source.cells[evenly(found.rows, PROBES)], window.to_target)
        is_lost[found.rows] = np.mean(window.target.match(places)[0] > spec.reach / 2) > 0.05

    resting = {}
    for found in candidates:
        probes = window.probes(found)
        expected = window.expected(found)
        if found.is_confirmed and np.hypot(expected[0], expected[2]) > 2 * MOVING:
            found.motion = fit(probes[:1], found.middle, expected, first_steps)
            resting[found] = REST
            may_be_still[found.rows] = False
            continue
        starts = _searched(window, found, is_lost, spec) if guess is None else _guessed(guess[found.rows])
        starts = [REST, *starts, *[expected] * bool(found.track)]
        motions = [fit(probes[:1], found.middle, start, first_steps) for start in starts]
        # Of two motions that fit about alike, the one nearer to what is expected is likelier.
        surprises = np.hypot(*(motions - expected)[:, :3:2].T) * 0.3 / np.sqrt(len(probes[0].points))
        costs = surprises + [cost(probes, found.middle, motion) for motion in motions]
        best = motions[costs.argmin()]
        may_be_still[found.rows] = np.hypot(best[0], best[2]) < MOST_BENT * np.linalg.norm(found.middle)
        if found.track or costs.min() < (1 - spec.min_gain / 2) * cost(probes, found.middle, REST):
            found.motion = best
            resting[found] = motions[0]

    for found in resting:
        _slide(window, found, first_steps)
    join_images(window, list(resting), first_steps)
    bent = bending(source, window.target, clusters, may_be_still) if resting else 0
    for found, rest in resting.items():
        # The misfit differs from pair to pair, so it does not keep an object going one way.
        least = max(MOVING, bent * float(np.linalg.norm(found.middle)) * (0.25 if found.track else 1))
        is_hinted = bool(found.track or (guess is not None and guess[found.rows].any()))
        if not (len(found.rows) and _moves(window, found, rest, least, is_hinted, spec)):
            found.motion = REST
    for found in set(parts) - set(upright):
        if found.is_confirmed:  # Too little of it shows to fit a motion.
            probes = window.probes(found)
            expected = window.expected(found)
            if cost(probes, found.middle, expected) < cost(probes, found.middle, REST):
                found.motion = expected
    join_parts(window, parts, spec.steps)
    return sorted((x for x in parts if len(x.rows) and (x.moves or x.is_confirmed)), key=lambda x: -len(x.rows))


def _parts(
    sweep: Sweep, clusters: np.ndarray, tracks: dict[int, Track], max_size: float
) -> tuple[list[Object], list[Object]]:
    """The clusters that are no larger than a vehicle; and those of them that may be one, or a person, on the ground."""
    rows = np.argsort(clusters, kind="stable")[(clusters < 0).sum() :]
    if not len(rows):
        return [], []
    starts = np.flatnonzero(np.diff(clusters[rows], prepend=-1))
    columns = np.column_stack([sweep.cells, sweep.cell_heights]).take(rows, axis=0)
    sizes = np.diff([*starts, len(rows)])
    low = np.minimum.reduceat(columns, starts)
    high = np.maximum.reduceat(columns, starts)
    middles = np.add.reduceat(columns[:, :3], starts) / sizes[:, None]
    width, height, length, _ = (high - low).T
    is_small = (np.hypot(width, length) <= max_size) & (height <= MAX_HEIGHT)
    is_upright = (low[:, 3] <= MAX_CLEARANCE) & (high[:, 3] >= 2 * GROUND_THICKNESS) & (height >= MIN_HEIGHT)
    parts = {
        k: Object(rows[starts[k] : starts[k] + sizes[k]], middles[k], REST, tracks.get(clusters[rows[starts[k]]]))
        for k in np.flatnonzero(is_small)
    }
    return list(parts.values()), [x for k, x in parts.items() if is_upright[k] and sizes[k] >= MIN_POINTS]


def _searched(window: Window, found: Object, is_lost: np.ndarray, spec: LabelFreeSpec) -> list[np.ndarray]:
    """Motions to start from, if a part of it `is_lost` where it stands and no track tells where it goes."""
    if not is_lost[found.rows[0]] or found.is_confirmed:
        return []
    points = window.source.cells[evenly(found.rows, PROBES)]
    free = window.target_cells[window.around(points, spec.max_motion + spec.reach)]
    # What another cluster explains by standing still is not there to be moved onto.
    distances, rows = window.source.match(free)
    free = free[(distances > spec.reach / 2) | is_lost[rows]]
    return [np.append(shift, 0) for shift in best_shifts(points, free, spec.max_motion, STARTS)]


def _slide(window: Window, found: Object, steps: int) -> None:
    """Try other speeds for a long object. Seen from the side, only its ends tell, and they pull from near by only."""
    if found.distance < FAST / 2 or len(found.rows) < 4 * PROBES:
        return
    way = found.motion * [1, 0, 1, 0] / found.distance
    if np.ptp(window.source.cells[found.rows] @ way[:3]) < LONG:
        return
    probes = window.probes(found, 2 * PROBES)
    motions = [found.motion + metres * way for metres in SLIDES]
    costs = np.array([cost(probes, found.middle, x) for x in motions])
    if costs.min() < 0.9 * costs[0]:
        found.motion = fit(probes, found.middle, motions[costs.argmin()], steps)


def _guessed(flow: np.ndarray) -> list[np.ndarray]:
    """The mean of an object's flow, if that moves a third of it or more."""
    moving = flow[np.linalg.norm(flow, axis=1) >= MOVING]
    return [np.append(moving.mean(axis=0), 0)] if 3 * len(moving) > len(flow) else []


def _moves(window: Window, found: Object, rest: np.ndarray, least: float, is_hinted: bool, spec: LabelFreeSpec) -> bool:
    """Polish its motion, and test that against `rest`, the best fit near standing still. It must exceed `least`."""
    if found.distance <= least / 2:
        return False
    probes = window.polish(found, spec.steps)
    if found.distance <= least or (not found.is_confirmed and window.is_pattern(found)):
        return False
    rest = rest if np.hypot(rest[0], rest[2]) + 3 * abs(rest[3]) < least else REST
    if found.is_confirmed and np.linalg.norm(window.expected(found)[:3]) > least:
        # The side of a passing bus fits any speed. It is stopping that needs evidence.
        return not has_moved(probes, found.middle, rest, found.motion, spec.min_gain / 2, 1.0)
    return has_moved(probes, found.middle, found.motion, rest, spec.min_gain, 0.5 if is_hinted else 1.0)
