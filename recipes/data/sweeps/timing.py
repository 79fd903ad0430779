"""When each sweep of a drive was taken, where one is missing, and when each of its points was measured."""

# Axes: T sweeps, N points.

import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from common.console import log
from common.errors import UserError, reading
from recipes.data.sweeps.recordings import rows_for, stamp_of
from recipes.io.cells import plain_lines
from recipes.io.paths import any_case
from recipes.io.text import text_of

MAX_BYTES = 64 << 20
LONG = 1.5
"""A step of this many usual ones has a sweep missing."""
LONGEST = 15
"""A usual step of more than this is in a finer unit than seconds, and in a name it is no count of sweeps."""


def listed_times(file: Path) -> np.ndarray:
    """[T] seconds, from a line for each: a date and a time as in KITTI, or a number in s, ms, µs or ns."""
    with reading(file, "a time on each line", MAX_BYTES):
        lines = [line.strip(' \t",;') for line in plain_lines(text_of(file.read_bytes()))]
        lines = [line for line in lines if line[:1].isdecimal()]
        if all(":" in line for line in lines):
            return np.array([line.rstrip("Zz") for line in lines], "datetime64[us]").astype(np.int64) / 1e6
        times = np.array([line.split()[-1].replace(",", ".") for line in lines], float)
    step = usual(np.abs(np.diff(times))) if len(times) > 1 else 0
    return times / next((unit for unit in (1, 1e3, 1e6) if step / unit < LONGEST), 1e9)


def recorded_times(files: list[Path]) -> np.ndarray | None:
    """[T] seconds, if the sweeps' names or a list beside them tell."""
    stamps = [stamp_of(file) for file in files]
    if None not in stamps and _is_steady(times := np.array(stamps)):
        return times
    folder = files[0].parent
    places = (any_case(x, name) for x in (folder, folder.absolute().parent) for name in ("times.txt", "timestamps.txt"))
    if file := next(filter(Path.is_file, places), None):
        with suppress(UserError):
            listed = listed_times(file)
            if (rows := rows_for(files, len(listed), file)) is not None and _is_steady(listed[rows]):
                log.info(f"Taking the sweeps' times from {file}.")
                return listed[rows]
        log.info(f"{file} is not used: it does not have a rising time for each sweep.")
    return None


def numbered_steps(files: list[Path]) -> np.ndarray:
    """[T - 1] how far the numbers of the names go from each sweep to the next, where the usual step is 1 or -1."""
    names = [re.fullmatch(r"(.*?)([0-9]{1,12})(\D*)", file.name) for file in files]
    numbers = np.array([int(x[2]) for x in names if x])
    if len(numbers) < len(files) or len({(x[1], x[3]) for x in names if x}) > 1 or not _is_steady(numbers):
        return np.ones(len(files) - 1)
    steps = np.diff(numbers)
    return steps / usual(np.abs(steps)) if usual(np.abs(steps)) < LONGEST else np.sign(steps)


def usual(steps: np.ndarray) -> float:
    return float(np.sort(steps)[(len(steps) - 1) // 2])


def dropped(steps: np.ndarray) -> np.ndarray:
    """Flags of the long steps among even ones. Key frames, whose steps vary anyway, have none."""
    ratios = steps / usual(steps)
    is_long = ratios > LONG
    return is_long & (np.mean(np.abs(ratios[~is_long] - 1) < 0.2) > 0.8)


def offsets_of(times: np.ndarray, period: float, is_measured: bool) -> np.ndarray | None:
    """[N] seconds from a sweep's time until each point's, from a column in any unit; None if that says nothing.

    Times that lie about zero count from the sweep's, and others from the first point. Unless the `period` of the
    sweeps `is_measured`, the points are taken to fill it.
    """
    times = _without_outliers(times)
    first = times.min()
    if not 0 < (span := times.max() - first) < np.inf:
        return None
    unit = next((x for x in (1, 1e-3, 1e-6, 1e-9) if span * x < 1.5 * period), None) if is_measured else None
    is_whole = unit is None or (span < 1.01 and unit < 1)  # As shares of a turn are.
    offsets = times if abs(first) < 1.5 * span else times - first
    return offsets * (period / span if is_whole else unit)


def share_of_step(first: np.ndarray, second: np.ndarray) -> float | None:
    """How much of the time from one sweep to the next the first one took, if their points' times are of one clock."""
    first = _without_outliers(first)
    second = _without_outliers(second)
    span = np.ptp(first)
    step = abs(second.min() - first.min())
    return float(span / step) if 0 < span < LONG * step else None


def _without_outliers(times: np.ndarray) -> np.ndarray:
    """As floats. A point that its driver gave no time, such as 0 among dates, gets about the first one's."""
    times = np.nan_to_num(times.astype(float), nan=-1e30)
    low, high = np.quantile(times[:: 1 + len(times) // 4096], [0.05, 0.95], method="nearest")
    return np.where((2 * low - high <= times) & (times <= 2 * high - low), times, low)


def _is_steady(times: np.ndarray) -> bool:
    """Whether they all rise, or all fall."""
    return abs(np.sign(np.diff(times)).sum()) == len(times) - 1
