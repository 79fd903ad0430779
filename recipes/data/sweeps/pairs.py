"""The plain files that hold a pair of clouds, and their axes."""

# Axes: N source points, M target points.

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from common.errors import UserError, reading, some
from recipes.io.arrays import Archive
from recipes.io.clouds import feather_columns, points_of, read_rows
from recipes.io.notices import tell_once
from recipes.io.paths import any_case
from recipes.io.placeholders import placeholders
from recipes.models.flow.motions import require_rigid
from recipes.models.flow.pair import Pair

MAX_POINTS = 5_000_000
TO_MODEL_AXES = {
    "y": np.eye(3),
    "z": np.array([[0, 1, 0], [0, 0, 1], [1, 0, 0]]),
    "x": np.array([[0, 0, 1], [1, 0, 0], [0, 1, 0]]),
    "-y": np.diag([-1, -1, 1]),
    "-z": np.array([[0, -1, 0], [0, 0, -1], [1, 0, 0]]),
    "-x": np.array([[0, 0, -1], [-1, 0, 0], [0, 1, 0]]),
}
"""By the axis that is up in a file, the rotation into ours: x left, y up, z ahead."""
FLOW_COLUMNS = "flow_tx_m", "flow_ty_m", "flow_tz_m"
ARRAY_NAMES = (("pc1", "pc2", "flow"), ("pos1", "pos2", "gt"))


def guess_up(path: Path, points: np.ndarray) -> str:
    """LiDAR's own formats have z up. Elsewhere, so has a cloud that is clearly flat along z."""
    if path.suffix.lower() in (".bin", ".feather", ".las", ".laz", ".e57") or not len(
        points := points[np.isfinite(points).all(axis=1)]
    ):
        return "z"
    x, y, z = np.subtract(*np.percentile(points.astype(float), [90, 10], axis=0))
    return "z" if 2 * z < min(x, y) else "y"


def read_pair(files: tuple[Path, ...]) -> Pair:
    """In the files' own axes: from an archive of both clouds, or from a file for each. Beams with no return are NaN."""
    if len(files) == 1:
        pair = _read_archive(files[0])
    else:
        source, target = (blanked(file, read_rows(file, MAX_POINTS)) for file in files)
        pair = with_labels(Pair(source, target, has_ground=True), *files)
    if pair.flow is not None and pair.flow.shape != pair.source.shape:
        raise UserError(f"{files[0]} has {len(pair.source)} points and flow for {len(pair.flow)}. They must match.")
    return pair


def is_archive_of_a_pair(path: Path) -> bool:
    if path.suffix.lower() != ".npz":
        return False
    with reading(path, "an archive of arrays"), Archive(path, MAX_POINTS) as arrays:
        return any({first, second} <= set(map(str.lower, arrays)) for first, second, _ in ARRAY_NAMES)


def blanked(path: Path, points: np.ndarray) -> np.ndarray:
    """With NaN for rows that are no points. Zeros would be matched with zeros, as if the sensor stood still."""
    if not (flags := placeholders(points)).any():
        return points
    like = " ".join(f"{value:g}" for value in points[flags.argmax()])
    tell_once(
        path.parent, f"rows of {like} in its clouds are taken for beams without a return, and count as not finite."
    )
    return np.where(flags[:, None], np.nan, points)


def _read_archive(path: Path) -> Pair:
    with reading(path, "a pair of clouds"), Archive(path, MAX_POINTS) as arrays:
        names = {name.lower(): name for name in arrays}
        keys = next((keys for keys in ARRAY_NAMES if {*keys[:2]} <= names.keys()), None)
        if keys is None:
            raise ValueError(f"it has {some(arrays)}, not pc1, pc2 and flow, or pos1, pos2 and gt")
        source, target, *flow = (points_of(arrays[names[key]]) for key in keys if key in names)
        moving = arrays[names["dynamic"]].astype(bool).reshape(len(source)) if "dynamic" in names else None
        ego_motion = classes = ground = None
        if "source_to_target" in names:
            ego_motion = require_rigid(arrays[names["source_to_target"]].reshape(4, 4))
        if {"av2_classes", "is_ground"} <= names.keys():
            classes, ground = (arrays[names[key]].reshape(len(source)) for key in ("av2_classes", "is_ground"))
            classes = classes.astype(int)
            ground = ground.astype(bool)
        has_ground = "has_ground" not in names or bool(arrays[names["has_ground"]].all())
    pair = Pair(blanked(path, source), blanked(path, target), flow[0] if flow else None, moving)
    return replace(pair, has_ground=has_ground, ego_motion=ego_motion, classes=classes, ground=ground)


def with_labels(pair: Pair, first: Path, second: Path) -> Pair:
    """Labels that lie beside the clouds, or that the order of their rows gives."""
    if (first.stem.lower(), second.stem.lower()) == ("pc1", "pc2"):
        if (file := any_case(first.parent, "flow.npy")).is_file():
            return replace(pair, flow=read_rows(file, MAX_POINTS))
        if len(pair.source) == len(pair.target) and _rows_correspond(pair):
            return replace(pair, flow=pair.target.astype(np.float32) - pair.source, aligned=True)
    if first.suffix.lower() == ".feather" and len((sweeps := first.resolve().parent).parents) > 1:
        # Argoverse 2's test data has labels for the first sweep of a log.
        file = sweeps.parents[1] / "flow_labels.feather"
        names = (*FLOW_COLUMNS, "dynamic")
        if file.is_file() and [first.name, second.name] == sorted(x.name for x in sweeps.glob("[!.]*.feather"))[:2]:
            with reading(file, "Argoverse 2's flow labels"):
                labels = feather_columns(file, names, MAX_POINTS)
                pair = replace(pair, flow=labels[:, :3], moving=labels[:, 3] > 0)
                with suppress(KeyError, ValueError):  # Only Argoverse 2's own scores need these columns.
                    classes, ground = feather_columns(file, ("classes", "is_ground_0"), MAX_POINTS).T
                    pair = replace(pair, classes=classes.astype(int), ground=ground > 0)
    return pair


def _rows_correspond(pair: Pair) -> bool:
    """Two sweeps may merely be of one size. True flow is alike at neighbouring points, and not all along the beams."""
    from scipy.spatial import cKDTree

    finite = np.isfinite(pair.source).all(axis=1) & np.isfinite(pair.target).all(axis=1)
    source, target = (x[finite][:: max(1, len(x) // 4096)].astype(float) for x in (pair.source, pair.target))
    if len(source) < 2:
        return True
    distances, nearest = (x[:, 0] for x in cKDTree(source).query(source, [2]))
    flow = target - source
    lengths = np.linalg.norm(flow, axis=1) * np.linalg.norm(source, axis=1)
    if (
        lengths.any()
        and np.median(np.linalg.norm(np.cross(flow, source), axis=1)[lengths > 0] / lengths[lengths > 0]) < 0.03
    ):
        return False
    return bool(np.median(np.linalg.norm(flow - flow[nearest], axis=1)) <= np.median(distances) / 2)
