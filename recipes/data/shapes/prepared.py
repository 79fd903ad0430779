"""One shape in DeepSDF's prepared layout: making its files from a mesh, and reading them.

Worker processes import this module, so it does without torch.
"""

import os
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.errors import UserError, reading
from common.files import atomic
from common.workers import end_with_parent
from recipes.io.arrays import Archive
from recipes.io.clouds import read_cloud
from recipes.io.meshes import read_mesh
from recipes.io.ply import write_ply
from recipes.io.records import Surface
from recipes.models.geometry import Frame, sample_surface
from recipes.models.solids import Solid

SURFACE_POINTS = 30_000
NEAR_SHARE = 0.94
NOISE_VARIANCES = (0.005, 0.0005)


@dataclass(frozen=True)
class Shape:
    name: str
    """`<dataset>/<class>/<id>`, as in a split file."""
    folder: Path
    """The folder that has, or will have, `SdfSamples`."""
    mesh: Path | None = None
    """The true mesh, if it is at hand."""

    def file(self, kind: str) -> Path:
        return self.folder / kind / f"{self.name}.{'ply' if kind == 'SurfaceSamples' else 'npz'}"

    def files(self) -> list[Path]:
        """Those that `prepare` writes. The first vouches for the others."""
        return [self.file(kind) for kind in ("NormalizationParameters", "SdfSamples", "Solids", "SurfaceSamples")]

    def sources(self) -> list[Path]:
        """The files by which it is known again."""
        return [self.mesh] if self.mesh else [self.file("SdfSamples")]

    def samples(self) -> tuple[np.ndarray, np.ndarray]:
        return read_samples(self.file("SdfSamples"))

    def check(self) -> int:
        """Refuse a missing or truncated sample file without reading all of it. Returns the samples' size in bytes."""
        path = self.file("SdfSamples")
        with reading(path, "a sample file with the arrays pos and neg"), Archive(path) as arrays:
            return sum(arrays.size_of(name) for name in ("pos", "neg"))

    def frame(self) -> Frame | None:
        """From the mesh's own units to the unit sphere; None if nothing says how."""
        path = self.file("NormalizationParameters")
        if not path.exists():
            return Frame.around(read_mesh(self.mesh).vertices) if self.mesh else None
        with reading(path, "normalisation parameters"), Archive(path) as arrays:
            rotation = arrays["rotation"].astype(np.float64).reshape(3, 3) if "rotation" in arrays else None
            return Frame(arrays["offset"].astype(np.float64).reshape(3), float(arrays["scale"].item()), rotation)

    def solid(self) -> Solid | None:
        """The true shape in the unit sphere; None if only samples of it are left."""
        if (path := self.file("Solids")).exists():
            with reading(path, "a prepared solid"), Archive(path) as arrays:
                return Solid(**arrays)
        if self.mesh is None:
            return None
        mesh = read_mesh(self.mesh)
        frame = self.frame() or Frame()
        with reading(self.mesh, "a mesh"):
            return Solid.of_any_mesh(frame.normalize(mesh.vertices), mesh.faces)

    def surface(self) -> Surface | None:
        """Points on the true surface, in the unit sphere; None if there is neither a file of them nor a mesh."""
        if (path := self.file("SurfaceSamples")).exists() and (frame := self.frame()):
            cloud = read_cloud(path)
            return Surface(frame.normalize(cloud.points), None if cloud.normals is None else frame.turn(cloud.normals))
        solid = self.solid()
        return solid.surface(SURFACE_POINTS, np.random.default_rng(0)) if solid else None

    def cloud(self) -> np.ndarray:
        """[·, 3] points of `surface`, in random order."""
        if (surface := self.surface()) is None:
            raise UserError(
                f"{self.name} has no surface points: there is no {self.file('SurfaceSamples')} with its "
                "NormalizationParameters. Set true_meshes to the meshes, or `data` to them."
            )
        return np.random.default_rng(0).permutation(surface.points)

    def is_prepared(self, num_samples: int, alignment: int = 0) -> bool:
        """Whether all its files were made, from the mesh as it is now and by the `alignment` of that stamp."""
        try:
            with Archive(self.file("NormalizationParameters")) as arrays:
                current = arrays["source"].tolist() == self._source(num_samples, alignment)
            self.check()
            Archive(self.file("Solids")).close()
        except Exception:  # Whatever is wrong with it, it is made again.
            return False
        surface = self.file("SurfaceSamples")
        return current and surface.exists() and surface.stat().st_size > SURFACE_POINTS * 6 * 8

    def prepare(self, num_samples: int, rotation: np.ndarray | None = None, alignment: int = 0) -> str | None:
        """Write its files. Returns what is wrong with the mesh, if it is unusable."""
        assert self.mesh
        random = np.random.default_rng(zlib.crc32(self.name.rpartition("/")[2].encode(errors="replace")))
        try:
            mesh = read_mesh(self.mesh)
            source = self._source(num_samples, alignment)
            with reading(self.mesh, "a mesh"):
                frame = Frame.around(mesh.vertices, rotation)
                solid = Solid.of_any_mesh(frame.normalize(mesh.vertices), mesh.faces)
                rows = draw_samples(solid, num_samples, random)
                surface = solid.surface(SURFACE_POINTS, random)
        except UserError as error:
            return str(error)
        parameters = {"offset": frame.offset, "scale": [frame.scale]} | (
            {} if rotation is None else {"rotation": rotation}
        )
        self._save("NormalizationParameters", **parameters, source=[])  # Under way.
        self._save("SdfSamples", pos=rows[rows[:, 3] >= 0], neg=rows[rows[:, 3] < 0])
        self._save("Solids", vertices=solid.vertices, shell=solid.shell, boundary=solid.boundary, sheets=solid.sheets)
        normals = surface.normals if rotation is None else surface.normals @ rotation
        write_ply(self.file("SurfaceSamples"), frame.restore(surface.points), normals=normals)
        self._save("NormalizationParameters", **parameters, source=source)
        return None

    def _source(self, num_samples: int, alignment: int) -> list[int]:
        assert self.mesh
        return [self.mesh.stat().st_size, self.mesh.stat().st_mtime_ns, num_samples, *filter(None, [alignment])]

    def _save(self, kind: str, **arrays: object) -> None:
        with atomic(self.file(kind)) as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]


