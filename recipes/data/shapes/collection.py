"""From a spec's `data` to lists of prepared shapes."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt

from common.console import log, progress
from common.errors import UserError, some
from common.files import names_a_file, visible_files
from common.ownership import written_elsewhere
from common.spec import Location, RunSpec
from common.workers import cores_per_process
from recipes.data.held_out import moments_of
from recipes.data.shapes.alignment import ALIGNMENT_FILE, rotation_of_mesh
from recipes.data.shapes.prepared import Shape, start_worker, was_prepared_by_us
from recipes.data.splits import MeshFolder, read_split, seeded_share
from recipes.io.meshes import MESH_SUFFIXES, read_mesh
from recipes.models.scans.alignment import Alignment
from recipes.synthetic.toy_shapes import write_toy_shapes

UNFINISHED = ".unfinished"


class ShapeSpec(RunSpec):
    """The keys of a recipe that learns from meshes."""

    data: Location | None = None
    """A folder of meshes, flat or nested, or a prepared one with SdfSamples. Nothing is written into it."""
    train_split: Location | None = None
    """A file of training shapes, {dataset: {class: [id, …]}}. By default, all that are not held out."""
    test_split: Location | None = None
    """A file of held-out shapes. By default, a seeded share."""
    val_split: Location | None = None
    """A file of validation shapes, which choose the best checkpoint. By default, a share of the training ones."""
    val_share: float = Field(default=0.0, ge=0, lt=1)
    """The share of the training shapes that choose the best checkpoint, if there is no val_split."""
    test_share: float = Field(default=0.15, ge=0, lt=1)
    """The share held out for the test when there is no test_split."""
    split_seed: NonNegativeInt = 0
    """Seed of the held-out shares. It is separate from `seed`, so that runs with different seeds can be compared."""
    true_meshes: Location | None = None
    """The meshes that prepared data was made from, for scores that its own files do not allow."""
    prepared_samples: int = Field(default=500_000, ge=100, le=20_000_000)
    """Signed distances that `prepare` stores for each mesh."""
    align: bool = False
    """The meshes have arbitrary orientations, and `prepare` rotates them into a common one."""
    generated_shapes: NonNegativeInt = 0
    """Without `data`, learn from this many generated shapes."""
    memory_gb: NonNegativeFloat | None = None
    """Samples are held in memory if they take no more than this, and are otherwise read from disk at each step.
    By default 2, or on a GPU a third of its free memory."""


class ShapeSet:
    """The training and held-out shapes of a spec. Making it checks the folder and the splits, and prepares nothing."""

    def __init__(
        self, spec: ShapeSpec, cache: Path, output: Path | None = None, trained_with: Sequence[dict[str, Any]] = ()
    ) -> None:
        """
        Args:
            cache: the folder that keeps generated meshes, and prepared files unless there is an `output` for those.
            trained_with: the settings that the weights in use have learnt with, if there are any.
        """
        self.spec = spec
        self.data = _data_folder(spec, cache)
        if output:
            names_a_file(output, ())
        output = output and output.resolve()
        self.is_raw = output == self.data or not (self.data / "SdfSamples").is_dir()
        self.folder = (output or cache.resolve() / "prepared") if self.is_raw else self.data
        if not self.is_raw and (self.data / UNFINISHED).exists():
            raise UserError(f"{self.data} is only partly prepared. Run the same prepare command again to finish it.")
        self.alignment_file = self.folder / ALIGNMENT_FILE
        if spec.align and not self.is_raw and not self.alignment_file.exists():
            raise UserError(f"align: {self.data} was prepared without it. Set `data` to the meshes, or unset align.")
        if not (spec.align or self.is_raw or trained_with) and self.alignment_file.exists():
            raise UserError(f"{self.data} was prepared with align. Set align=true here too, so that inputs are turned.")
        meshes = self.data if self.is_raw else spec.true_meshes
        if meshes and not meshes.is_dir():
            if not any(settings.get("true_meshes") == str(meshes) for settings in trained_with):
                raise UserError(f"true_meshes: there is no folder {meshes}. Check the path, or set it to null.")
            log.info(f"true_meshes: {meshes} is no longer there. Scoring goes on without it.")
        self._meshes = MeshFolder(meshes) if meshes else None
        if self.is_raw and not (self._meshes and self._meshes.files):
            raise UserError(
                f"{self.data} has neither meshes ({' '.join(MESH_SUFFIXES)}) nor a folder SdfSamples. Check `data`."
            )
        self.train, self.test = self._split(self.listed(spec.train_split), self.listed(spec.test_split))

    def listed(self, split: Path | None) -> list[Shape] | None:
        """The shapes that a split file names, all of which must be there."""
        if split is None:
            return None
        shapes = [self._shape(name) for name in read_split(split)]
        absent = [s.name for s in shapes if not (s.mesh if self.is_raw else s.file("SdfSamples").is_file())]
        if absent:
            raise UserError(
                f"{split} names {len(absent)} of {len(shapes)} shapes that are not in "
                f"{self.data if self.is_raw else self.data / 'SdfSamples'}: {some(absent)}. "
                "Check `data`, or take them out of the split."
            )
        return shapes

    def _shape(self, name: str) -> Shape:
        return Shape(name, self.folder, self._meshes.find(name) if self._meshes else None)

    def _everything(self) -> list[Shape]:
        if self.is_raw and self._meshes:
            return [Shape(name, self.folder, mesh) for name, mesh in self._meshes.named.items()]
        root = self.data / "SdfSamples"
        names = sorted(path.relative_to(root).with_suffix("").as_posix() for path in visible_files(root, (".npz",)))
        if not names or any(name.count("/") < 2 for name in names):
            raise UserError(f"{root} should hold files at <dataset>/<class>/<id>.npz. Check `data`.")
        return [self._shape(name) for name in names]

    def _split(self, train: list[Shape] | None, test: list[Shape] | None) -> tuple[list[Shape], list[Shape]]:
        spec = self.spec
        if train is None or test is None:
            listed = {shape.mesh or shape.name for shape in train or test or []}
            rest = {shape.name: shape for shape in self._everything() if (shape.mesh or shape.name) not in listed}
            if test is None:
                count = max(1, round(spec.test_share * len(train or rest))) if spec.test_share else 0
                count = count if train else min(count, len(rest) - 1)
                test = [rest.pop(name) for name in seeded_share(list(rest), count, spec.split_seed)]
            train = list(rest.values()) if train is None else train
        return train, test

    def require_training_shapes(self) -> None:
        """Scoring needs none."""
        if not self.train:
            raise UserError(f"No shape of {self.data} is left to train on. Check train_split and test_split.")


def signature_of_shape(shape: Shape) -> list[float]:
    with suppress(UserError):  # Preparing it will say what is wrong.
        if shape.mesh:
            return _moments_of_surface(np.asarray(read_mesh(shape.mesh).triangles))
        if solid := shape.solid():
            return _moments_of_surface(solid.vertices[np.vstack([solid.boundary, solid.sheets])])
    return []


def _moments_of_surface(triangles: np.ndarray) -> list[float]:
    """For [F, 3, 3] corners. The middles of the edges integrate a quadratic exactly."""
    areas = np.linalg.norm(np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0]), axis=1)
    middles = (triangles + np.roll(triangles, 1, axis=1)) / 2
    return moments_of(middles.reshape(-1, 3), areas.repeat(3)) if areas.any() else []


def shapes_of_codes(spec: ShapeSpec, cache: Path, note: dict[str, Any] | None, count: int) -> list[Shape]:
    """The shapes behind a checkpoint's codes, as far as its `note` or the split tells, else numbered ones."""
    names = note["train"] if note else []
    if not names and spec.train_split and spec.train_split.is_file():
        names = read_split(spec.train_split)
    folders = [cache / "prepared", spec.data, note and Path(note["folder"])]
    folder = next((path for path in folders if path and (path / "NormalizationParameters").is_dir()), None)
    if len(names) != count:
        names = [f"shape-{index:0{len(str(count))}}" for index in range(count)]
    if folder is None:
        log.info("The training shapes' positions and scales are unknown, so the meshes are in the unit sphere.")
    return [Shape(name, folder or cache) for name in names]


