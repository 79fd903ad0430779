"""Point clouds from any of the files that hold one."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from common.errors import UserError, needing, reading, require_at_most, some
from common.files import text_of
from common.metrics import Surface
from recipes.data import draco
from recipes.data.arrays import Archive, read_array
from recipes.data.mesh_files import MAX_VERTICES
from recipes.data.meshes import MESH_SUFFIXES, mesh_of, read_content, read_scene, read_whole, scene_of
from recipes.data.notices import tell_once
from recipes.data.placeholders import placeholders
from recipes.data.ply import read_ply
from recipes.data.raw_sweeps import binary_rows
from recipes.data.scans import e57_rows, las_rows, pcd_rows
from recipes.data.tables import text_rows

if TYPE_CHECKING:
    from trimesh import Trimesh

TEXT_SUFFIXES = (".xyz", ".csv", ".tsv", ".txt", ".pts")
SCAN_SUFFIXES = (".pcd", ".las", ".laz", ".e57")
GEOMETRY_SUFFIXES = (*MESH_SUFFIXES, *SCAN_SUFFIXES, *TEXT_SUFFIXES, ".npy", ".npz")
ROW_SUFFIXES = (".npy", ".npz", ".ply", ".bin", ".feather", *SCAN_SUFFIXES, ".drc", *TEXT_SUFFIXES)
POINT_KEYS = ("points", "point_cloud", "xyz", "vertices")


def read_geometry(path: Path) -> "Trimesh | Surface":
    """A mesh if the file has faces, else a cloud, in the file's own units."""
    suffix = path.suffix.lower()
    if path.is_file() and suffix not in GEOMETRY_SUFFIXES:
        raise UserError(f"{path}: unknown kind of file. Meshes and clouds are read from {' '.join(GEOMETRY_SUFFIXES)}.")
    with reading(path, "a mesh or point cloud"):
        if suffix not in MESH_SUFFIXES:
            return _checked(path, _reader(suffix)(path, MAX_VERTICES))
        if suffix == ".ply":  # A scene would not keep a cloud's normals.
            rows, polygons = read_ply(read_whole(path))
            faces = polygons.triangles(rows[:, :3])
            return mesh_of(scene_of(rows[:, :3], faces)) if len(faces) else _checked(path, rows)
        scene = read_scene(path)
        if suffix in (".stl", ".glb") or any(len(getattr(part, "faces", ())) for part in scene.geometry.values()):
            return mesh_of(scene)
        return _checked(path, np.vstack([np.empty((0, 3)), *(part.vertices for part in scene.geometry.values())]))


def read_cloud(path: Path) -> Surface:
    """The points of a file; of a mesh, its vertices."""
    geometry = read_geometry(path)
    return geometry if isinstance(geometry, Surface) else Surface(np.asarray(geometry.vertices))


def read_rows(path: Path, max_points: int = MAX_VERTICES) -> np.ndarray:
    """[N, 3] the points of a cloud in the file's order, those that are not finite included. It may be a LiDAR sweep."""
    suffix = path.suffix.lower()
    if path.is_file() and suffix not in ROW_SUFFIXES:
        raise UserError(f"{path}: unknown kind of file. Clouds are read from {' '.join(ROW_SUFFIXES)}.")
    with reading(path, "a point cloud"):
        if suffix == ".feather":
            return points_of(feather_columns(path, ("x", "y", "z"), max_points))
        return points_of(_reader(suffix)(path, max_points))


def feather_columns(path: Path, names: tuple[str, ...], max_points: int = MAX_VERTICES) -> np.ndarray:
    with needing("feather", f"Reading {path}"):
        from pyarrow import dataset, feather
    with path.open("rb") as file:
        packed = file.read(4) != b"FEA1"  # Only the second version is compressed, and can be counted as it lies.
    table = dataset.dataset(path, format="feather") if packed else dataset.dataset(feather.read_table(path))
    require_at_most(table.count_rows(), max_points, "points")
    return np.column_stack([column.to_numpy() for column in feather.read_table(path, list(names)).select(names)])


def points_of(rows: np.ndarray) -> np.ndarray:
    """The first three columns. Raises ValueError unless there is a row for each point."""
    if rows.size == 0:
        raise ValueError("it has no points")
    if rows.ndim != 2 or rows.shape[1] < 3 or rows.shape[1] > max(16, len(rows)) or rows.dtype.kind not in "fiu":
        raise ValueError(f"it holds {rows.dtype} of shape {list(rows.shape)}, not a row of x, y, z for each point")
    return rows[:, :3]


def require_volume(path: Path, points: np.ndarray) -> None:
    """Refuse points that cannot outline a solid."""
    spread = np.linalg.svd(points - points.mean(axis=0), compute_uv=False)
    if len(points) < 4 or spread[2] <= 1e-5 * spread[0]:
        raise UserError(f"{path}: its {len(points)} points are flat: they lie in one plane. A solid needs depth.")


def _reader(suffix: str) -> Callable[[Path, int], np.ndarray]:
    readers = {".bin": binary_rows, ".ply": _ply_rows, ".npy": _array_rows, ".npz": _array_rows, ".drc": _draco_rows}
    readers |= {".pcd": pcd_rows, ".las": las_rows, ".laz": las_rows, ".e57": e57_rows}
    return readers.get(suffix, _text_rows)


def _checked(path: Path, rows: np.ndarray) -> Surface:
    """The first three columns are points. The next three are normals if they have unit length, unlike colours."""
    points = points_of(rows)
    empty = np.isnan(points).all(axis=1)
    if len(bad := np.flatnonzero(~np.isfinite(points).all(axis=1) & ~empty)):
        raise ValueError(f"{len(bad)} of its points are not finite, the first being number {bad[0] + 1}")
    if (empty := empty | placeholders(points)).any():
        like = " ".join(f"{value:g}" for value in points[empty.argmax()])
        if empty.all():
            raise ValueError(f"it has no points, only rows such as {like}")
        tell_once(
            path,
            f"{empty.sum()} of its {len(rows)} rows, such as {like}, are left out as beams without a return.",
        )
    rows = rows[~empty].astype(np.float64)
    has_normals = rows.shape[1] >= 6 and np.allclose(np.linalg.norm(rows[:, 3:6], axis=1), 1, atol=0.02)
    return Surface(rows[:, :3], rows[:, 3:6] if has_normals else None)


def _ply_rows(path: Path, max_points: int) -> np.ndarray:
    return read_ply(read_whole(path, max_points))[0]


def _draco_rows(path: Path, max_points: int) -> np.ndarray:
    points = draco.decode(read_content(path), path)[0]
    require_at_most(len(points), max_points, "points")
    return points


def _array_rows(path: Path, max_points: int) -> np.ndarray:
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return read_array(path, max_points)
    with Archive(path, max_points) as arrays:
        names = [name for name in arrays if name.lower() in POINT_KEYS] or list(arrays)
        if len(names) != 1:
            raise ValueError(
                f"it is unclear which of its arrays ({some(arrays)}) has the points; name that one 'points'"
            )
        points, normals = arrays[names[0]], next((name for name in arrays if name.lower() == "normals"), None)
        return np.hstack([points[:, :3], arrays[normals]]) if normals else points


def _text_rows(path: Path, max_points: int) -> np.ndarray:
    content = read_content(path)
    require_at_most(content.count(b"\n") or content.count(b"\r"), max_points, "lines")
    return text_rows(text_of(content), partial(tell_once, path))
