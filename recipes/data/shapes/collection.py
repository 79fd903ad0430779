"""From a spec's `data` to lists of prepared shapes."""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from accelerate import PartialState
from accelerate.utils import gather_object
from pydantic import Field, NonNegativeFloat, NonNegativeInt

from common.checkpoints import Checkpoint
from common.console import log, progress
from common.devices import cores_per_process
from common.errors import FailedChecks, UserError, some
from common.files import names_a_file, visible_files, write_json
from common.fingerprints import fingerprint
from common.ownership import require_writable, written_elsewhere
from common.spec import Location, RunSpec
from recipes.data.held_out import UNKNOWN, Record, Split, Splitter, moments_of
from recipes.data.shapes.alignment import ALIGNMENT_FILE, Alignment
from recipes.data.shapes.prepared import Shape, start_worker, was_prepared_by_us
from recipes.data.splits import MeshFolder, as_split, read_split, seeded_share
from recipes.io.meshes import MESH_SUFFIXES, read_mesh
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
    """That share."""
    test_share: float = Field(default=0.15, ge=0, lt=1)
    """The share held out for the test when there is no test_split."""
    split_seed: NonNegativeInt = 0
    """Decides that share. It is apart from `seed` so that runs with different seeds can be compared."""
    true_meshes: Location | None = None
    """The meshes that prepared data was made from, for scores that its own files do not allow."""
    prepared_samples: int = Field(default=500_000, ge=100, le=20_000_000)
    """Signed distances that `prepare` stores for each mesh."""
    align: bool = False
    """The meshes are turned any way, and `prepare` turns them alike."""
    generated_shapes: NonNegativeInt = 0
    """Without `data`, learn from this many generated shapes."""
    memory_gb: NonNegativeFloat | None = None
    """Samples are held in memory if they take no more than this, and are otherwise read from disk at each step.
    By default 2, or on a GPU a third of its free memory."""

    def prepare_to_share(self, checkpoint: Checkpoint) -> None:
        checkpoint.state.pop("shapes", None)


