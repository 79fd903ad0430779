"""A capture's sparse points, and their files beside a `transforms.json`.

The cloud is a PLY file that `ply_file_path` names, as in nerfstudio. `seen_file_path` is our own key: an NPZ file with
the frames' `names`, and the indices of the points that each observed, `counts` of them in turn in `seen`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from common.console import log
from common.errors import UserError, reading
from common.files import atomic
from common.ownership import protect
from recipes.data.photos.views import Finder, Points, View
from recipes.io.arrays import Archive
from recipes.io.meshes import read_whole
from recipes.io.ply import read_elements, write_ply

COLOR_NAMES = (("red", "green", "blue"), ("r", "g", "b"), ("diffuse_red", "diffuse_green", "diffuse_blue"))
GREY = 128


def checked_points(positions: np.ndarray, colors: np.ndarray, seen_in: dict[str, np.ndarray]) -> Points | None:
    """Without those that are not finite. None if none is left."""
    finite = np.isfinite(positions).all(axis=1)
    if not finite.all():
        new_indices = finite.cumsum() - 1
        seen_in = {name: new_indices[seen[finite[seen]]] for name, seen in seen_in.items()}
    return Points(positions[finite].astype(np.float64), colors[finite], seen_in) if finite.any() else None


def split_by_view(names: Sequence[str], counts: np.ndarray, seen: np.ndarray) -> dict[str, np.ndarray]:
    """Each view's part of `seen`, which has `counts` indices for each in turn."""
    return dict(zip(names, np.split(seen.astype(np.int64), counts.cumsum())[:-1], strict=True))


def renamed(points: Points | None, names: Mapping[str, str], views: Sequence[View]) -> Points | None:
    """With `seen_in` under the new `names`, and only for these views."""
    if points is None:
        return None
    kept = {view.name for view in views}
    return replace(points, seen_in={names[old]: x for old, x in points.seen_in.items() if names.get(old) in kept})


def point_files(camera_file: Path) -> tuple[Path, Path]:
    """Where `write_points` puts the cloud, and what each view observed."""
    return camera_file.with_suffix(".points.ply"), camera_file.with_suffix(".seen.npz")


def write_points(camera_file: Path, points: Points, names: Mapping[str, str]) -> dict[str, str]:
    """Returns the camera file's keys for them. `names` gives each view's name in that file."""
    cloud, tracks = point_files(camera_file)
    write_ply(cloud, points.positions, colors=points.colors)
    if not (seen_in := {names[name]: seen for name, seen in points.seen_in.items() if name in names}):
        return {"ply_file_path": cloud.name}
    counts = [len(x) for x in seen_in.values()]
    seen = np.concatenate(list(seen_in.values()))
    with atomic(tracks) as file:
        np.savez(file, names=np.array(list(seen_in)), counts=np.array(counts), seen=seen.astype(np.uint32))
    return {"ply_file_path": cloud.name, "seen_file_path": tracks.name}


def read_points(camera_file: Path, keys: Mapping[str, Any], views: Sequence[View]) -> Points | None:
    """The points that a camera file's `keys` name. Cameras serve without them, so a bad file is only named."""

    def named_by(key: str) -> Path:
        path = Finder(camera_file.parent).find(str(keys[key])) or camera_file.parent / str(keys[key])
        protect([path] if path.is_file() else [])
        return path

    if not keys.get("ply_file_path"):
        return None
    try:
        positions, colors = _read_cloud(named_by("ply_file_path"))
    except UserError as error:
        log.info(f"{error} Going on without the points that {camera_file.name} names.")
        return None
    seen_in = {}
    try:
        if keys.get("seen_file_path"):
            seen_in = _read_seen(named_by("seen_file_path"), len(positions))
    except UserError as error:
        log.info(f"{error} Going on without it.")
    return renamed(checked_points(positions, colors, seen_in), {name: name for name in seen_in}, views)


def _read_cloud(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with reading(path, "a PLY point cloud"):
        columns = read_elements(read_whole(path))["vertex"]
        positions = np.column_stack([np.asarray(columns[name]) for name in "xyz"])
        if not (names := next((names for names in COLOR_NAMES if {*names} <= columns.keys()), None)):
            return positions, np.full(positions.shape, GREY, np.uint8)
        colors = np.nan_to_num(np.column_stack([np.asarray(columns[name]) for name in names]))
        white = 1 if colors.dtype.kind == "f" and colors.max() <= 1 else 255 if colors.max() <= 255 else 65535
        return positions, (colors * np.float32(255 / white)).clip(0, 255).round().astype(np.uint8)


def _read_seen(path: Path, num_points: int) -> dict[str, np.ndarray]:
    with reading(path, "the list of the points that each view observed"), Archive(path, 1 << 29) as arrays:
        counts = arrays["counts"]
        seen = arrays["seen"]
        if counts.sum() != len(seen) or seen.min(initial=0) < 0 or seen.max(initial=0) >= num_points:
            raise ValueError("it is of another cloud")
        return split_by_view(arrays["names"].tolist(), counts, seen)
