"""The drives that `predict` is given: each one's sweeps in turn, in the model's axes, with their times and poses."""

# Axes: T sweeps, N rows of a sweep.

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, islice, pairwise
from pathlib import Path

import numpy as np

from common.console import log
from common.errors import UserError, some
from common.ownership import is_own, protect
from recipes.data.sweeps import timing
from recipes.data.sweeps.collection import PairSpec
from recipes.data.sweeps.finding import SWEEP_SUFFIXES, pairs_among
from recipes.data.sweeps.pairs import (
    MAX_POINTS,
    TO_MODEL_AXES,
    blanked,
    guess_up,
    is_archive_of_a_pair,
    read_pair,
    with_labels,
)
from recipes.data.sweeps.poses import Files, ego_motions, poses_in_order, require_fitting_poses
from recipes.data.sweeps.recordings import (
    TABLE_SUFFIXES,
    as_recorded,
    drive_of,
    sweeps_among,
    with_key_frames,
    within_logs,
)
from recipes.io.bags import BAG_SUFFIXES, Bag, is_bag
from recipes.io.clouds import read_sweep, require_sweep_file
from recipes.io.inputs import list_inputs
from recipes.io.notices import tell_once
from recipes.io.paths import any_case
from recipes.io.records import Cloud
from recipes.models.flow.levelling import MIN_POINTS, Level, is_in_world, spins_about_z
from recipes.models.flow.motions import homogeneous, transform
from recipes.models.flow.pair import Pair
from recipes.models.flow.placing import Scan

FARTHEST = 50_000.0
"""Metres from a drive's origin beyond which a row is no point."""
FAR_OUT = 2000.0
"""HPLFlowNet's lattice is fixed to the origin, so it is given clouds as they are, unless they lie further out."""
HIGHEST, WIDEST_BLIND_SPOT = 4.2, 12.0
"""A sensor that seems higher over the ground, or further from all that it sees, may be measuring in another unit."""


@dataclass
class Recorded(Scan):
    rows: np.ndarray = field(kw_only=True)
    """[N, 3] as they are in the file."""
    kept: np.ndarray = field(kw_only=True)
    """[N] flags of those that are `points`."""
    problem: str | None = field(kw_only=True)
    """Why it cannot be used."""


@dataclass
class Recording:
    """Where a drive's sweeps come from."""

    name: Path
    sweeps: list[Path]
    """Their files, or names like files."""
    sources: list[Files]
    """What each pair is read from."""
    clouds_from: Callable[[int], Iterator[Cloud | UserError]]
    times: np.ndarray | None = None
    """[T] seconds."""
    poses: np.ndarray | None = None
    """[T, 4, 4] from each sweep's frame to some world's."""
    has_ground: bool = True
    """An archive may say that it has none."""


