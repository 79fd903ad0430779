"""From a sweep's objects to what is known of each of its points, and to the objects' boxes."""

# Axes: N points of the sweep, C its cells, M its points that move, K objects.

from dataclasses import dataclass, replace

import numpy as np

from recipes.models.flow.fitting import moved
from recipes.models.flow.ground import GROUND_THICKNESS, feet_of
from recipes.models.flow.motions import MOVING, transform
from recipes.models.flow.neighbours import Grid, groups_of, thin
from recipes.models.flow.objects import LabelFreeSpec, find_objects
from recipes.models.flow.sweep import Sweep
from recipes.models.flow.tracks import Object, Track
from recipes.models.flow.window import Window

OBJECT_GAP = 1.0
"""Of a network's moving points, those nearer than this, seen from above, are of one object."""


@dataclass
class Segments:
    objects: list[Object]
    owners: np.ndarray
    """[N] each point's object, or -1."""
    own_vehicle: np.ndarray
    """Rows of the points that ride with the sensor."""
    rows: np.ndarray
    """[M] of the points of moving objects."""
    shifts: np.ndarray
    """[M, 3] their own motions until the next sweep."""

    @classmethod
    def still(cls, sweep: Sweep) -> "Segments":
        return cls([], np.full(len(sweep.points), -1, np.int32), np.zeros(0, int), np.zeros(0, int), np.zeros((0, 3)))

    @property
    def is_scenery(self) -> np.ndarray:
        """[N] flags of the points that belong in a map."""
        flags = self.owners < 0
        flags[self.own_vehicle] = False
        return flags


def segments_of(
    window: Window,
    clusters: np.ndarray,
    tracks: dict[int, Track],
    spec: LabelFreeSpec,
    steps: float = 1.0,
    guess: np.ndarray | None = None,
) -> Segments:
    """See `find_objects`. The `shifts` are those of so many `steps` of the window."""
    sweep = window.source
    is_own = window.own_vehicle(clusters)
    of_cells = np.full(len(clusters), -1)
    objects = find_objects(window, np.where(is_own, -1, clusters), tracks, spec, guess)
    for number, found in enumerate(objects):
        of_cells[found.rows] = number
    owners = Segments.still(sweep).owners
    owners[sweep.non_ground] = of_cells[sweep.cell_of]
    feet, legs = feet_of(sweep.points, sweep.heights, owners >= 0)
    owners[feet] = owners[legs]

    rows = [np.zeros(0, int)]
    shifts = [np.zeros((0, 3))]
    for group in groups_of(owners, np.flatnonzero(owners >= 0)):
        if (found := objects[owners[group[0]]]).moves:
            rows.append(group)
            shifts.append(moved(sweep.points[group], found.middle, found.motion, steps) - sweep.points[group])
    return Segments(objects, owners, sweep.non_ground[is_own[sweep.cell_of]], np.concatenate(rows), np.vstack(shifts))


def boxes_of(sweep: Sweep, segments: Segments, frame: np.ndarray) -> np.ndarray:
    """[K, 14] the track, the number of points, the length, width and height, and the centre, heading and velocity.

    A box holds what the sweep shows of its object, down to the ground. The last three are in another [4, 4] `frame`.
    """
    boxes = []
    for rows in groups_of(segments.owners, np.flatnonzero(segments.owners >= 0)):
        if track := segments.objects[segments.owners[rows[0]]].track:
            x, _, z = track.heading @ sweep.pose[:3, :3]
            axes = np.array([[x, 0, z], [z, 0, -x], [0, np.hypot(x, z), 0]]) / (np.hypot(x, z) + 1e-12)
            points = sweep.points[rows] @ axes.T
            low, high = points.min(axis=0), points.max(axis=0)
            low[2] = np.median(points[:, 2] - sweep.heights[rows]) if sweep.has_ground else low[2]
            directions = np.stack([axes[0], track.velocity @ sweep.pose[:3, :3]]) @ frame[:3, :3].T
            centre = transform((low + high) / 2 @ axes, frame)
            boxes.append([track.number, len(rows), *(high - low), *centre, *directions.flat])
    return np.array(sorted(boxes)).reshape(-1, 14)


@dataclass
class Scene:
    ego_motion: np.ndarray
    """[4, 4] takes a still point to where it is in the next sweep's frame."""
    residual_flow: np.ndarray
    """[N, 3] the flow less that of `ego_motion`."""
    moving: np.ndarray
    ground: np.ndarray
    object_id: np.ndarray
    """[N] from 0 for the objects that move, the largest first; -1 for all else."""
    track_id: np.ndarray
    """[N] holds for the whole drive, also while an object that has moved stands; -1 for all else."""

    @classmethod
    def of(cls, ego_motion: np.ndarray, residual_flow: np.ndarray, sweep: Sweep, segments: Segments) -> "Scene":
        numbers = np.array([*(x.track.number if x.track else -1 for x in segments.objects), -1], np.int32)
        moving = _is_moving(residual_flow)
        ground = (sweep.heights <= GROUND_THICKNESS) & (segments.owners < 0)
        object_id = _by_size(moving, segments.owners[moving] + 1)
        return cls(ego_motion, residual_flow, moving, ground, object_id, numbers[segments.owners])

    def with_flow(self, points: np.ndarray, residual_flow: np.ndarray) -> "Scene":
        """With what a network has found to move. The tracks stay the solver's."""
        moving = _is_moving(residual_flow)
        places, rows = thin(points[moving] * [1, 0, 1], OBJECT_GAP / 4)
        object_id = _by_size(moving, Grid(places, OBJECT_GAP).clusters(np.full(len(places), OBJECT_GAP))[rows])
        ground = self.ground & ~moving
        return replace(self, residual_flow=residual_flow, moving=moving, ground=ground, object_id=object_id)


def _is_moving(residual_flow: np.ndarray) -> np.ndarray:
    return np.einsum("nd,nd->n", residual_flow, residual_flow) >= MOVING**2


def _by_size(moving: np.ndarray, pieces: np.ndarray) -> np.ndarray:
    ids = np.full(len(moving), -1, np.int32)
    ids[moving] = np.argsort(np.argsort(-np.bincount(pieces), kind="stable"))[pieces]
    return ids
