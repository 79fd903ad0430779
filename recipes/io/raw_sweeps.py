"""LiDAR sweeps in `.bin` files: rows of floats that begin with x, y and z, with nothing to say how long a row is.

Cut at the wrong length, rows take turns: a point, then perhaps its class scores. So a length fits if every n-th row is
like the rest, for all small n. The beams of a spinning sensor take turns too, but then each row has nearly the bearing
of the one before.
"""

import math
from pathlib import Path

import numpy as np

from common.errors import require_at_most
from recipes.io.notices import tell_once

MAX_COLUMNS = 32
MIN_ROWS = 200
"""Fewer do not show that another length than the usual one fits."""
SAMPLE = 2048
BINS = 6


def binary_rows(path: Path, max_points: int) -> np.ndarray:
    """[N, 3 or more]. KITTI has x, y, z and reflectance in float32, and nuScenes's `.pcd.bin` the ring too."""
    usual = 5 if path.name.lower().endswith(".pcd.bin") else 4
    size = path.stat().st_size
    require_at_most(size // (4 * usual), max_points, "points")
    values = np.fromfile(path, "<f4", size // 4)
    rows = _with_reflectance(values, usual) if size % 4 == 0 else None
    if rows is not None and _fits(rows):
        return rows
    if rows is None or not _surround_the_sensor(rows):
        rows = _in_another_layout(values, usual) if size % 4 == 0 else None
    if rows is None:
        raise ValueError(
            "it is not rows of x, y, z and reflectance in float32, as KITTI has them, and its values do not show how "
            "long a row is; five columns are read under the name .pcd.bin, and any number from a .npy file"
        )
    require_at_most(len(rows), max_points, "points")
    tell_once(path.parent, f"to judge by its values, a .bin file has {rows.shape[1]} columns of {rows.dtype}.")
    return rows


def _with_reflectance(values: np.ndarray, columns: int) -> np.ndarray | None:
    """The rows, unless coordinates turn up as reflectance, which is never negative."""
    fits = len(values) % columns == 0 and (values[3::columns] < 0).mean() <= 0.01
    return values.reshape(-1, columns) if fits else None


def _in_another_layout(values: np.ndarray, usual: int) -> np.ndarray | None:
    rows = _of_the_one_length(values, usual)
    if rows is None and len(values) % 2 == 0 and not _are_measurements(values):
        return _of_the_one_length(values.view("<f8"), usual)
    return rows


def _of_the_one_length(values: np.ndarray, usual: int) -> np.ndarray | None:
    """The rows, unless no length fits or several do."""
    lengths = [k for k in range(3, MAX_COLUMNS + 1) if len(values) % k == 0 and len(values) >= k * MIN_ROWS]
    fitting = [k for k in lengths if _fits(values.reshape(-1, k))]
    if not fitting or any(k % fitting[0] for k in fitting):
        return None
    rows = values.reshape(-1, columns := fitting[0])
    # Zeros in turn with points may be padding, or beams without a return.
    return None if columns > usual and columns % usual == 0 and not rows[:, usual:].any() else rows


def _fits(rows: np.ndarray) -> bool:
    numbers = _sample(len(rows))
    if not _are_measurements(points := rows[numbers, :3]):
        return False
    before = rows[numbers[1:] - 1]
    spins = any(_keeps_its_bearing(before[:, plane], points[1:, plane]) for plane in ([0, 1], [0, 2], [1, 2]))
    return spins or not _takes_turns(points, numbers, rows.shape[1])


def _sample(count: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).choice(count, min(count, SAMPLE), replace=False))


def _are_measurements(values: np.ndarray) -> bool:
    """Bytes of another type turn into huge or tiny floats."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return bool((sizes > 1e9).sum() + (sizes < 1e-30).sum() <= 0.02 * values.size)


def _keeps_its_bearing(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether [N, 2] places lie in nearly the direction of those before them."""
    with np.errstate(all="ignore"):
        first, second = (rows[:, 0].astype(float) + 1j * rows[:, 1] for rows in (before, after))
        turns = np.abs(np.angle(second / first))[(np.abs(first) > 0) & (np.abs(second) > 0)]
    return len(turns) >= max(MIN_ROWS / 2, len(first) / 5) and bool((turns < np.radians(5)).mean() > 0.9)


def _takes_turns(points: np.ndarray, numbers: np.ndarray, columns: int) -> bool:
    """Whether a row's number, modulo some period, tells anything about its x, y or z: Pearson's chi-squared test."""
    from scipy.special import chdtrc

    periods = {other // math.gcd(other, columns) for other in range(3, MAX_COLUMNS + 1)} - {1}
    for axis in np.nan_to_num(points.astype(float), posinf=0, neginf=0).T:
        bins = np.unique(np.searchsorted(np.quantile(axis, np.arange(1, BINS) / BINS), axis), return_inverse=True)[1]
        for period in (x for x in periods if 5 * x <= len(axis) and bins.any()):
            counts = np.bincount(numbers % period * BINS + bins, minlength=period * BINS).reshape(period, BINS)
            counts = counts[counts.any(axis=1), : bins.max() + 1]
            expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / len(axis)
            freedom = (len(counts) - 1) * bins.max()
            if chdtrc(freedom, (np.square(counts - expected) / expected).sum()) < 1e-10:
                return True
    return False


def _surround_the_sensor(rows: np.ndarray) -> bool:
    """Whether rows that take turns are all points even so: every n-th reaches far to both sides, as no score does."""
    if len(rows) < MIN_ROWS or not _are_measurements(rows[_sample(len(rows)), :3]):
        return False
    x = np.nan_to_num(rows[:, 0])
    reach = max(1.5, np.quantile(np.abs(x), 0.9) / 5)
    periods = range(2, MAX_COLUMNS // rows.shape[1] + 1)
    return all(x[k::period].min() < -reach and x[k::period].max() > reach for period in periods for k in range(period))
