"""The poses of a drive of KITTI's raw data, from its OXTS unit's GPS and IMU."""

# Axes: T readings.

import re
from pathlib import Path

import numpy as np

from common.errors import UserError, reading
from common.files import visible_files
from recipes.data.sweeps.recordings import in_time_order, rows_for
from recipes.data.sweeps.timing import listed_times, recorded_times
from recipes.io.paths import any_case
from recipes.io.text import text_of
from recipes.models.flow.motions import homogeneous, require_rigid

EARTH = 6_378_137.0
MAX_BYTES = 1 << 16


def oxts_poses(folder: Path, calibration: Path, sweeps: list[Path]) -> np.ndarray:
    """[4, 4] for each sweep, from the LiDAR's frame to a world's with x east and z up.

    The reading that KITTI files under a sweep's number is up to 5 ms off, or 10 cm on a main road. So where both have
    their times, the poses are interpolated.
    """
    from scipy.interpolate import make_interp_spline
    from scipy.spatial.transform import Rotation

    rows = np.array([_reading(x) for x in in_time_order(visible_files(any_case(folder, "data"), (".txt",)))])
    if len(rows) < 2:
        raise UserError(f"{folder} has no readings in `data`. Restore them, or set poses=null to do without.")
    latitude, longitude = np.radians(rows[:, :2].T)
    scale = EARTH * np.cos(latitude[0])  # Mercator's projection, true to scale where the drive starts.
    places = np.column_stack([scale * longitude, scale * np.log(np.tan(np.pi / 4 + latitude / 2)), rows[:, 2]])
    rows = np.hstack([places - places[0], np.unwrap(rows[:, 3:], axis=0)])

    stamps = any_case(folder, "timestamps.txt")
    wanted = recorded_times(sweeps)
    times = listed_times(stamps) if stamps.is_file() else np.zeros(0)
    if (
        wanted is not None
        and len(times) == len(rows)
        and (np.abs(wanted - wanted.clip(times.min(), times.max())) < 0.2).all()
    ):
        times, order = np.unique(times, return_index=True)
        rows = make_interp_spline(times - times[0], rows[order], k=1)(wanted - times[0])
    elif (numbers := rows_for(sweeps, len(rows))) is not None:
        rows = rows[numbers]
    else:
        raise UserError(f"{folder} has {len(rows)} readings, and none for {sweeps[-1]}. Set poses=null to do without.")
    poses = np.stack([homogeneous(Rotation.from_euler("xyz", row[3:]).as_matrix(), row[:3]) for row in rows])
    return poses @ np.linalg.inv(_imu_to_lidar(calibration))


def _reading(file: Path) -> np.ndarray:
    with reading(file, "latitude, longitude, altitude, roll, pitch and yaw", MAX_BYTES):
        return np.asarray_chkfinite(text_of(file.read_bytes()).split()[:6], float).reshape(6)


def _imu_to_lidar(file: Path) -> np.ndarray:
    with reading(file, "KITTI's calibration, with the lines R: and T:", MAX_BYTES):
        lines = dict(re.findall(r"(?m)^\s*([RT]):(.*)", text_of(file.read_bytes()).upper()))
        rotation, shift = (np.array(lines.get(key, "").split(), float) for key in "RT")
        return require_rigid(homogeneous(rotation.reshape(3, 3), shift.reshape(3)))
