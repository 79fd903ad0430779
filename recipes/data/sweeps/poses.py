"""A drive's poses, as Argoverse 2 and KITTI keep them or in a file that the user names."""

# Axes: T poses.

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np

from common.console import log
from common.errors import UserError, reading, some
from common.ownership import is_own
from recipes.data.sweeps.oxts import oxts_poses
from recipes.data.sweeps.pairs import TO_MODEL_AXES, read_pair
from recipes.data.sweeps.recordings import drive_of, rows_for
from recipes.io.cells import plain_lines
from recipes.io.clouds import feather_columns
from recipes.io.notices import tell_once
from recipes.io.paths import any_case
from recipes.io.tables import Columns, after_labels, read_table
from recipes.io.text import text_of
from recipes.models.flow.motions import in_other_axes, require_rigid
from recipes.models.flow.odometry import contradictions
from recipes.models.flow.pair import Pair

MAX_BYTES = 256 << 20
MAX_POSES = 2_000_000
MAX_GAP = 200_000_000
"""Nanoseconds between two of Argoverse 2's poses, beyond which none is interpolated."""
MAX_ERROR = 0.4
"""Metres by which poses may be off between two sweeps."""
IMU_CALIBRATION = "calib_imu_to_velo.txt"
NO_CALIBRATION = f"it needs that day's {IMU_CALIBRATION}, in the drive's folder or the one above"
WITHOUT = "or set poses=null to do without"

Files = tuple[Path, ...]


def ego_motions(pairs: list[Files], choice: Path | str | None) -> tuple[dict[Files, np.ndarray], list[Path]]:
    """For the pairs of sweeps that have poses, [4, 4] from the first one's frame to the second's; and the files read.

    `choice` is a file of poses, "auto" for those that lie with the sweeps, or None.
    """
    folders: dict[Path, list[Files]] = defaultdict(list)
    for files in pairs if choice else []:
        first, *second = (Path(os.path.normpath(file.absolute().parent)) for file in files)
        if [first] == second:
            folders[first].append(files)
    if isinstance(choice, Path) and pairs and [*map(len, folders.values())] != [len(pairs)]:
        raise UserError(f"poses names {choice}, which is for the sweeps of one folder. Give only those, {WITHOUT}.")
    motions = dict[Files, np.ndarray]()
    sources = list[Path]()
    for folder, members in folders.items():
        sweeps = list(dict.fromkeys(file for files in members for file in files))
        calibration = _first_file(any_case(x, "calib.txt") for x in (folder, drive_of(folder)))
        if not (file := choice if isinstance(choice, Path) else _found(folder, calibration)):
            continue
        if file.is_dir():
            if not (calibration := _first_file(any_case(x, IMU_CALIBRATION) for x in file.absolute().parents[:2])):
                if isinstance(choice, Path):
                    raise UserError(f"poses names the folder {file}. If it is KITTI's `oxts`, {NO_CALIBRATION}.")
                log.info(f"{file} is not used: {NO_CALIBRATION}.")
                continue
            poses = oxts_poses(file, calibration, sweeps)
        elif file.suffix.lower() == ".feather":
            poses = _by_time(file, sweeps)
        else:
            poses = _of_the_lidar(_by_order(file, _listed(file), sweeps), calibration, sweeps)
        known = dict(zip(sweeps, poses, strict=True))
        motions |= {(first, second): np.linalg.inv(known[second]) @ known[first] for first, second in members}
        sources += [file, *filter(None, [calibration])]
        if len(sources) <= 2:
            log.info(f"Taking the sensor's motion from {file}.")
    return motions, sources