class Drive:
    def __init__(self, recording: Recording, spec: PairSpec, is_lidar: bool) -> None:
        self.recording = recording
        self._spec = spec
        sweeps = recording.sweeps
        steps = timing.numbered_steps(sweeps)
        self.is_backwards = bool((steps if recording.times is None else np.diff(recording.times))[0] < 0)
        steps = np.abs(steps)
        seconds = spec.period * steps if recording.times is None else np.abs(np.diff(recording.times))
        self.times = np.append(0, seconds.cumsum())
        """[T] seconds from the first sweep."""
        period = timing.usual(seconds)
        share = self._share_of_first_step() if recording.times is None and spec.deskew else None
        self._sweep_seconds = period if share is None else share * seconds[0]
        self.gaps = {
            int(k): seconds[k] / period for k in np.flatnonzero((steps > timing.LONG) | timing.dropped(seconds))
        }
        """By the number of a pair with a sweep missing in it, how many steps it spans."""

        points = self._first_points(0)
        up = guess_up(sweeps[0], points) if spec.up == "auto" else spec.up
        up = "z" if spec.up == "auto" and is_lidar and spins_about_z(points) else up
        self._axes = TO_MODEL_AXES[up] * spec.metres_per_unit
        in_world = is_in_world(points) or (len(sweeps) > 2 and is_in_world(self._first_points(len(sweeps) - 1, points)))
        in_world &= is_lidar or bool(np.abs(np.median(points, axis=0)).max() * spec.metres_per_unit > FAR_OUT)
        self.to_model = homogeneous(self._axes, -self._axes @ np.median(points, axis=0).round() if in_world else 0)
        """[4, 4] from the files' coordinates to those of the scans."""
        points = transform(points, self.to_model)
        self.level = Level.of(points, spec.has_ground and recording.has_ground, spec.up != "auto", in_world)
        self._blind_spot = np.quantile(np.hypot(*transform(points, self.level.frame).T[::2]), 0.02)

    def require_metres(self) -> None:
        height = self.level.height
        if height is not None and (height > HIGHEST or self._blind_spot > WIDEST_BLIND_SPOT):
            raise UserError(
                f"{self.recording.sweeps[0]}: its sensor would be {height:.3g} m over the ground, with next to nothing "
                f"within {self._blind_spot:.3g} m, so its unit may not be the metre. Say which it is: "
                "--set metres_per_unit=0.3048 for feet, 0.01 or 0.001 for cm or mm, or 1 if it is metres."
            )

    def scans_from(self, start: int) -> Iterator[Recorded]:
        recording = self.recording
        to_file = np.linalg.inv(self.to_model)
        for index, cloud in enumerate(recording.clouds_from(start), start):
            problem, cloud = (str(cloud), Cloud(np.zeros((0, 3)))) if isinstance(cloud, UserError) else (None, cloud)
            points = transform(blanked(recording.sweeps[index], cloud.points), self.to_model)
            kept = np.einsum("nd,nd->n", points, points) < FARTHEST**2
            if not kept.all():
                points = points.compress(kept, axis=0)
                tell_once(recording.sweeps[index].parent, "rows that are not finite get NaN for their flow.")
            if len(points) < MIN_POINTS and not problem:
                where = "" if kept.all() else f" that are finite and within {FARTHEST / 1000:.0f} km of the drive"
                problem = f"{recording.sweeps[index]} has only {len(points)} points{where}, too few to align."
            offsets = None
            if cloud.times is not None and self._spec.deskew and not problem:
                offsets = timing.offsets_of(cloud.times[kept], self._sweep_seconds, recording.times is not None)
                offsets = -offsets if self.is_backwards and offsets is not None else offsets
            pose = None if recording.poses is None else self.to_model @ recording.poses[index] @ to_file
            yield Recorded(points, self.times[index], offsets, pose, rows=cloud.points, kept=kept, problem=problem)

    def pair(self, source: Scan, target: Scan) -> Pair:
        """As a network is given it."""
        clouds = source.points.astype(np.float32), target.points.astype(np.float32)
        return Pair(*clouds, has_ground=self.level.has_ground, ego_motion=source.motion_to(target))

    def pair_at(self, index: int) -> Pair:
        return self.pair(next(scans := self.scans_from(index)), next(scans))

    def labelled(self, index: int, source: Recorded, target: Recorded) -> Pair | None:
        """The pair with its labels, if it has any. An earlier prediction is no label."""
        files = self.recording.sources[index]
        if is_bag(self.recording.name) or source.problem or target.problem or any(map(is_own, self.label_files())):
            return None
        pair = read_pair(files) if len(files) == 1 else with_labels(Pair(source.rows, target.rows), *files)
        if pair.flow is None or not np.isfinite(pair.flow[source.kept]).all():
            return None
        pair = pair.rows(source.kept, target.kept).turned(self._axes)
        clouds = self.pair(source, target)
        return replace(
            pair, source=clouds.source, target=clouds.target, has_ground=clouds.has_ground, ego_motion=clouds.ego_motion
        )

    def label_files(self) -> list[Path]:
        first = self.recording.sweeps[0]
        return [any_case(first.parent, "flow.npy")] if first.stem.lower() == "pc1" else []

    def _share_of_first_step(self) -> float | None:
        """It is a half where only every second sweep was kept."""
        times = []
        for cloud in islice(self.recording.clouds_from(0), 2):
            if isinstance(cloud, UserError) or cloud.times is None or len(cloud.times) < MIN_POINTS:
                return None
            times.append(cloud.times)
        return timing.share_of_step(*times)

    def _first_points(self, start: int, otherwise: np.ndarray | None = None) -> np.ndarray:
        """Those of the first sweep from there on that has enough, or else of the first that has any."""
        found = otherwise
        first_error = None
        for sweep, cloud in zip(self.recording.sweeps[start:], self.recording.clouds_from(start), strict=False):
            if isinstance(cloud, UserError):
                first_error = first_error or cloud
                continue
            points = (rows := blanked(sweep, cloud.points))[np.isfinite(rows).all(axis=1)].astype(float)
            if len(points) >= MIN_POINTS:
                return points
            found = points if found is None and len(points) else found
        if found is None:
            raise first_error or UserError(f"{self.recording.sweeps[0]}: none of its points is finite. Leave it out.")
        return found


