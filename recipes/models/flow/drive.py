"""The solver on a whole drive. The sensor's pose, a local map and each object are carried from sweep to sweep."""

# Axes: N points of a sweep, K objects.

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise

import numpy as np

from recipes.models.flow.levelling import Level
from recipes.models.flow.local_map import Fix
from recipes.models.flow.motions import flow_of, transform
from recipes.models.flow.neighbours import evenly
from recipes.models.flow.objects import LabelFreeSpec
from recipes.models.flow.odometry import refitted
from recipes.models.flow.placing import Odometry, Placement, Scan
from recipes.models.flow.scene import Scene, Segments, boxes_of, segments_of
from recipes.models.flow.static_map import View
from recipes.models.flow.sweep import Sweep, clusters_of
from recipes.models.flow.tracks import Track, Tracks
from recipes.models.flow.visibility import RangeImage
from recipes.models.flow.window import Window

BEHIND, AHEAD = 3, 3
"""The sweeps that each one is compared with."""
REGISTERED = 0.05
"""Metres by which sweeps in a map's coordinates may seem to be off, and still count as aligned."""


@dataclass
class Step:
    """What is kept of each sweep but the last: to go on from there, and for the files of the whole drive."""

    placement: Placement
    tracks: Tracks
    ego_motion: np.ndarray
    """[4, 4] to the next scan's frame."""
    boxes: np.ndarray
    """[K, 14], as `scene.boxes_of` gives them."""
    view: View


STEP_CLASSES = Step, Placement, Level, Fix, Tracks, Track, View, RangeImage
"""All that a stored step is made of."""


@dataclass
class Outcome:
    source: Scan
    target: Scan
    flow: np.ndarray
    """[N, 3]"""
    scene: Scene
    step: Step
    overlap: float
    """The share of the source's non-ground points that are found in the target."""
    free: np.ndarray
    """[0 to 3, 3] directions along which nothing tells the sensor's motion."""
    disagreement: float
    """The median distance between where the given poses and the sweeps put a still point."""
    is_repeated: bool
    """Whether the target is a copy of the source, among sweeps that differ."""


@dataclass
class Placed:
    scan: Scan
    placement: Placement
    sweep: Sweep


def follow(
    scans_from: Callable[[int], Iterator[Scan]], level: Level, spec: LabelFreeSpec, done: Iterable[Step] = ()
) -> Iterator[Outcome]:
    """The outcome of each pair of a drive, after those that are `done`. Memory does not grow with its length.

    Args:
        scans_from: gives the scans from a number on.
        level: that of the first usable scan.
    """
    odometry = Odometry(level)
    tracks = Tracks([], 0)
    recent = deque[Placement](maxlen=BEHIND)
    start = 0
    for step in done:
        odometry.remember(step.placement)
        recent.append(step.placement)
        tracks = step.tracks
        start = start + 1

    def placed(scan: Scan, placement: Placement) -> Placed:
        sweep = Sweep(placement.points(scan), placement.fix.pose, scan.time, level.has_ground, spec.reach)
        return Placed(scan, placement, sweep)

    def new_ones() -> Iterator[Placed]:
        for scan, following in pairwise(chain(scans, [None])):
            assert scan
            odometry.remember(placement := odometry.place(scan, following))
            yield placed(scan, placement)

    scans = scans_from(start - len(recent))
    behind = deque((placed(next(scans), x) for x in recent), maxlen=BEHIND)
    coming = new_ones()
    ahead = deque(islice(coming, AHEAD + 1))
    while len(ahead) > 1:
        source = ahead.popleft()
        outcome = _outcome(list(behind), source, list(ahead), tracks, spec)
        yield outcome
        tracks = outcome.step.tracks
        behind.append(source)
        ahead.extend(islice(coming, 1))


def _outcome(behind: list[Placed], source: Placed, ahead: list[Placed], tracks: Tracks, spec: LabelFreeSpec) -> Outcome:
    target = ahead[0]
    sweep = source.sweep
    frame = source.placement.frame
    earlier, later = ([x.sweep for x in part if x.scan.is_usable] for part in (behind, ahead))
    segments = Segments.still(sweep)
    seconds = target.scan.time - source.scan.time
    if source.scan.is_usable and later:
        window = Window(sweep, later[0], earlier + later[1:])
        clusters, expected = tracks.split(sweep, clusters_of(sweep.cells, spec.link), earlier[-1] if earlier else None)
        segments = segments_of(window, clusters, expected, spec, seconds / window.seconds)
        tracks = tracks.after(sweep, segments.objects, window.seconds)

    motion = sweep.motion_to(target.sweep)
    into_target = np.linalg.inv(target.placement.frame)
    fitted = ego_motion = into_target @ motion @ frame
    points = source.scan.points
    sample = evenly(source.scan.points, 200)
    disagreement = 0.0
    if (given := source.scan.motion_to(target.scan)) is not None:
        ego_motion = given
        disagreement = _distance(sample, fitted, ego_motion)
    elif source.placement.level.in_world and _distance(sample, fitted, np.eye(4)) < REGISTERED:
        ego_motion = np.eye(4)
    elif not behind and len(ahead) == 1:  # A single pair has no local map to outweigh its traffic.
        ego_motion = into_target @ refitted(sweep.points, target.sweep.points, motion, segments.rows) @ frame

    # Objects were fitted after ICP's motion, so poses that are a little off do not set them moving.
    rigid = flow_of(points, ego_motion)
    rows = segments.rows
    flow = rigid.copy()
    flow[rows] = transform(points[rows] + segments.shifts @ frame[:3, :3], fitted) - points[rows]
    flow[segments.own_vehicle] = 0
    boxes = boxes_of(sweep, segments, np.linalg.inv(frame))
    step = Step(source.placement, tracks, ego_motion, boxes, View.of(sweep, segments.is_scenery))

    places = transform(evenly(sweep.cells, 1000), motion)
    overlap = float(np.mean(target.sweep.is_near(places))) if len(places) else 1.0
    free = target.placement.fix.free @ into_target[:3, :3].T
    free = free if target.scan.pose is None and not source.placement.level.in_world else free[:0]
    scene = Scene.of(ego_motion, flow - rigid, sweep, segments)
    is_same = [np.array_equal(points, x.scan.points) for x in (*ahead, *behind)]
    is_repeated = is_same[0] and not all(is_same)
    return Outcome(source.scan, target.scan, flow, scene, step, overlap, free, disagreement, is_repeated)


def _distance(points: np.ndarray, first: np.ndarray, second: np.ndarray) -> float:
    gaps = transform(points, first) - transform(points, second)
    return float(np.median(np.linalg.norm(gaps, axis=1))) if len(points) else 0.0