class ShapeSet:
    """The training and held-out shapes of a spec. Making it checks the folder and the splits, and prepares nothing."""

    def __init__(
        self, spec: ShapeSpec, cache: Path, output: Path | None = None, past: Sequence[Checkpoint] = ()
    ) -> None:
        """Call it on all processes.

        Args:
            cache: the folder that keeps generated meshes, and prepared files unless there is an `output` for those.
            past: the checkpoint in use, or those that a new run takes weights from.
        """
        self.spec, self.past, self.data = spec, past, _data_folder(spec, cache)
        self.unusable: dict[str, str] = {}
        """For `Run.failed`: by name, why a shape that was to be prepared is left out."""
        if output:
            names_a_file(output, ())
        output = output and output.resolve()
        self.is_raw = output == self.data or not (self.data / "SdfSamples").is_dir()
        self.folder = (output or cache.resolve() / "prepared") if self.is_raw else self.data
        if not self.is_raw and (self.data / UNFINISHED).exists():
            raise UserError(f"{self.data} is only partly prepared. Run the same prepare command again to finish it.")
        self._alignment_file = self.folder / ALIGNMENT_FILE
        if spec.align and not self.is_raw and not self._alignment_file.exists():
            raise UserError(f"align: {self.data} was prepared without it. Set `data` to the meshes, or unset align.")
        if not (spec.align or self.is_raw or past) and self._alignment_file.exists():
            raise UserError(f"{self.data} was prepared with align. Set align=true here too, so that inputs are turned.")
        meshes = self.data if self.is_raw else spec.true_meshes
        if meshes and not meshes.is_dir():
            if not any(checkpoint.state["spec"].get("true_meshes") == str(meshes) for checkpoint in past):
                raise UserError(f"true_meshes: there is no folder {meshes}. Check the path, or set it to null.")
            log.info(f"true_meshes: {meshes} is no longer there. Scoring goes on without it.")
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
        processes, num_samples = PartialState(), self.spec.prepared_samples
        share = list(dict.fromkeys(shapes))[processes.process_index :: processes.num_processes]
        alignment = self._alignment() if self.spec.align else None
        own = [shape for shape in share if not shape.is_prepared(num_samples, alignment.stamp if alignment else 0)]
        with written_elsewhere([shape.files() for shape in own], was_prepared_by_us):
            unusable = dict(gather_object(_prepare_all(own, num_samples, alignment, processes.is_main_process)))
        self.unusable |= unusable
        usable = [shape for shape in shapes if shape.name not in unusable]
        if shapes and not usable:
            raise UserError(f"No mesh is usable. {' '.join([*unusable.values()][:5])}")
        return usable

    def training_split(self) -> Split[Shape]:
        """The usable training and held-out shapes, prepared."""
        self._require_training_shapes()
        splitter = self._splitter()
        splitter.require_same_data(self.past)
        split = splitter.for_training(drawn=self.spec.test_split is None)
        usable = set(self.prepare(split.train + split.held_out))
        split.train, split.held_out = ([x for x in shapes if x in usable] for shapes in (split.train, split.held_out))
        if not split.train:
            raise UserError(f"No training shape of {self.data} is usable. Check `data`.")
        for shape in split.held_out:
            shape.check()
        return split

    def validation_split(self, train: list[Shape]) -> Split[Shape]:
        """`train`, less the prepared shapes that choose the best checkpoint; and those."""
        listed = self.listed(self.spec.val_split)
        return validation_split(self.spec, train, listed and self.prepare(listed), self.past)

    def scoring_split(self) -> Split[Shape]:
        """The held-out shapes alone, prepared."""
        split = self._splitter().for_scoring(drawn=self.spec.test_split is None)
        if not split.held_out:
            raise UserError("No shape is held out, so there is nothing to score. Set test_split or test_share.")
        if self.is_raw and self.past and self.past[0].state["spec"].get("data") != (self.spec.data and str(self.data)):
            # Other data must not take the place of what the run has prepared of its own shapes.
            self.folder = self.folder.with_name("prepared-other")
        split.held_out = self.prepare([replace(shape, folder=self.folder) for shape in split.held_out])
        for shape in split.held_out:
            shape.check()
        return split

    def note(self, train: list[Shape], test: list[Shape]) -> dict[str, Any]:
        """For a checkpoint to say which shapes its codes belong to."""
        return {"folder": str(self.folder), "train": [s.name for s in train], "test": [s.name for s in test]}

    def prepare_everything(self) -> None:
        """The `prepare` command. It also writes the split that it used, unless the spec has it from that very place."""
        self._require_training_shapes()
        writes = self.is_raw and PartialState().is_main_process
        given = (self.spec.train_split, self.spec.test_split)
        splits = {self.folder / "splits" / f"{part}.json": getattr(self, part) for part in ("train", "test")}
        splits = {path: shapes for path, shapes in splits.items() if path.resolve() not in given}
        with ExitStack() as opened:
            if writes:
                require_writable(*(path for path, shapes in splits.items() if not _lists(path, shapes)))
                self.folder.mkdir(parents=True, exist_ok=True)
                opened.enter_context(filelock.FileLock(self.folder / ".preparing"))  # Another `prepare` goes first.
                was_whole = not (self.folder / UNFINISHED).exists()
                (self.folder / UNFINISHED).touch()
            PartialState().wait_for_everyone()
            try:
                usable = set(self.prepare([*self.train, *self.test, *(self.listed(self.spec.val_split) or [])]))
            except UserError:
                if writes and was_whole:
                    (self.folder / UNFINISHED).unlink()
                raise
            for path, shapes in splits.items() if writes else ():
                if not _lists(path, shapes := [shape for shape in shapes if shape in usable]):
                    write_json(path, as_split([shape.name for shape in shapes]))
            if writes:
                (self.folder / UNFINISHED).unlink()
        log.info(f"{len(usable)} shapes are ready in {self.folder}.")
        if self.unusable:
            raise FailedChecks(self.unusable)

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

    def _alignment(self) -> Alignment:
        """That of the training shapes. It is made once, so that shapes which come later are turned as these were."""
        if not self._alignment_file.exists() and (learnt := next(filter(None, map(Alignment.of, self.past)), None)):
            if PartialState().is_main_process:
                learnt.save(self._alignment_file)
            return learnt
        if not self._alignment_file.exists() and self._scores_other_data():
            raise UserError(
                f"align: {self._alignment_file} is missing, so other data cannot be turned as the training shapes "
                "were. Run prepare on the training data with this --run first."
            )
        if not self._alignment_file.exists():
            self._require_training_shapes()
        PartialState().wait_for_everyone()
        if PartialState().is_main_process and not self._alignment_file.exists():
            Alignment.of_meshes([shape.mesh for shape in self.train if shape.mesh]).save(self._alignment_file)
        PartialState().wait_for_everyone()
        return Alignment.read(self._alignment_file)

    def _scores_other_data(self) -> bool:
        return self.folder != self._alignment_file.parent

    def _splitter(self) -> Splitter[Shape]:
        return shape_splitter(self.spec, self.train, self.test, self.past)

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

    def _require_training_shapes(self) -> None:
        """Scoring needs none."""
        if not self.train:
            raise UserError(f"No shape of {self.data} is left to train on. Check train_split and test_split.")