def was_prepared_by_us(parameters: Path) -> bool:
    """DeepSDF's own files of normalisation parameters do not have `source`."""
    with suppress(Exception), Archive(parameters) as arrays:
        return "source" in arrays
    return False


def draw_samples(solid: Solid, count: int, random: np.random.Generator) -> np.ndarray:
    """[count, 4] rows of x, y, z and signed distance, in random order: most near the surface, the rest anywhere."""
    num_anchors = int(count * NEAR_SHARE) // len(NOISE_VARIANCES)
    anchors = sample_surface(solid.vertices, np.vstack([solid.boundary, solid.sheets]), num_anchors, random).points
    near = [anchors + random.normal(0, variance**0.5, anchors.shape) for variance in NOISE_VARIANCES]
    points = np.vstack([*near, random.uniform(-1, 1, (count - len(near) * num_anchors, 3))]).astype(np.float32)
    order = np.lexsort((16 * points).astype(np.int8).T)
    sdf = np.empty(count, np.float32)
    sdf[order] = solid.signed_distance(points[order])  # Neighbours in turn take the same way through libigl's trees.
    rows = np.column_stack([points, sdf])
    return rows[random.permutation(count)]  # The original reads runs of rows as if they were random draws.


def read_samples(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """[·, 4] finite rows outside and inside the shape. If one kind is absent, the other stands in for it."""
    with reading(path, "a sample file with the arrays pos and neg"), Archive(path) as arrays:
        halves = []
        for rows in (arrays["pos"], arrays["neg"]):
            if rows.size and (rows.ndim != 2 or rows.shape[1] != 4):
                raise ValueError(f"an array has shape {list(rows.shape)}, not rows of x, y, z and distance")
            rows = rows.astype(np.float32, copy=False).reshape(-1, 4)
            halves.append(rows if np.isfinite(rows).all() else rows[np.isfinite(rows).all(axis=1)])
        outside, inside = halves
        if not (len(outside) or len(inside)):
            raise ValueError("it has no finite samples")
        return (outside if len(outside) else inside), (inside if len(inside) else outside)


def start_worker(parent_id: int, threads: int) -> None:
    """Give libigl its share of the cores, and end with the parent even if that is killed."""
    os.environ["IGL_NUM_THREADS"] = str(threads)
    end_with_parent(parent_id)
