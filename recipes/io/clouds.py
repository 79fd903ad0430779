"""Point clouds from any of the files that hold one."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from common.errors import UserError, needing, reading, require_at_most, some
from recipes.io import draco
from recipes.io.arrays import Archive, read_array
from recipes.io.mesh_files import MAX_VERTICES
from recipes.io.meshes import MESH_SUFFIXES, mesh_of, read_content, read_scene, read_whole, scene_of
from recipes.io.notices import tell_once
from recipes.io.placeholders import placeholders
from recipes.io.ply import read_ply
from recipes.io.raw_sweeps import binary_rows
from recipes.io.records import Cloud, Surface
from recipes.io.scans import read_e57, read_las, read_pcd
from recipes.io.tables import text_rows
from recipes.io.text import text_of

if TYPE_CHECKING:
    from trimesh import Trimesh

TEXT_SUFFIXES = (".xyz", ".csv", ".tsv", ".txt", ".pts")
SCAN_SUFFIXES = (".pcd", ".las", ".laz", ".e57")
GEOMETRY_SUFFIXES = (*MESH_SUFFIXES, *SCAN_SUFFIXES, *TEXT_SUFFIXES, ".npy", ".npz")
ROW_SUFFIXES = (".npy", ".npz", ".ply", ".bin", ".feather", *SCAN_SUFFIXES, ".drc", *TEXT_SUFFIXES)
POINT_KEYS = ("points", "point_cloud", "xyz", "vertices")


def read_geometry(path: Path) -> "Trimesh | Cloud":
    """A mesh if the file has faces, else a cloud, in the file's own units."""
    suffix = path.suffix.lower()
    if path.is_file() and suffix not in GEOMETRY_SUFFIXES:
        raise UserError(f"{path}: unknown kind of file. Meshes and clouds are read from {' '.join(GEOMETRY_SUFFIXES)}.")
    with reading(path, "a mesh or point cloud"):
        if suffix not in MESH_SUFFIXES:
            return _checked(path, _read(path, MAX_VERTICES))
        if suffix == ".ply":  # A scene would not keep a cloud's normals.
            cloud, polygons = read_ply(read_whole(path))
            faces = polygons.triangles(cloud.points)
            return mesh_of(scene_of(cloud.points, faces)) if len(faces) else _checked(path, cloud)
        scene = read_scene(path)
        if suffix in (".stl", ".glb") or any(len(getattr(part, "faces", ())) for part in scene.geometry.values()):
            return mesh_of(scene)
        points = np.vstack([np.empty((0, 3)), *(part.vertices for part in scene.geometry.values())])
        return _checked(path, Cloud(points))


def read_cloud(path: Path) -> Surface:
    """The points of a file; of a mesh, its vertices."""
    geometry = read_geometry(path)
    return geometry if isinstance(geometry, Surface) else Surface(np.asarray(geometry.vertices))


def read_rows(path: Path, max_points: int = MAX_VERTICES) -> np.ndarray:
    """[N, 3] the points of a cloud in the file's order, those that are not finite included. It may be a LiDAR sweep."""
    return read_sweep(path, max_points).points


def read_sweep(path: Path, max_points: int) -> Cloud:
    """The same with their times, if the file has them. Argoverse 2's are left out: its points are deskewed already."""
    require_sweep_file(path)
    with reading(path, "a point cloud"):
        if path.suffix.lower() == ".feather":
            return Cloud(points_of(feather_columns(path, ("x", "y", "z"), max_points)))
        cloud = _read(path, max_points)
        return Cloud(points_of(cloud.points), times=cloud.times)


def require_sweep_file(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"{path}: no such file. Expected a point cloud; check the path.")
    if path.suffix.lower() not in ROW_SUFFIXES:
        raise UserError(f"{path}: unknown kind of file. Clouds are read from {' '.join(ROW_SUFFIXES)}.")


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
    return Cloud.of_table(rows).points


def require_volume(path: Path, points: np.ndarray) -> None:
    """Refuse points that cannot outline a solid."""
    spread = np.linalg.svd(points - points.mean(axis=0), compute_uv=False)
    if len(points) < 4 or spread[2] <= 1e-5 * spread[0]:
        raise UserError(f"{path}: its {len(points)} points are flat: they lie in one plane. A solid needs depth.")


def _read(path: Path, max_points: int) -> Cloud:
    suffix = path.suffix.lower()
    readers = {".ply": _ply_points, ".pcd": read_pcd, ".las": read_las, ".laz": read_las, ".e57": read_e57}
    tables = {".bin": binary_rows, ".npy": _array_rows, ".npz": _array_rows, ".drc": _draco_rows}
    if suffix in readers:
        return readers[suffix](path, max_points)
    return Cloud.of_table(tables.get(suffix, _text_rows)(path, max_points))


def _checked(path: Path, cloud: Cloud) -> Cloud:
    """Without beams that had no return, in doubles, and with normals only if they have unit length."""
    points = points_of(cloud.points)
    empty = np.isnan(points).all(axis=1)
    if len(bad := np.flatnonzero(~np.isfinite(points).all(axis=1) & ~empty)):
        raise ValueError(f"{len(bad)} of its points are not finite, the first being number {bad[0] + 1}")
    if (empty := empty | placeholders(points)).any():
        like = " ".join(f"{value:g}" for value in points[empty.argmax()])
        if empty.all():
            raise ValueError(f"it has no points, only rows such as {like}")
        tell_once(
            path,
            f"{empty.sum()} of its {len(points)} rows, such as {like}, are left out as beams without a return.",
        )
    cloud = cloud[~empty]
    cloud.points = cloud.points.astype(np.float64)
    if cloud.normals is not None:
        are_unit = np.allclose(np.linalg.norm(cloud.normals, axis=1), 1, atol=0.02)
        cloud.normals = cloud.normals.astype(np.float64) if are_unit else None
    _refuse_degrees(path, cloud.points)
    return cloud


def _refuse_degrees(path: Path, points: np.ndarray) -> None:
    """A degree is some 100,000 metres, so a cloud with heights in metres would be a needle."""
    ends = np.array([(axis.min(), axis.max()) for axis in points.T])
    width = np.ptp(ends[:2], axis=1).max()
    height = np.ptp(ends[2])
    place = np.abs(ends[:2]).max()
    if 0 < width < min(2, height / 50, place / 10) and place <= 360:
        raise UserError(
            f"{path}: x and y span only {width:.2g} and z spans {height:.3g}, so they seem to be longitude and "
            "latitude in degrees. Project the cloud to metres first, such as to UTM with `pdal translate`."
        )


def _ply_points(path: Path, max_points: int) -> Cloud:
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
        points = arrays[names[0]]
        normals = next((name for name in arrays if name.lower() == "normals"), None)
        return np.hstack([points[:, :3], arrays[normals]]) if normals else points


def _text_rows(path: Path, max_points: int) -> np.ndarray:
    content = read_content(path)
    require_at_most(content.count(b"\n") or content.count(b"\r"), max_points, "lines")
    return text_rows(text_of(content), partial(tell_once, path))
