"""Point clouds from PLY, OBJ, text, NPY and NPZ files, and LiDAR sweeps."""

import csv
import io
import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from common.errors import UserError, needing, reading, some
from common.metrics import Surface
from recipes.data.meshes import MESH_SUFFIXES, mesh_of, read_content, read_scene, read_whole

if TYPE_CHECKING:
    from trimesh import Trimesh

TEXT_SUFFIXES = (".xyz", ".csv", ".tsv", ".txt", ".pts")
GEOMETRY_SUFFIXES = (*MESH_SUFFIXES, *TEXT_SUFFIXES, ".npy", ".npz")
ROW_SUFFIXES = (".npy", ".npz", ".ply", ".bin", ".feather", *TEXT_SUFFIXES)
POINT_KEYS = ("points", "point_cloud", "xyz", "vertices")
NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)


def read_geometry(path: Path) -> "Trimesh | Surface":
    """A mesh if the file has faces, else a cloud, in the file's own units."""
    suffix = path.suffix.lower()
    if path.is_file() and suffix not in GEOMETRY_SUFFIXES:
        raise UserError(f"{path}: unknown kind of file. Meshes and clouds are read from {' '.join(GEOMETRY_SUFFIXES)}.")
    with reading(path, "a mesh or point cloud"):
        if suffix in TEXT_SUFFIXES:
            return _checked(_text_rows(read_content(path).decode(errors="replace")))
        if suffix in (".npy", ".npz"):
            return _checked(_array_rows(path))
        scene = read_scene(path)
        if suffix not in (".ply", ".obj") or any(len(getattr(part, "faces", ())) for part in scene.geometry.values()):
            return mesh_of(scene)
        if suffix == ".ply":
            return _checked(_ply_rows(path))
        return _checked(np.vstack([np.empty((0, 3)), *(part.vertices for part in scene.geometry.values())]))


def read_cloud(path: Path) -> Surface:
    """The points of a file; of a mesh, its vertices."""
    geometry = read_geometry(path)
    return geometry if isinstance(geometry, Surface) else Surface(np.asarray(geometry.vertices))


def read_rows(path: Path) -> np.ndarray:
    """[N, 3] the points of a cloud in the file's order, those that are not finite included. It may be a LiDAR sweep."""
    suffix = path.suffix.lower()
    if path.is_file() and suffix not in ROW_SUFFIXES:
        raise UserError(f"{path}: unknown kind of file. Clouds are read from {' '.join(ROW_SUFFIXES)}.")
    with reading(path, "a point cloud"):
        if suffix == ".bin":
            return points_of(_binary_rows(path))
        if suffix == ".feather":
            return points_of(feather_columns(path, ("x", "y", "z")))
        if suffix in TEXT_SUFFIXES:
            return points_of(_text_rows(read_content(path).decode(errors="replace")))
        return points_of(_ply_rows(path) if suffix == ".ply" else _array_rows(path))


def feather_columns(path: Path, names: tuple[str, ...]) -> np.ndarray:
    with needing("feather", f"Reading {path}"):
        from pyarrow import feather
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


def _checked(rows: np.ndarray) -> Surface:
    """The first three columns are points. The next three are normals if they have unit length, unlike colours."""
    if len(bad := np.flatnonzero(~np.isfinite(points_of(rows)).all(axis=1))):
        raise ValueError(f"{len(bad)} of its points are not finite, the first being number {bad[0] + 1}")
    rows = rows.astype(np.float64)
    has_normals = rows.shape[1] >= 6 and np.allclose(np.linalg.norm(rows[:, 3:6], axis=1), 1, atol=0.02)
    return Surface(rows[:, :3], rows[:, 3:6] if has_normals else None)


def _ply_rows(path: Path) -> np.ndarray:
    from trimesh.exchange.ply import load_ply

    columns = load_ply(io.BytesIO(read_whole(path)), skip_materials=True)
    return np.hstack(
        [columns.get("vertices", []), *([columns["vertex_normals"]] if "vertex_normals" in columns else [])]
    )


def _binary_rows(path: Path) -> np.ndarray:
    """KITTI's x, y, z and reflectance in float32. nuScenes's `.pcd.bin` has the ring as well."""
    columns = 5 if path.name.lower().endswith(".pcd.bin") else 4
    rows = None if path.stat().st_size % (4 * columns) else np.fromfile(path, "<f4").reshape(-1, columns)
    if rows is None or (rows[:, 3] < 0).mean() > 0.01:  # With other columns, coordinates turn up as reflectance.
        raise ValueError("it is not rows of x, y, z and reflectance in float32, as KITTI has them")
    return rows


def _array_rows(path: Path) -> np.ndarray:
    content = np.load(io.BytesIO(read_content(path)))
    if isinstance(content, np.ndarray):
        return content
    names = [name for name in content if name.lower() in POINT_KEYS] or list(content)
    if len(names) != 1:
        raise ValueError(f"it is unclear which of its arrays ({some(content)}) has the points; name that one 'points'")
    points = content[names[0]]
    return np.hstack([points[:, :3], content["normals"]]) if "normals" in content else points


def _text_rows(text: str) -> np.ndarray:
    """Rows of numbers under any title. A header with x, y and z chooses the columns; else they are the first."""
    lines = [line.replace("\t", " ").strip() for line in text.splitlines() if line.strip(' \t,;"')]
    full = (line for line in reversed(lines) if line[0] != "#" and len(_numeric(line, _delimiter(line))) >= 3)
    if (last := next(full, None)) is None:
        raise ValueError("no line has three numbers; save it as UTF-8 text with x, y and z on each line")
    delimiter = _delimiter(last)
    first = next(k for k, line in enumerate(lines) if _numeric(line, delimiter)[:3] == _numeric(last, delimiter)[:3])
    header = [cell.lower() for cell in _cells(lines[first - 1].lstrip("#/ "), delimiter)] if first else []
    names = [re.sub(r"\s*[(\[].*", "", name) for name in header if name[:1] not in ("(", "[")]  # Less units.
    rows = [_cells(line, delimiter) for line in lines[first:] if line[0] != "#"]
    if odd := [row for row in rows if len(row) != len(rows[0])]:
        raise ValueError(f"the row '{delimiter.join(odd[0])[:80]}' has {len(odd[0])} values, not {len(rows[0])}")
    if {"x", "y", "z"} <= set(names):
        unnamed = len(rows[0]) - len(names) if delimiter == " " else 0  # Such as a leading index.
        columns = [names.index(name) + unnamed for name in ("x", "y", "z", "nx", "ny", "nz") if name in names]
    else:
        columns = list(range(6 if len(rows[0]) >= 6 else 3))
    return np.array([[float(row[column].replace(",", ".")) for column in columns] for row in rows])


def _delimiter(line: str) -> str:
    """Where semicolons or spaces part the numbers, a comma is a decimal mark."""
    return ";" if ";" in line else " " if re.search(r'\d"? +"?[-+.\d]', line) or "," not in line else ","


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _numeric(line: str, delimiter: str) -> list[int]:
    """The columns that hold numbers."""
    return [column for column, cell in enumerate(_cells(line, delimiter)) if NUMBER.fullmatch(cell)]