def example_file(shapes: list[Shape]) -> Path | None:
    """A file to suggest for `predict`."""
    files = (path for shape in shapes for path in (shape.mesh, shape.file("SurfaceSamples")) if path)
    return next((path for path in files if path.is_file()), None)


def generate_if_asked(spec: ShapeSpec, cache: Path) -> None:
    """Before a `ShapeSet` is made."""
    if spec.data is None and spec.generated_shapes:
        write_toy_shapes(_generated_folder(spec, cache), spec.generated_shapes)


def _generated_folder(spec: ShapeSpec, cache: Path) -> Path:
    return cache.resolve() / f"generated-{spec.generated_shapes}"


def _data_folder(spec: ShapeSpec, cache: Path) -> Path:
    if spec.data is None and spec.generated_shapes:
        return _generated_folder(spec, cache)
    if spec.data is None:
        raise UserError("`data` is not set. Name a folder of meshes with --set data=DIR, or try --spec demo.")
    if not spec.data.is_dir():
        raise UserError(f"data: there is no folder {spec.data}. Name a folder of meshes with --set data=DIR.")
    return spec.data


def prepare_missing(
    shapes: Sequence[Shape], num_samples: int, alignment: Alignment | None, show: bool
) -> dict[str, str]:
    """Make the files that these shapes lack, on this process's cores. Returns the problem of each unusable mesh."""
    shapes = [shape for shape in shapes if not shape.is_prepared(num_samples, alignment.stamp if alignment else 0)]
    if not shapes:
        return {}
    from joblib import Parallel, delayed

    turns: list[tuple[np.ndarray, int] | tuple[()]] = [()] * len(shapes)
    workers = min(cores_per_process(), len(shapes))
    setup = os.getpid(), cores_per_process() // workers
    unusable: dict[str, str] = {}
    with written_elsewhere([shape.files() for shape in shapes], was_prepared_by_us):
        if alignment:
            with progress("Turning", len(shapes), show=show) as advance:
                for index, shape in enumerate(shapes):
                    assert shape.mesh
                    turns[index] = rotation_of_mesh(alignment, shape.mesh), alignment.stamp
                    advance(shape.name)
        jobs = (delayed(shape.prepare)(num_samples, *turn) for shape, turn in zip(shapes, turns, strict=True))
        pool = Parallel(workers, return_as="generator", batch_size=1, initializer=start_worker, initargs=setup)
        with progress("Preparing", len(shapes), show=show) as advance:
            for shape, problem in zip(shapes, pool(jobs), strict=True):
                unusable |= {shape.name: problem} if problem else {}
                advance(shape.name)
    return unusable