def open_drives(paths: list[Path], spec: PairSpec, is_lidar: bool = True) -> tuple[list[Drive], list[Path]]:
    """The drives and their poses' files, from bags, clouds in time order, archives of pairs, or folders of any."""
    if (folders := [x for x in paths if x.is_dir() and not is_bag(x)]) and len(folders) < len(paths):
        raise UserError(f"--input has the folder {folders[0]} among files. Give either folders or files.")
    listed = {x: list_inputs([x], SWEEP_SUFFIXES + BAG_SUFFIXES) for x in folders}
    files = [x for found in listed.values() for x in found] or paths
    if bags := list(dict.fromkeys(x.parent if is_bag(x.parent) else x for x in files if is_bag(x))):
        clouds = [x for x in files if not (is_bag(x) or is_own(x) or x.suffix.lower() in TABLE_SUFFIXES)]
        if len(clouds) > 1:
            raise UserError(f"--input has both the bag {bags[0]} and the clouds {some(clouds, 2)}. Give one kind.")
        pose_files = [spec.poses] if isinstance(spec.poses, Path) else []
        recordings = [_of_bag(path, spec) for path in bags]
    else:
        pairs = (
            [x.files for folder, found in listed.items() for x in pairs_among(found, folder)]
            if folders
            else _pairs_of(paths)
        )
        motions, pose_files = ego_motions(pairs, spec.poses)
        recordings = [_of_files(chain, motions, spec) for chain in _chains(pairs)]
    if not recordings:
        raise UserError("predict needs --input with two or more clouds in time order, archives of pairs, or a bag.")
    protect([*pose_files, *(x for recording in recordings for x in recording.sources[0])])

    drives = [Drive(x, spec, is_lidar) for x in recordings]
    for drive in drives:
        if len(drive.times) == 2:  # There would be no result at all.
            for scan in drive.scans_from(0):
                if not len(scan.points):
                    raise UserError(str(scan.problem))
    first = drives[0]
    up = ", ".join(
        f"{x + 0:.2g}" for x in ((first.level.frame @ first.to_model)[1, :3] / spec.metres_per_unit).round(2)
    )
    log.info(f"Taking the direction ({up}) to be up.")
    if any(x.recording.times is None and len(x.times) > 2 for x in drives):
        log.info(f"Taking sweeps to be {spec.period:g} s apart, as no times are given. If they are not, set period.")
    posed = [(x, k) for x in drives if pose_files and x.recording.poses is not None for k in range(len(x.times) - 1)]
    require_fitting_poses(list(range(len(posed))), lambda k: Drive.pair_at(*posed[k]), pose_files)
    return drives, pose_files


def _of_bag(path: Path, spec: PairSpec) -> Recording:
    bag = Bag(path, spec.topic, MAX_POINTS)
    if (count := len(bag.stamps)) < 2:
        raise UserError(f"{path} has under two clouds on {bag.topic}, and flow takes two. Leave it out.")
    name = path.absolute().name if path.is_dir() else path.stem
    sweeps = [path.parent / f"{name}_{index:06}.bin" for index in range(count)]
    poses = poses_in_order(spec.poses, count) if isinstance(spec.poses, Path) else None
    times = bag.stamps / 1e9 if (np.diff(bag.stamps) > 0).all() else None
    return Recording(path, sweeps, [bag.files] * (count - 1), bag.clouds, times, poses)


def _of_files(pairs: list[Files], motions: dict[Files, np.ndarray], spec: PairSpec) -> Recording:
    if len(files := pairs[0]) == 1:
        pair = read_pair(files)
        poses = np.stack([pair.ego_motion, np.eye(4)]) if spec.poses and pair.ego_motion is not None else None
        return Recording(files[0], [files[0]] * 2, pairs, partial(_in_archive, files), None, poses, pair.has_ground)
    sweeps = [files[0], *(second for _, second in pairs)]
    poses = None
    for file in sweeps:
        require_sweep_file(file)
    if all(x in motions for x in pairs):
        poses = np.stack([*accumulate((np.linalg.inv(motions[x]) for x in pairs), np.matmul, initial=np.eye(4))])
    times = timing.recorded_times(sweeps)
    return Recording(drive_of(files[0].absolute().parent), sweeps, pairs, partial(_in_files, sweeps), times, poses)


def _in_archive(files: Files, start: int) -> Iterator[Cloud]:
    pair = read_pair(files)
    return map(Cloud, [pair.source, pair.target][start:])


def _in_files(files: list[Path], start: int) -> Iterator[Cloud | UserError]:
    for file in files[start:]:
        try:
            yield read_sweep(file, MAX_POINTS)
        except UserError as error:  # A recorder leaves empty and cut files. The drive goes on.
            yield error


def _chains(pairs: list[Files]) -> list[list[Files]]:
    """The runs of pairs in which each begins with the sweep that the last ended with."""
    cuts = [k for k, (a, b) in enumerate(pairwise(pairs), 1) if len(a) == 1 or a[-1] != b[0]]
    return [pairs[first:end] for first, end in pairwise([0, *cuts, len(pairs)]) if first < end]


def _pairs_of(paths: list[Path]) -> list[Files]:
    if archives := [path for path in paths if is_archive_of_a_pair(path)]:
        return [(path,) for path in archives] if len(archives) == len(paths) else []
    if len(paths) > 2 and len({path.parent for path in paths}) == 1:  # As from `drive/*`, with its poses and its map.
        sweeps = set(sweeps_among(paths))
        paths = [path for path in paths if path in sweeps or not path.is_file()]
    paths, real = with_key_frames(paths)
    recordings = as_recorded(paths)
    if (ordered := [path for recording in recordings for path in recording]) != paths:
        log.info(f"Taking the inputs in the order of their numbers: {some(path.name for path in ordered)}.")
    paths = ordered
    pairs = [pair for recording in recordings for pair in within_logs(recording)]
    if len(pairs) < len(paths) - 1:
        if not pairs:
            raise UserError(f"{some(paths, 3)} are of different logs or sensors. Give sweeps that follow each other.")
        ends = some(sorted({*paths[:-1]} - {files[0] for files in pairs}), 3)
        log.info(f"No flow for {ends}: the next input is of another log, sensor or scene.")
    return [tuple(real.get(x, x) for x in pair) for pair in pairs]