def require_fitting_poses(indices: list[int], read: Callable[[int], Pair], sources: list[Path]) -> None:
    """Refuse poses of another frame, unit or drive: those that most of a few pairs plainly contradict."""
    chosen = indices[len(indices) // 6 :: -(-len(indices) // 3) or 1]
    pairs = [pair for pair in map(read, chosen) if not pair.is_empty]
    gaps = [contradictions(x.source, x.target, [x.ego_motion])[0] for x in pairs if x.ego_motion is not None]
    if gaps and (gap := np.median(gaps)) > MAX_ERROR:
        raise UserError(
            f"{some(sources, 2)}: these poses put the scene {gap:.2f} m from where the sweeps show it. They must lead "
            f"from the sensor's frame to the world's, in the sweeps' unit. Mend them, {WITHOUT}."
        )


def _first_file(paths: Iterable[Path]) -> Path | None:
    return next(filter(Path.is_file, paths), None)


def _found(folder: Path, calibration: Path | None) -> Path | None:
    if (file := any_case(drive := drive_of(folder), "city_SE3_egovehicle.feather")).is_file():
        return file
    if (oxts := any_case(drive, "oxts")).is_dir():
        return oxts
    places = [any_case(x, "poses.txt") for x in (folder, drive)]
    if drive.parent.name.lower() == "sequences":  # As KITTI's odometry set is downloaded.
        places.append(any_case(drive.parent.parent, f"poses/{drive.name}.txt"))
    if (found := _first_file(x for x in places if not is_own(x))) and not calibration:
        log.info(
            f"{found} is not used: KITTI's poses are its camera's, and there is no calib.txt. If they are the "
            "LiDAR's own, name the file with --set poses=FILE."
        )
    return found if calibration else None


def _matrices(positions: np.ndarray, quaternions: np.ndarray) -> np.ndarray:
    """[T, 4, 4] from [T, 3] and [T, 4] with w last."""
    from scipy.spatial.transform import Rotation

    if not np.allclose(np.linalg.norm(quaternions, axis=1), 1, atol=1e-2):
        raise ValueError("a quaternion in it does not have length 1")
    poses = np.tile(np.eye(4), (len(positions), 1, 1))
    poses[:, :3, :3] = Rotation.from_quat(quaternions).as_matrix()
    poses[:, :3, 3] = positions
    return require_rigid(poses)


def _by_time(file: Path, sweeps: list[Path]) -> np.ndarray:
    """Argoverse 2 names a sweep by its time. It has a pose for that very moment; other times are interpolated."""
    with reading(file, "Argoverse 2's poses", MAX_BYTES):
        times, order = np.unique(feather_columns(file, ("timestamp_ns",), MAX_POSES), return_index=True)
        rows = feather_columns(file, ("tx_m", "ty_m", "tz_m", "qx", "qy", "qz", "qw"), MAX_POSES)[order].astype(float)
        found = []
        for sweep in sweeps:
            time = int(sweep.stem) if re.fullmatch(r"[0-9]{1,19}", sweep.stem) else -1
            if not (len(times) and int(times[0]) <= time <= int(times[-1])):
                raise UserError(f"{file} has no pose at the time that names {sweep}. Check both, {WITHOUT}.")
            after = int(np.searchsorted(times, time))
            before = after - (times[after] != time)
            if (gap := times[after] - times[before]) > MAX_GAP:
                raise UserError(f"{file} has no pose for {gap / 1e9:.1f} s around {sweep}. Check both, {WITHOUT}.")
            first = rows[before]
            second = rows[after].copy()
            second[3:] *= np.sign(first[3:] @ second[3:])
            found.append(first + (second - first) * ((time - times[before]) / max(gap, 1)))
        return _matrices(*np.split(np.array(found), [3], axis=1))


def _plain_name(name: str) -> str:
    """`tx`, `pos_x` or `pose.position.x` is x; `q_w` or `orientation.w` is qw; `R_11` or `m11` is r11."""
    if match := re.fullmatch(r"(.*?)[_. ]?([xyzw])(_m)?", name):
        if re.search(r"^q|quat|orient|rot", match[1]):
            return f"q{match[2]}"
        if re.search(r"^(t|p|p_.*|)$|pos|trans", match[1]):
            return match[2]
    return re.sub(r"^[rm]_?(\d)_?(\d)$", r"r\1\2", name)


def _unnamed_columns(headers: list[list[str]], sample: list[list[str]], delimiter: str) -> list[int]:
    """A matrix's, or TUM's after the time. Either may follow an index or a time."""
    filled = after_labels(sample)
    if not (count := {8: 7, 9: 7, 12: 12, 13: 12, 16: 16, 17: 16}.get(len(filled))):
        raise ValueError(f"it has {len(filled)} numbers for each")
    return filled[-count:]


def _matrix_names(first: int) -> tuple[str, ...]:
    rows = ([*(f"r{first + row}{first + k}" for k in range(3)), axis] for row, axis in enumerate("xyz"))
    return tuple(name for row in rows for name in row)


OF_POSES = Columns(
    (("x", "y", "z", "qx", "qy", "qz", "qw"), _matrix_names(0), _matrix_names(1)), _unnamed_columns, _plain_name
)


def _listed(file: Path) -> np.ndarray:
    """[T, 4, 4] from a sensor's frame to the world's."""
    with reading(file, "poses: a line of 12 or 16 numbers for each sweep, or TUM's 8", MAX_BYTES):
        if file.suffix.lower() == ".npy":
            rows = np.load(file, mmap_mode="r", allow_pickle=False)
            rows = np.array(rows.reshape(len(rows), -1), float)
            rows = rows[:, 1:] if rows.shape[1] == 8 else rows
        else:
            lines = plain_lines(text_of(file.read_bytes()))
            rows = read_table(
                [re.sub(r"(?<=\d)\s+# .*", "", line) for line in lines], OF_POSES, partial(tell_once, file)
            )
        if rows.shape[1] == 7:
            return _matrices(rows[:, :3], rows[:, 3:])
        if rows.shape[1] not in (12, 16):
            raise ValueError(f"it has {rows.shape[1]} numbers for each")
        return _completed(rows)


def _of_the_lidar(poses: np.ndarray, calibration: Path | None, sweeps: list[Path]) -> np.ndarray:
    """KITTI's poses are its camera's. Those that an odometry has left beside its sweeps may be the LiDAR's already."""
    if not calibration:
        return poses
    with reading(calibration, "KITTI's calibration", MAX_BYTES):
        lines = (line.replace(":", " ", 1).split(maxsplit=1) for line in plain_lines(text_of(calibration.read_bytes())))
        entries = {key.lower(): re.findall(r"[^\s,;]+", "".join(rest)) for key, *rest in lines}
        numbers = next((entries[x] for x in ("tr", "tr_velo_to_cam", "tr_velo_cam") if x in entries), [])
        if len(numbers) not in (12, 16):
            raise UserError(
                f"{calibration} has no line `Tr:` with 12 numbers, from the LiDAR to the camera. Use the one of "
                f"KITTI's data_odometry_calib.zip, {WITHOUT}."
            )
        converted = poses @ _completed(np.array([numbers], float))
    fastest = int(np.linalg.norm(np.diff(poses[:, :3, 3], axis=0), axis=1).argmax())
    try:
        pair = read_pair(tuple(sweeps[fastest : fastest + 2])).turned(axes := TO_MODEL_AXES["z"])
    except UserError:  # It is named when its turn comes.
        return converted
    if (pair := pair.rows(*pair.finite)).is_empty:
        return converted
    motions = [in_other_axes(np.linalg.inv(x[fastest + 1]) @ x[fastest], axes) for x in (converted, poses)]
    as_camera, as_lidar = contradictions(pair.source, pair.target, motions)
    if as_lidar < as_camera / 3:
        log.info(f"These poses fit as the LiDAR's own, so {calibration} is not applied.")
    return poses if as_lidar < as_camera / 3 else converted


def _completed(rows: np.ndarray) -> np.ndarray:
    last = np.tile([0, 0, 0, 1], (len(rows), 1))
    return require_rigid(np.hstack([rows, last])[:, :16].reshape(-1, 4, 4))


def poses_in_order(file: Path, count: int) -> np.ndarray:
    """[T, 4, 4] for the `count` sweeps of a bag."""
    if len(poses := _listed(file)) != count:
        raise UserError(f"{file} has {len(poses)} poses, for {count} sweeps. Give a pose for each, {WITHOUT}.")
    return poses


def _by_order(file: Path, poses: np.ndarray, sweeps: list[Path]) -> np.ndarray:
    if (rows := rows_for(sweeps, len(poses), file)) is None:
        raise UserError(
            f"{file} has {len(poses)} poses, and {sweeps[0].parent} has {len(sweeps)} sweeps, up to {sweeps[-1].name}. "
            f"Give a pose for each, {WITHOUT}."
        )
    return poses[rows]
