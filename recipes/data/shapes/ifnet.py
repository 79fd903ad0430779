"""Shapes prepared as IF-Net and FS-SDF prepare them. They lie in [-0.5, 0.5]³, which serves as their own units."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import UserError, reading, require_at_most, some
from recipes.data.shapes.prepared import Shape
from recipes.data.splits import MAX_SPLIT_BYTES, name_inside
from recipes.io.arrays import Archive
from recipes.io.records import Surface
from recipes.models.geometry import Frame

SIGMAS = ("0.1", "0.01")
PARTS = ("train", "val", "test")
MAX_LIST_BYTES = 4 * MAX_SPLIT_BYTES
"""NumPy takes four bytes for a letter."""


@dataclass(frozen=True)
class IfNetShape(Shape):
    """`name` is `<class>/<shape>`, a folder under `folder`."""

    cloud_file: str = ""

    def file(self, kind: str) -> Path:
        return self.folder / self.name / kind

    def sources(self) -> list[Path]:
        return self._sample_files()[:1]

    def samples(self) -> tuple[np.ndarray, np.ndarray]:
        """[·, 4] rows of x, y, z and distance: those spread widely around the surface, and those close to it."""
        halves = []
        for path in self._sample_files():
            with reading(path, "FS-SDF's boundary samples"), Archive(path) as arrays:
                rows = np.column_stack([arrays["points"], arrays["occupancies"]]).astype(np.float32)
                halves.append(rows[np.isfinite(rows).all(axis=1)])
                if not len(halves[-1]) or rows.shape[1] != 4:
                    raise ValueError("it has no finite rows of x, y, z and distance")
        return halves[0], halves[1]

    def check(self) -> int:
        size = 0
        for path in self._sample_files():
            with reading(path, "FS-SDF's boundary samples"), Archive(path) as arrays:
                size += arrays.size_of("points")
        return size

    def frame(self) -> Frame:
        return Frame()

    def cloud(self) -> np.ndarray:
        """The stored input points; without them, points of the true mesh."""
        path = self.file(self.cloud_file)
        if not path.exists() and self.mesh:
            return super().cloud()
        with reading(path, "FS-SDF's input points for this number of voxels and points"), Archive(path) as arrays:
            if not np.isfinite(points := arrays["point_cloud"].astype(np.float32).reshape(-1, 3)).all():
                raise ValueError("a point is not finite")
            return points

    def surface(self) -> Surface | None:
        return super().surface() if self.mesh else None

    def _sample_files(self) -> list[Path]:
        return [self.file(f"boundary_{sigma}_samples_sdf.npz") for sigma in SIGMAS]


def is_ifnet(folder: Path | None) -> bool:
    return folder is not None and any((folder / name).is_file() for name in ("split.npz", "cat_splits.npz"))


def cloud_file(voxels: int, points: int, noise: float = 0.0) -> str:
    if noise:
        return f"noisy_voxelized_point_cloud_{voxels}res_{points}_std_{noise}points.npz"
    return f"voxelized_point_cloud_{voxels}res_{points}points.npz"


def read_parts(root: Path, category: str | None) -> list[list[str]]:
    """The names of the training, validation and test shapes."""
    path = root / ("split.npz" if category is None else "cat_splits.npz")
    with reading(path, "IF-Net's lists train, val and test"), Archive(path, max_bytes=MAX_LIST_BYTES) as arrays:
        if category is not None and category not in arrays:
            raise UserError(f"category: {path} has no {category!r}, only {some(arrays, 20)}.")
        lists = arrays if category is None else _pickled_lists(arrays, category)
        return [[name_inside(str(name)) for name in np.asarray(lists[part]).astype(str)] for part in PARTS]


def shapes_of(root: Path, names: list[str], cloud: str) -> list[Shape]:
    if absent := [name for name in names if not (root / "data" / name).is_dir()]:
        raise UserError(
            f"The split in {root} names {len(absent)} shapes that are not in its folder data: {some(absent)}."
        )
    meshes = [root / "data" / name / "isosurf_scaled.off" for name in names]
    return [
        IfNetShape(n, root / "data", mesh if mesh.is_file() else None, cloud)
        for n, mesh in zip(names, meshes, strict=True)
    ]


class _Pickled:
    """Stands in for NumPy's array, scalar and dtype. The real ones would take sizes and pointers on trust."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def values(self) -> list[Any]:
        dtype, content = (self.state[2], self.state[4]) if hasattr(self, "state") else self.arguments
        if isinstance(content, list):
            return content
        return np.frombuffer(content, dtype.state[1] + dtype.arguments[0]).tolist()


class _ArraysOnly(pickle.Unpickler):
    """Builds stand-ins for NumPy arrays and plain containers, and refuses everything else."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] != "numpy" or name not in ("ndarray", "dtype", "_reconstruct", "scalar"):
            raise ValueError(f"it holds {module}.{name}, which could run code and is not loaded")
        return _Pickled


def _pickled_lists(arrays: Archive, category: str) -> dict[str, Any]:
    require_at_most(arrays.size_of(category), MAX_LIST_BYTES, "bytes in one array")
    assert arrays.zip
    with arrays.zip.open(f"{category}.npy") as file:
        np.lib.format.read_magic(file)
        np.lib.format.read_array_header_1_0(file)
        (content,) = _ArraysOnly(file).load().values()
    lists = {part: x.values() if isinstance(x := content[part], _Pickled) else x for part in PARTS}
    return {part: [x.values()[0] if isinstance(x, _Pickled) else x for x in names] for part, names in lists.items()}
