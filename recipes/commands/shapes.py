"""From a run's spec and checkpoints to prepared shapes, split as the run remembers. Call these on all processes."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import filelock

from common.checkpoints import Checkpoint
from common.console import log
from common.errors import UserError
from common.files import write_json
from common.ownership import require_writable
from common.run import Run
from common.serialization import unpack
from recipes.commands.splits import record_of, require_same_data
from recipes.data.held_out import UNKNOWN, Record, Split, Splitter
from recipes.data.shapes.alignment import ALIGNMENT_FILE, align_meshes, read_alignment, write_alignment
from recipes.data.shapes.collection import UNFINISHED, ShapeSet, generate_if_asked, prepare_missing, signature_of_shape
from recipes.data.shapes.prepared import Shape
from recipes.data.splits import as_split, read_split, seeded_share
from recipes.legacy import releases
from recipes.models.scans.alignment import Alignment


@dataclass
class Parts:
    train: list[Shape]
    val: list[Shape]
    test: list[Shape]
    is_held_out: bool
    """False if the test shapes may have been trained on."""
    notes: dict[str, Any] = field(default_factory=dict)
    """For a checkpoint to know these shapes again."""

    @classmethod
    def of(cls, split: Split[Shape], validation: Split[Shape], folder: Path) -> "Parts":
        """`validation` is a split of the training shapes of `split`, and `folder` has their prepared files."""
        parts = cls(validation.train, validation.held_out, split.held_out, split.is_held_out)
        names = {part: [shape.name for shape in getattr(parts, part)] for part in ("train", "val", "test")}
        parts.notes = {"split": split.note, "val_split": validation.note, "shapes": {"folder": str(folder), **names}}
        return parts


def training_parts(run: Run, past: Sequence[Checkpoint]) -> Parts:
    """The usable shapes, prepared. `past` are the checkpoints that training takes weights from."""
    spec = run.spec
    shapes = _shape_set(run, past)
    listed = shapes.listed(spec.val_split)
    shapes.require_training_shapes()
    splitter = shape_splitter(run, shapes.train, shapes.test, past)
    require_same_data(splitter, past)
    split = splitter.for_training(drawn=spec.test_split is None)
    usable = set(_prepare(run, shapes, split.train + split.held_out, past))
    split.train = [shape for shape in split.train if shape in usable]
    split.held_out = [shape for shape in split.held_out if shape in usable]
    if not split.train:
        raise UserError(f"No training shape of {shapes.data} is usable. Check `data`.")
    for shape in split.held_out:
        shape.check()
    validation = validation_split(run, split.train, listed and _prepare(run, shapes, listed, past), past)
    return Parts.of(split, validation, shapes.folder)


def scoring_parts(run: Run, past: Sequence[Checkpoint]) -> Parts:
    """The test shapes alone, prepared. `past` is the checkpoint in use, if there is one."""
    spec = run.spec
    shapes = _shape_set(run, past)
    split = shape_splitter(run, shapes.train, shapes.test, past).for_scoring(drawn=spec.test_split is None)
    if not split.held_out:
        raise UserError("No shape is held out, so there is nothing to score. Set test_split or test_share.")
    if shapes.is_raw and past and past[0].state["spec"].get("data") != (spec.data and str(shapes.data)):
        # Other data must not take the place of what the run has prepared of its own shapes.
        shapes.folder = shapes.folder.with_name("prepared-other")
    test = _prepare(run, shapes, [replace(shape, folder=shapes.folder) for shape in split.held_out], past)
    for shape in test:
        shape.check()
    return Parts([], [], test, split.is_held_out)


def prepare_shapes(run: Run) -> None:
    """The `prepare` command. It also writes the split that it used, unless the spec has it from that very place."""
    spec = run.spec
    shapes = _shape_set(run, [], run.args.output)
    shapes.require_training_shapes()
    writes = shapes.is_raw and run.is_main
    unfinished = shapes.folder / UNFINISHED
    splits = {shapes.folder / "splits" / f"{part}.json": getattr(shapes, part) for part in ("train", "test")}
    splits = {path: x for path, x in splits.items() if path.resolve() not in (spec.train_split, spec.test_split)}
    with ExitStack() as opened:
        if writes:
            require_writable(*(path for path, part in splits.items() if not _lists(path, part)))
            shapes.folder.mkdir(parents=True, exist_ok=True)
            opened.enter_context(filelock.FileLock(shapes.folder / ".preparing"))  # Another `prepare` goes first.
            was_whole = not unfinished.exists()
            unfinished.touch()
        run.accelerator.wait_for_everyone()
        try:
            usable = set(_prepare(run, shapes, shapes.train + shapes.test + (shapes.listed(spec.val_split) or []), []))
        except UserError:
            if writes and was_whole:
                unfinished.unlink()
            raise
        if writes:
            for path, part in splits.items():
                if not _lists(path, part := [shape for shape in part if shape in usable]):
                    write_json(path, as_split([shape.name for shape in part]))
            unfinished.unlink()
    log.info(f"{len(usable)} shapes are ready in {shapes.folder}.")


def shape_splitter(
    run: Run, train: list[Shape], held_out: list[Shape], past: Sequence[Checkpoint], part: str = "test"
) -> Splitter[Shape]:
    """For the `part` that is held out: test, or val."""
    rule_keys = ("train_split", f"{part}_split", f"{part}_share", "split_seed", "category")
    records = []
    for state in (checkpoint.state for checkpoint in past):
        if note := state.get("split" if part == "test" else f"{part}_split"):
            records.append(Record(**note))
        elif names := releases.shape_names(state, part):
            records.append(record_of(state["spec"], rule_keys, names))
        elif "shared" in state and part == "test":
            records.append(UNKNOWN)
    today = record_of(run.spec.model_dump(mode="json"), rule_keys)
    signature = signature_of_shape if part == "test" else lambda _: []
    return Splitter(
        train, held_out, lambda x: (x.name, x.sources()), signature, today, records, "shapes", "id", run.map
    )


def validation_split(
    run: Run, train: list[Shape], listed: list[Shape] | None, past: Sequence[Checkpoint], apart: bool = False
) -> Split[Shape]:
    """The `listed` shapes, or else a share of `train`. They leave `train`, unless the data keeps them `apart`."""
    val = listed
    if val is None:
        count = min(len(train) - 1, math.ceil(run.spec.val_share * len(train)))
        chosen = set(seeded_share([shape.name for shape in train], count, run.spec.split_seed))
        val = [shape for shape in train if shape.name in chosen]
    taken = set() if apart else {shape.mesh or shape.name for shape in val}
    train = [shape for shape in train if (shape.mesh or shape.name) not in taken]
    return shape_splitter(run, train, val, past, "val").for_training(drawn=listed is None, quiet=True)


def alignment_in(checkpoint: Checkpoint) -> Alignment | None:
    """That with which a checkpoint learnt: in its run or its prepared data, or in itself if it was shared."""
    if "alignment" in (extras := unpack(checkpoint.state.get("extras"), checkpoint.extras) or {}):
        return Alignment(*extras["alignment"])
    runs = (folder.parent for folder in checkpoint.path.absolute().parents[:2] if folder.name == "checkpoints")
    named = checkpoint.state.get("shapes", {}).get("folder"), checkpoint.state["spec"].get("data")
    folders = [*(run / "prepared" for run in runs), *map(Path, filter(None, named))]
    return next((read_alignment(x / ALIGNMENT_FILE) for x in folders if (x / ALIGNMENT_FILE).is_file()), None)


def _shape_set(run: Run, past: Sequence[Checkpoint], output: Path | None = None) -> ShapeSet:
    run.on_main(lambda: generate_if_asked(run.spec, run.folder))
    return ShapeSet(run.spec, run.folder, output, [checkpoint.state["spec"] for checkpoint in past])


def _prepare(run: Run, shapes: ShapeSet, wanted: list[Shape], past: Sequence[Checkpoint]) -> list[Shape]:
    """Make the files that the `wanted` shapes lack. Returns the usable ones; the others go into `run.failed`."""
    if not shapes.is_raw:
        return wanted
    alignment = run.on_main(lambda: _alignment(shapes, past)) if run.spec.align else None
    own = run.share(list(dict.fromkeys(wanted)))
    unusable = run.gather(prepare_missing(own, run.spec.prepared_samples, alignment, show=run.is_main))
    usable = [shape for shape in wanted if shape.name not in unusable]
    if wanted and not usable:
        raise UserError(f"No mesh is usable. {' '.join([*unusable.values()][:5])}")
    run.failed |= unusable
    return usable


def _alignment(shapes: ShapeSet, past: Sequence[Checkpoint]) -> Alignment:
    """That of the training shapes. It is made once, so that shapes which come later are turned as these were."""
    file = shapes.alignment_file
    if not file.exists():
        if learnt := next(filter(None, map(alignment_in, past)), None):
            write_alignment(file, learnt)
        elif shapes.folder != file.parent:
            raise UserError(
                f"align: {file} is missing, so other data cannot be turned as the training shapes were. Run prepare "
                "on the training data with this --run first."
            )
        else:
            shapes.require_training_shapes()
            write_alignment(file, align_meshes([shape.mesh for shape in shapes.train if shape.mesh]))
    return read_alignment(file)


def _lists(path: Path, shapes: list[Shape]) -> bool:
    with suppress(UserError):
        return read_split(path) == [shape.name for shape in shapes]
    return False
