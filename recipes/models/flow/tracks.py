"""Objects as they are carried from sweep to sweep."""

# Axes: N points of a track, C cells of a sweep.

import math
from dataclasses import dataclass

import numpy as np

from recipes.models.flow.motions import MOVING, homogeneous, rotation_about, transform
from recipes.models.flow.neighbours import Grid, evenly, groups_of
from recipes.models.flow.sweep import SQUASH, Sweep

MIN_POINTS, MAX_POINTS = 10, 600
"""The cells that it takes to start a track, and the most that one keeps."""
CONFIRMED = 3
"""Sweeps in which an object must have moved, to be followed while it stands or is hidden."""
MAX_UNSEEN = 1.5
"""Seconds for which such a track is kept out of sight."""
GATE = 1.0
"""Metres within which an object is taken for a track that is expected there."""
FAST = 0.5
"""Metres a second from which an object's heading is that of its motion."""


@dataclass(eq=False)
class Track:
    """An object where it was last seen, in the world's frame."""

    number: int
    time: float
    points: np.ndarray
    velocity: np.ndarray
    """[3] metres a second."""
    spin: np.ndarray
    """[3] its axis of turning, times radians a second."""
    heading: np.ndarray
    """[3]"""
    times_moving: int

    def points_in(self, sweep: Sweep) -> np.ndarray:
        """[N, 3] where it is expected, in that sweep's frame."""
        seconds = sweep.time - self.time
        middle = self.points.mean(axis=0)
        turn = rotation_about(self.spin * min(seconds, 0.3))
        motion = homogeneous(turn, middle + seconds * self.velocity - turn @ middle)
        return transform(self.points, np.linalg.inv(sweep.pose) @ motion)

    def motion_in(self, sweep: Sweep, seconds: float) -> np.ndarray:
        """[4] the shift and yaw that are expected in so many seconds from that sweep."""
        velocity = rotation_about(self.spin * min(sweep.time - self.time, 0.3)) @ self.velocity
        return seconds * np.append(velocity @ sweep.pose[:3, :3], self.spin @ sweep.pose[:3, 1])


@dataclass(eq=False)
class Object:
    """Cells of one sweep that move as one."""

    rows: np.ndarray
    middle: np.ndarray
    motion: np.ndarray
    """[4] until the next sweep, as in `fitting`."""
    track: Track | None = None

    @property
    def moves(self) -> bool:
        return self.distance >= MOVING

    @property
    def is_confirmed(self) -> bool:
        return self.track is not None and self.track.times_moving >= CONFIRMED

    @property
    def distance(self) -> float:
        return math.hypot(self.motion[0], self.motion[2])


@dataclass
class Tracks:
    """All that are being followed."""

    tracks: list[Track]
    count: int
    """Of the numbers that were given out."""

    def split(self, sweep: Sweep, clusters: np.ndarray, before: Sweep | None) -> tuple[np.ndarray, dict[int, Track]]:
        """The [C] clusters, with each track cut free of what it touches; and by cluster, the track that it is of.

        A cell is of the track that is expected nearest to it, unless something stood still nearer to it a sweep before.
        """
        if not self.tracks or before is None:
            return clusters, {}
        owners, gaps = _nearest_track([x.points_in(sweep) for x in self.tracks], sweep.cells, sweep.reach)
        touched = np.flatnonzero(np.isin(clusters, np.unique(clusters[owners >= 0])))
        distances, rows = before.match(transform(sweep.cells[touched], sweep.motion_to(before)))
        seen = [transform(x.points, np.linalg.inv(before.pose)) for x in self.tracks if x.time == before.time]
        stood = rows >= 0
        stood[stood] = _nearest_track(seen, before.cells[rows[stood]], sweep.reach / 2)[0] < 0
        nobody = len(self.tracks)
        owners[touched[stood & (distances < gaps[touched])]] = nobody

        clusters = clusters.copy()
        of_tracks = {}
        count = clusters.max(initial=0) + 1
        for rows in groups_of(clusters, touched):
            shares = _shared_out(sweep.cells[rows], owners[rows])
            for owner in np.unique(shares[shares < nobody]):
                clusters[rows[shares == owner]] = count
                of_tracks[count] = self.tracks[owner]
                count += 1
        return clusters, of_tracks

    def after(self, sweep: Sweep, objects: list[Object], seconds: float) -> "Tracks":
        """With the objects of a sweep, whose motions take so many `seconds`. Each is given its own updated track."""
        free = {x.number: x for x in self.tracks}
        count = self.count
        tracks = []
        for found in sorted(objects, key=lambda x: (x.track is None, -len(x.rows))):
            points = sweep.cells[evenly(found.rows, MAX_POINTS)]
            velocity = sweep.pose[:3, :3] @ found.motion[:3] / seconds
            known = free.get(found.track.number) if found.track else None
            if known is None and found.moves:
                known = _found_again(list(free.values()), sweep, points, velocity)
            if known is None and (not found.moves or len(found.rows) < MIN_POINTS):  # Another part has its track.
                found.track = None
                continue
            if known is None:
                number = count
                heading = velocity
                times_moving = 0
                count += 1
            else:
                number = free.pop(known.number).number
                heading = known.heading
                times_moving = known.times_moving
            heading = velocity if np.linalg.norm(velocity) > FAST else heading
            spin = sweep.pose[:3, 1] * found.motion[3] / seconds
            points = transform(points, sweep.pose)
            found.track = Track(number, sweep.time, points, velocity, spin, heading, times_moving + found.moves)
            tracks.append(found.track)
        unseen = [x for x in free.values() if sweep.time - x.time < min(MAX_UNSEEN, (x.times_moving + 0.5) * seconds)]
        return Tracks(tracks + unseen, count)


def _shared_out(cells: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """An owner for every cell of a cluster, of those that claim a good part of it. -1 claims nothing."""
    votes = np.bincount(owners[owners >= 0])
    is_seed = np.isin(owners, np.flatnonzero(votes >= min(votes.max(), np.clip(votes.sum() / 8, 10, 40))))
    if (owners[is_seed] == votes.argmax()).all():
        return np.full(len(owners), votes.argmax())
    nearest = Grid(cells[is_seed] * SQUASH, GATE / 2).nearest(cells * SQUASH, GATE)[1]
    return np.where(nearest >= 0, owners[is_seed][nearest], votes.argmax())


def _nearest_track(clouds: list[np.ndarray], places: np.ndarray, reach: float) -> tuple[np.ndarray, np.ndarray]:
    """For each place, which of the clouds is nearest, or -1; and how near."""
    distances, rows = Grid(np.vstack([np.empty((0, 3)), *clouds]) * SQUASH, reach).nearest(places * SQUASH, reach)
    return np.append(np.repeat(np.arange(len(clouds)), [len(x) for x in clouds]), -1)[rows].astype(int), distances


def _found_again(tracks: list[Track], sweep: Sweep, points: np.ndarray, velocity: np.ndarray) -> Track | None:
    """Of the tracks that go about as an object does, the one that is expected nearest to it."""
    tracks = [x for x in tracks if np.linalg.norm(x.velocity - velocity) < 1 + np.linalg.norm(velocity) / 2]
    owners = _nearest_track([x.points_in(sweep) for x in tracks], points, 2 * GATE)[0]
    return tracks[np.bincount(owners[owners >= 0]).argmax()] if (owners >= 0).any() else None
