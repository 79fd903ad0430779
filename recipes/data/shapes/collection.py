"""From a spec's `data` to lists of prepared shapes."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from pydantic import Field, NonNegativeFloat, NonNegativeInt

from common.checkpoints import read_state
from common.console import log, progress
from common.devices import cores_per_process
from common.errors import UserError, some
from common.files import visible_files, write_bytes, write_json
from common.run import Run
from common.spec import Location, RunSpec
from recipes.data.meshes import MESH_SUFFIXES
from recipes.data.shapes.prepared import Shape, start_worker
from recipes.data.splits import MeshFolder, as_split, read_split, seeded_share
from recipes.data.shapes.toy_shapes import write_toy_shapes

UNFINISHED = ".unfinished"


class ShapeSpec(RunSpec):
    """The keys of a recipe that learns from meshes."""

    data: Location | None = None
    """A folder of meshes, flat or nested, or a prepared one with SdfSamples. Nothing is written into it."""
    train_split: Location | None = None
    """A file of training shapes, {dataset: {class: [id, …]}}. By default, all that are not held out."""
    test_split: Location | None = None
    """A file of held-out shapes. By default, a seeded share."""
    test_share: float = Field(default=0.15, ge=0, lt=1)
    """The share held out when there is no test_split."""
    split_seed: NonNegativeInt = 0
    """Decides that share. It is apart from `seed` so that runs with different seeds can be compared."""
    true_meshes: Location | None = None
    """The meshes that prepared data was made from, for scores that its own files do not allow."""
    prepared_samples: int = Field(default=500_000, ge=100, le=20_000_000)
    """Signed distances that `prepare` stores for each mesh."""
    generated_shapes: NonNegativeInt = 0
    """Without `data`, learn from this many generated shapes."""
    memory_gb: NonNegativeFloat | None = None
    """Samples are held in memory if they take no more than this, and are otherwise read from disk at each step.
    By default 2, or on a GPU a third of its free memory."""


class Shapes:
    """A run's training and held-out shapes. Making it checks the folder and the splits, and prepares nothing."""

    def __init__(self, run: Run) -> None:
        spec: ShapeSpec = run.spec
        self.run, self.data = run, _data_folder(run)
        output = run.args.output.resolve() if run.args.command == "prepare" and run.args.output else None
        self.is_raw = output == self.data or not (self.data / "SdfSamples").is_dir()
        self.folder = (output or _cache(run)) if self.is_raw else self.data
        if not self.is_raw and (self.data / UNFINISHED).exists():
            raise UserError(f"{self.data} is only partly prepared. Run the same prepare command again to finish it.")
        meshes = self.data if self.is_raw else spec.true_meshes
        if meshes and not meshes.is_dir():
            log.warning(f"true_meshes: there is no folder {meshes}. Scoring goes on without it.")
        self._meshes = MeshFolder(meshes) if meshes else None
        if self.is_raw and not (self._meshes and self._meshes.files):
            raise UserError(
                f"{self.data} has neither meshes ({' '.join(MESH_SUFFIXES)}) nor a folder SdfSamples. Check `data`."
            )
        self.train, self.test = self._split(self.listed(spec.train_split), self.listed(spec.test_split))

    def prepare(self, shapes: list[Shape]) -> list[Shape]:
        """Make the files that these shapes lack, on all cores and processes. Returns the usable shapes."""
        if not self.is_raw:
            return shapes
        run, num_samples = self.run, self.run.spec.prepared_samples
        own = [shape for shape in run.share(list(dict.fromkeys(shapes))) if not shape.is_prepared(num_samples)]
        unusable = dict(gather_object(_prepare_all(own, num_samples, run.is_main)))
        for problem in unusable.values():
            log.warning(f"Skipping {problem}")
        usable = [shape for shape in shapes if shape.name not in unusable]
        if shapes and not usable:
            raise UserError(f"None of {some(shape.mesh for shape in shapes)} is a usable mesh. Check `data`.")
        return usable

    def for_training(self, note: dict[str, Any] | None = None) -> tuple[list[Shape], list[Shape]]:
        """The usable training and held-out shapes. They must be those of a checkpoint's `note`, if given."""
        usable = set(self.prepare(self.train + self.test))
        train, test = ([shape for shape in shapes if shape in usable] for shapes in (self.train, self.test))
        if not train:
            raise UserError(f"No training shape of {self.data} is usable. Check `data`.")
        for shape in test:
            shape.check()
        names = [shape.name for shape in train]
        if note and note["train"] != names:
            differing = sorted(set(note["train"]) ^ set(names))
            raise UserError(
                f"The checkpoint has codes for other training shapes than `data` and train_split now give "
                f"({some(differing) if differing else 'the order differs'}). Put that back, or start another --run "
                "with init_from."
            )
        return train, test

    def note(self, train: list[Shape], test: list[Shape]) -> dict[str, Any]:
        """For a checkpoint to say which shapes its codes belong to."""
        return {"folder": str(self.folder), "train": [s.name for s in train], "test": [s.name for s in test]}

    def for_evaluation(self) -> list[Shape]:
        if not self.test:
            raise UserError("No shape is held out, so there is nothing to score. Set test_split or test_share.")
        test = self.prepare(self.test)
        for shape in test:
            shape.check()
        return test

    @staticmethod
    def trained_on(run: Run, note: dict[str, Any] | None, count: int) -> list[Shape]:
        """The shapes behind a checkpoint's codes, as far as its `note` or the split tells, else numbered ones."""
        spec: ShapeSpec = run.spec
        names = note["train"] if note else []
        if not names and spec.train_split and spec.train_split.is_file():
            names = read_split(spec.train_split)
        folders = [run.folder / "prepared", spec.data, note and Path(note["folder"])]
        folder = next((path for path in folders if path and (path / "NormalizationParameters").is_dir()), None)
        if len(names) != count:
            names = [f"shape-{index:0{len(str(count))}}" for index in range(count)]
        if folder is None:
            log.info("The training shapes' own positions and scales are not at hand: meshes are in the unit sphere.")
        return [Shape(name, folder or run.folder) for name in names]

    def prepare_everything(self) -> None:
        """The `prepare` command. It also writes the split that it used."""
        if self.is_raw and self.run.is_main:
            write_bytes(self.folder / UNFINISHED, b"")
        usable = set(self.prepare(self.train + self.test))
        if self.is_raw and self.run.is_main:
            (self.folder / UNFINISHED).unlink()
            for part, shapes in (("train", self.train), ("test", self.test)):
                write_json(self.folder / "splits" / f"{part}.json", as_split([s.name for s in shapes if s in usable]))
        log.info(f"{len(usable)} shapes are ready in {self.folder}.")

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
        spec: ShapeSpec = self.run.spec
        if train is None or test is None:
            listed = {shape.mesh or shape.name for shape in train or test or []}
            rest = {shape.name: shape for shape in self._everything() if (shape.mesh or shape.name) not in listed}
            if test is None:
                count = max(1, round(spec.test_share * len(train or rest))) if spec.test_share else 0
                count = count if train else min(count, len(rest) - 1)
                test = [rest.pop(name) for name in seeded_share(list(rest), count, spec.split_seed)]
            train = list(rest.values()) if train is None else train
        if not train:
            raise UserError(f"No shape of {self.data} is left to train on. Check train_split and test_split.")
        if both := {shape.name for shape in train} & {shape.name for shape in test}:
            log.warning(f"{len(both)} held-out shapes are also trained on: {some(sorted(both), 3)}.")
        return train, test