def shape_splitter(
    spec: ShapeSpec, train: list[Shape], held_out: list[Shape], past: Sequence[Checkpoint], part: str = "test"
) -> Splitter[Shape]:
    """For the `part` that is held out: test, or val."""

    def record_of(settings: dict[str, Any], trained: Sequence[str] = (), kept: Sequence[str] = ()) -> Record:
        rule = [
            settings.get(key) for key in ("train_split", f"{part}_split", f"{part}_share", "split_seed", "category")
        ]
        return Record(settings.get("data"), rule, dict.fromkeys(trained, ""), dict.fromkeys(kept, ""))

    records = []
    for state in (checkpoint.state for checkpoint in past):
        if note := state.get("split" if part == "test" else f"{part}_split"):
            records.append(Record(**note))
        elif (names := state.get("shapes")) and part in names:
            trained = names["train"] + (names.get("val", []) if part == "test" else [])
            records.append(record_of(state["spec"], trained, names[part]))
        elif "shared" in state and part == "test":
            records.append(UNKNOWN)
    today = record_of(spec.model_dump(mode="json"))
    signature = _signature if part == "test" else lambda _: []
    return Splitter(train, held_out, lambda x: (x.name, x.sources()), signature, today, records, "shapes", "id")


def validation_split(
    spec: ShapeSpec, train: list[Shape], listed: list[Shape] | None, past: Sequence[Checkpoint], apart: bool = False
) -> Split[Shape]:
    """The `listed` shapes, or else a share of `train`. They leave `train`, unless the data keeps them `apart`."""
    val = listed
    if val is None:
        count = min(len(train) - 1, math.ceil(spec.val_share * len(train)))
        chosen = set(seeded_share([shape.name for shape in train], count, spec.split_seed))
        val = [shape for shape in train if shape.name in chosen]
    taken = set() if apart else {shape.mesh or shape.name for shape in val}
    train = [shape for shape in train if (shape.mesh or shape.name) not in taken]
    return shape_splitter(spec, train, val, past, "val").for_training(drawn=listed is None, quiet=True)


def _signature(shape: Shape) -> list[float]:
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


def require_same_shapes(train: list[Shape], state: dict[str, Any]) -> None:
    """The codes of a checkpoint with this `state` belong to its training shapes, in their order."""
    split = state.get("val_split") or state.get("split") or {"train": {}}
    prints = [x for name, x in split["train"].items() if name not in split.get("left_out", [])]
    known, names = state.get("shapes", {}).get("train") or list(split["train"]), [shape.name for shape in train]
    if known and known != names and prints != [fingerprint(shape.sources()) for shape in train]:
        differing = sorted(set(known) ^ set(names))
        raise UserError(
            f"The checkpoint has codes for other training shapes than `data` and its splits now give "
            f"({some(differing) if differing else 'the order differs'}). Put that back, or start another --run "
            "with init_from."
        )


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
        log.info("The training shapes' own positions and scales are not at hand: meshes are in the unit sphere.")
    return [Shape(name, folder or cache) for name in names]


def example_file(shapes: list[Shape]) -> Path | None:
    """A file to suggest for `predict`."""
    files = (path for shape in shapes for path in (shape.mesh, shape.file("SurfaceSamples")) if path)
    return next((path for path in files if path.is_file()), None)


def _lists(path: Path, shapes: list[Shape]) -> bool:
    with suppress(UserError):
        return read_split(path) == [shape.name for shape in shapes]
    return False


def _data_folder(spec: ShapeSpec, cache: Path) -> Path:
    if spec.data is None and spec.generated_shapes:
        folder = cache.resolve() / f"generated-{spec.generated_shapes}"
        if PartialState().is_main_process:
            write_toy_shapes(folder, spec.generated_shapes)
        PartialState().wait_for_everyone()
        return folder
    if spec.data is None:
        raise UserError("`data` is not set. Name a folder of meshes with --set data=DIR, or try --spec demo.")
    if not spec.data.is_dir():
        raise UserError(f"data: there is no folder {spec.data}. Name a folder of meshes with --set data=DIR.")
    return spec.data


def _prepare_all(
    shapes: Sequence[Shape], num_samples: int, alignment: Alignment | None, show: bool
) -> list[tuple[str, str]]:
    """Returns the name and the problem of each unusable mesh."""
    if not shapes:
        return []
    from joblib import Parallel, delayed

    turns: list[tuple[np.ndarray, int] | tuple[()]] = [()] * len(shapes)
    if alignment:
        with progress("Turning", len(shapes), show=show) as advance:
            for index, shape in enumerate(shapes):
                assert shape.mesh
                turns[index] = alignment.rotation_of_mesh(shape.mesh), alignment.stamp
                advance(shape.name)
    jobs = (delayed(shape.prepare)(num_samples, *turn) for shape, turn in zip(shapes, turns, strict=True))
    workers = min(cores_per_process(), len(shapes))
    setup = os.getpid(), cores_per_process() // workers
    pool = Parallel(workers, return_as="generator", batch_size=1, initializer=start_worker, initargs=setup)
    unusable = []
    with progress("Preparing", len(shapes), show=show) as advance:
        for shape, problem in zip(shapes, pool(jobs), strict=True):
            unusable += [(shape.name, problem)] if problem else []
            advance(shape.name)
    return unusable
