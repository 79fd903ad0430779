"""Shapes prepared as IF-Net and FS-SDF prepare them. They lie in [-0.5, 0.5]³, which serves as their own units."""

import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import UserError, reading, some
from common.metrics import Surface
from recipes.data.meshes import Frame
from recipes.data.prepared import Shape

SIGMAS = ("0.1", "0.01")
PARTS = ("train", "val", "test")


@dataclass(frozen=True)
class IfNetShape(Shape):
    """`name` is `<class>/<shape>`, a folder under `folder`."""

    cloud_file: str = ""

    def file(self, kind: str) -> Path:
        return self.folder / self.name / kind

    def samples(self) -> tuple[np.ndarray, np.ndarray]:
        """[·, 4] rows of x, y, z and distance: those spread widely around the surface, and those close to it."""
        halves = []
        for path in self._sample_files():
            with reading(path, "FS-SDF's boundary samples"), np.load(path) as arrays:
                rows = np.column_stack([arrays["points"], arrays["occupancies"]]).astype(np.float32)
                halves.append(rows[np.isfinite(rows).all(axis=1)])
                if not len(halves[-1]) or rows.shape[1] != 4:
                    raise ValueError("it has no finite rows of x, y, z and distance")
        return halves[0], halves[1]

    def check(self) -> int:
        size = 0
        for path in self._sample_files():
            with reading(path, "FS-SDF's boundary samples"), np.load(path) as arrays:
                size += arrays.zip.getinfo("points.npy").file_size
        return size

    def frame(self) -> Frame:
        return Frame()

    def cloud(self) -> np.ndarray:
        """The stored input points; without them, points of the true mesh."""
        path = self.file(self.cloud_file)
        if not path.exists() and self.mesh:
            return super().cloud()
        with reading(path, "FS-SDF's input points for this number of voxels and points"), np.load(path) as arrays:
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
    with reading(path, "IF-Net's lists train, val and test"), np.load(path) as arrays:
        if category is not None and category not in arrays:
            raise UserError(f"category: {path} has no {category!r}, only {some(arrays, 20)}.")
        lists = arrays if category is None else _pickled_lists(arrays.zip, category)
        parts = [
            [str(name).replace("\\", "/").strip("/") for name in np.asarray(lists[part]).astype(str)] for part in PARTS
        ]
        if outside := [name for part in parts for name in part if ".." in name.split("/") or ":" in name]:
            raise ValueError(f"{outside[0]!r} is not a name of something inside the data folder")
    return parts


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


class _ArraysOnly(pickle.Unpickler):
    """Builds NumPy arrays and plain containers, and refuses everything else."""

    def find_class(self, module: str, name: str) -> Any:
        builders = {"ndarray": np.ndarray, "dtype": np.dtype}
        builders |= {"_reconstruct": np.empty(0).__reduce__()[0], "scalar": np.float64(0).__reduce__()[0]}  # type: ignore[dict-item]
        if module.partition(".")[0] != "numpy" or name not in builders:
            raise ValueError(f"it holds {module}.{name}, which could run code and is not loaded")
        return builders[name]


def _pickled_lists(archive: zipfile.ZipFile, category: str) -> dict[str, Any]:
    with archive.open(f"{category}.npy") as file:
        np.lib.format.read_magic(file)
        np.lib.format.read_array_header_1_0(file)
        return _ArraysOnly(file).load().item()