def warn_of_leaks(test: list[Shape], note: dict[str, Any] | None) -> None:
    """`note` is a checkpoint's. Ids are compared, since a shape's full name depends on whether a split gave it."""
    trained = {name.rpartition("/")[2] for name in (note or {}).get("train", [])}
    held_out = set((note or {}).get("test", []))
    if leaks := [s.name for s in test if s.name.rpartition("/")[2] in trained and s.name not in held_out]:
        log.warning(f"The checkpoint was trained on {some(leaks, 3)}, so these scores are not of unseen shapes.")


def example_input(shapes: list[Shape]) -> Path:
    """A file to suggest for `predict`."""
    files = [path for shape in shapes[:1] for path in (shape.mesh, shape.file("SurfaceSamples")) if path]
    return next((path for path in files if path.is_file()), Path("YOUR_CLOUD.ply"))


def _cache(run: Run) -> Path:
    """Where a run keeps prepared files. Scoring on other data must not replace those of its own shapes."""
    latest = run.shelf.steps()[-1:] if run.args.command == "evaluate" else []
    with suppress(UserError):
        if latest and read_state(run.shelf.path(latest[0]))["spec"]["data"] != run.spec.model_dump(mode="json")["data"]:
            return run.folder.resolve() / "prepared-other"
    return run.folder.resolve() / "prepared"


def _data_folder(run: Run) -> Path:
    spec: ShapeSpec = run.spec
    if spec.data is None and spec.generated_shapes:
        folder = run.folder.resolve() / f"generated-{spec.generated_shapes}"
        if run.is_main:
            write_toy_shapes(folder, spec.generated_shapes)
        run.accelerator.wait_for_everyone()
        return folder
    if spec.data is None:
        raise UserError("`data` is not set. Name a folder of meshes with --set data=DIR, or try --spec demo.")
    if not spec.data.is_dir():
        raise UserError(f"data: there is no folder {spec.data}. Name a folder of meshes with --set data=DIR.")
    return spec.data


def _prepare_all(shapes: Sequence[Shape], num_samples: int, show: bool) -> list[tuple[str, str]]:
    """Returns the name and the problem of each unusable mesh."""
    if not shapes:
        return []
    from joblib import Parallel, delayed

    workers = min(cores_per_process(), len(shapes))
    setup = os.getpid(), cores_per_process() // workers
    pool = Parallel(workers, return_as="generator", batch_size=1, initializer=start_worker, initargs=setup)
    unusable = []
    with progress("Preparing", len(shapes), show=show) as advance:
        for shape, problem in zip(shapes, pool(delayed(shape.prepare)(num_samples) for shape in shapes), strict=True):
            unusable += [(shape.name, problem)] if problem else []
            advance(shape.name)
    return unusable
