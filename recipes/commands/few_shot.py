"""For a mesh from a few points: the keys, the tasks to train on, and the commands besides `train`."""

# Axes: P context points, N queries. Rows are x, y, z and signed distance.

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from common.checkpointer import Checkpointer
from common.checkpoints import Checkpoint
from common.console import log
from common.errors import UserError
from common.metrics import means
from common.run import Run
from recipes.commands.fits import fit_each, shape_inputs
from recipes.commands.meshes import others_meshes, pictured_shapes, score_shapes
from recipes.commands.pictured import Pictured
from recipes.commands.shapes import (
    Parts,
    alignment_in,
    prepare_shapes,
    scoring_parts,
    shape_splitter,
    training_parts,
    validation_split,
)
from recipes.commands.splits import require_same_data
from recipes.data.shapes import ifnet
from recipes.data.shapes.alignment import ALIGNMENT_FILE, read_alignment
from recipes.data.shapes.collection import example_file
from recipes.data.shapes.contexts import context_of, read_context
from recipes.data.shapes.prepared import Shape
from recipes.data.shapes.scanned import Scan, ScanSpec, read_scan
from recipes.data.shapes.tasks import Tasks, TaskSpec, subset_of
from recipes.data.splits import seeded_share
from recipes.evaluation.fits import Fit
from recipes.evaluation.panels import Panel
from recipes.evaluation.surfaces import occupancy_scores, panels_beside
from recipes.legacy import releases
from recipes.legacy.metasdf import write_checkpoint
from recipes.models.geometry import Frame
from recipes.models.ifnet import EncoderSpec
from recipes.models.meshing import MAX_RESOLUTION
from recipes.models.metasdf import MetaSDF
from recipes.models.scans.alignment import Alignment
from recipes.models.scans.surface import bound_around, field_of_mesh, surface_of
from recipes.outputs.fits import FitFiles
from recipes.outputs.meshes import MeshFiles

if TYPE_CHECKING:
    from trimesh import Trimesh

NUM_PICTURES = 8

Reconstruct = Callable[..., "Trimesh"]
"""A recipe's `reconstruct(spec, model, context, adapted=True)`."""


class FewShotSpec(TaskSpec):
    """With the keys that the commands read."""

    model_keys: ClassVar[tuple[str, ...]] = ("align", *(f"encoder.{key}" for key in EncoderSpec.architecture))
    input_keys: ClassVar[tuple[str, ...]] = ("encoder.voxels", "extent", "points", "context")
    inference_keys: ClassVar[tuple[str, ...]] = (
        *("val_batches", "max_points", "normalized", "resolution", "f_score_distance"),
        *("memory_gb", "test_split", "scan"),
    )
    scores_others = True

    val_batches: PositiveInt | None = 15
    """At most this many batches in a validation."""
    max_points: int = Field(default=10_000, ge=4, le=1_000_000)
    """predict: adapt on at most this many points of a cloud. The encoder is given `points` of them."""
    scan: ScanSpec = ScanSpec()
    """predict: what is done with a cloud."""
    normalized: bool = False
    """Inputs are in the model's frame already, and are not moved or scaled."""
    resolution: int = Field(default=256, ge=8, le=MAX_RESOLUTION)
    """Meshes come from a grid with this many nodes along each axis."""
    f_score_distance: PositiveFloat = 0.01
    """What the F-score counts as near, as a share of the shape's longest side."""

    @classmethod
    def upgraded(cls, stored: dict[str, Any]) -> dict[str, Any]:
        return releases.metasdf_settings(stored)

    def prepare_to_share(self, checkpoint: Checkpoint) -> None:
        if self.align:
            alignment = _learnt_alignment(self, checkpoint)
            checkpoint.set_extra_state(checkpoint.extra_state() | {"alignment": [alignment.points, alignment.normals]})
        checkpoint.state.pop("shapes", None)

    def alignment_of_inputs(self, checkpoint: Checkpoint) -> Alignment | None:
        """What turns inputs as the checkpoint's training shapes were, if they need that."""
        if not self.align or self.normalized:
            return None
        self.scan.require_turning(self.align)
        return _learnt_alignment(self, checkpoint)


class TrainingTasks:
    """From a spec to all that training needs of the shapes. Make it, and call it, on all processes."""

    def __init__(self, run: Run, start: Checkpoint | None) -> None:
        spec = run.spec
        parts = _parts(run, run.lineage(start), training=True)
        MeshFiles(run.folder / "meshes", [shape.name for shape in parts.test]).check()
        train = subset_of(parts.train, spec.train_subset, "train")
        val = subset_of(parts.val, spec.val_subset, "val")
        if not train:
            raise UserError(f"{spec.data} has no shape to train on. Check the splits.")
        names = [shape.name for shape in val]
        chosen = set(seeded_share(names, spec.batch_size * (spec.val_batches or len(names)), spec.split_seed))
        self.draw = Tasks(spec, train, run.accelerator.device).draw
        self.count = len(train)
        self.notes = parts.notes
        self.evaluations = {"val": spec.eval_every if val else None}
        self._run = run
        self._parts = parts
        self._val = Tasks(spec, [x for x in val if x.name in chosen], run.accelerator.device) if val else None

    def validate(self, checkpointer: Checkpointer, score: Callable[[Tensor, Tensor], dict[str, float]]) -> None:
        """The evaluation that is due in training, on the same draws every time.

        `score` takes a [1, P, 4] context and [1, N, 4] queries. Its `loss` chooses the best checkpoint.
        """
        assert self._val
        run = self._run
        with checkpointer.evaluating(), torch.no_grad():
            items = {}
            for index in run.share(range(len(self._val.shapes))):
                shape_ids = torch.tensor([index], device=run.accelerator.device)
                items[str(index)] = score(*self._val.draw(shape_ids, shape_ids, "val"))
            scores = means(run.gather(items).values())
            run.accelerator.log({f"val/{name}": x for name, x in scores.items()}, step=checkpointer.state.step)
            checkpointer.record_evaluation(scores["loss"])

    def finish(self, step: int, model: MetaSDF, reconstruct: Reconstruct) -> None:
        """After training: score the test shapes, and write the report."""
        _evaluate(self._run, model.eval(), reconstruct, step, self._parts)


def few_shot_command(run: Run, restore: Callable[[Any, Checkpoint], MetaSDF], reconstruct: Reconstruct) -> None:
    """`prepare`, `evaluate`, `predict` or `export`. `restore` gives the model of a checkpoint."""
    args = run.args
    spec = run.spec
    if args.command == "prepare" and ifnet.is_ifnet(spec.data):
        return log.info(f"{spec.data} is prepared already, as FS-SDF prepares it.")
    if args.command == "prepare":
        return prepare_shapes(run)
    if args.command == "evaluate" and args.input:
        return _evaluate_others(run)
    checkpoint = run.checkpoint()
    model = restore(spec, checkpoint).to(run.accelerator.device)
    if args.command == "evaluate":
        _evaluate(run, model, reconstruct, checkpoint.step, _parts(run, [checkpoint], training=False))
    elif args.command == "predict":
        _predict(run, model, reconstruct, checkpoint)
    elif run.is_main:
        log.info(f"Checkpoint: {write_checkpoint(args.output, checkpoint, spec.model_dump(mode='json'))}")


def mesh_of_file(spec: FewShotSpec, model: MetaSDF, path: str | Path, reconstruct: Reconstruct) -> "Trimesh":
    """What `predict` makes of a file, in the file's own units."""
    mesh, found = fit(spec, model, reconstruct, read_input(spec, Path(path)))
    mesh.vertices = found.frame.restore(mesh.vertices)
    return mesh


def read_input(spec: FewShotSpec, path: Path) -> Scan | tuple[Tensor, Frame]:
    """A scan, or else a context and its frame."""
    is_robust = spec.scan.method == "robust"
    within = 1.5 * spec.bound if spec.normalized else None
    scan = read_scan(path, spec.scan, "closed" if spec.align else None, None, within) if is_robust else None
    return scan or read_context(path, spec, spec.max_points, spec.normalized)


def fit(
    spec: FewShotSpec, model: MetaSDF, reconstruct: Reconstruct, seen: Scan | tuple[Tensor, Frame]
) -> tuple["Trimesh", Fit]:
    """The mesh for one input, and its frame and how well it fits."""
    if not isinstance(seen, Scan):
        mesh = reconstruct(spec, model, seen[0].to(model.meta_trained.device))
        return mesh, Fit(seen[1]).measure(Scan.of_rows(seen[0].numpy(), seen[1]), mesh)
    turning = None if spec.normalized else model.alignment
    scan = seen.moved(Frame.around(seen.points, turning.rotation_of(seen.points))) if turning else seen
    context, frame = context_of(scan, spec, spec.max_points, spec.normalized)
    noise = 0.0
    mesh = unrefined = reconstruct(spec, model, context.to(model.meta_trained.device))
    mesh.vertices = frame.restore(mesh.vertices)
    if spec.scan.detail and len(mesh.faces):
        mesh, noise = surface_of(scan, field_of_mesh(mesh, bound_around(scan.points)), spec.resolution)
    result = Fit(scan.frame).measure(scan, mesh, noise, unrefined, whole=True)
    if result.doubts and not spec.normalized and (above := seen.off_support(spec.scan)):
        return fit(spec, model, reconstruct, above)
    return mesh, result


def _assess(
    spec: FewShotSpec, model: MetaSDF, reconstruct: Reconstruct, pictured: Pictured, shape: Shape, files: MeshFiles
) -> tuple[dict[str, float], list[Panel]]:
    """Write a shape's mesh from one cloud, and score it before and after adaptation."""
    context, frame = Tasks(spec, [shape], model.meta_trained.device).test_context(0)
    meshes = [reconstruct(spec, model, context)]
    if model.meta_trained:
        meshes.append(reconstruct(spec, model, context, adapted=False))
    for mesh in meshes:
        mesh.vertices = frame.restore(mesh.vertices)
    files.write(shape.name, meshes[0], shape.frame())
    solid = shape.solid()
    scores = occupancy_scores(shape, solid, meshes, spec.f_score_distance)
    panels = []
    if pictured.wants(shape.name, scores[0].get("chamfer_l1", 0)):
        panels = panels_beside(solid, meshes[0], frame.restore(context[:, :3].cpu().numpy()))
    variants = {"": scores[0], "_unadapted": scores[-1]}
    return {name + suffix: x[name] for name in scores[0] for suffix, x in variants.items()}, panels


def _parts(run: Run, past: Sequence[Checkpoint], training: bool) -> Parts:
    """Unless `training`, only the test shapes."""
    spec = run.spec
    if not ifnet.is_ifnet(spec.data):
        return training_parts(run, past) if training else scoring_parts(run, past)
    names = ifnet.read_parts(spec.data, spec.category)
    cloud = ifnet.cloud_file(spec.encoder.voxels, spec.points, spec.noise)
    if not any((spec.data / "data" / name / cloud).exists() for part in names for name in part[:1]):
        cloud = ifnet.cloud_file(spec.encoder.voxels, spec.points)
    train, val, test = (ifnet.shapes_of(spec.data, x, cloud) for x in (names if training else [[], [], names[2]]))
    for shape in test:
        shape.check()
    splitter = shape_splitter(run, train, test, past)
    if training:
        require_same_data(splitter, past)
        split = splitter.for_training(drawn=False)
        return Parts.of(split, validation_split(run, split.train, val, past, apart=True), spec.data)
    split = splitter.for_scoring(drawn=False, partly=True)
    if not split.held_out:
        raise UserError(f"{spec.data} has no shape to test on. Check the splits.")
    return Parts([], [], split.held_out, split.is_held_out)


def _evaluate(run: Run, model: MetaSDF, reconstruct: Reconstruct, step: int, parts: Parts) -> None:
    if not model.meta_trained:
        log.info("This model is not meta-trained, so nothing is adapted.")
    pictured = pictured_shapes(run, parts.test, NUM_PICTURES)
    assess = partial(_assess, run.spec, model, reconstruct, pictured)
    results, files = score_shapes(run, model, step, parts.test, assess)
    items = {name: results[name][0] for name in sorted(results, key=lambda x: -results[x][0].get("chamfer_l1", 0))}
    pictures = {files.stems[name]: panels for name in pictured.among(items) if (panels := results[name][1])}
    then = ["predict", "--input", example] if (example := example_file(parts.test)) else []
    run.finish(step, means(items.values()), items, pictures, {"Meshes": files.folder}, then, parts.is_held_out)


def _evaluate_others(run: Run) -> None:
    results = {}
    shapes = _parts(run, run.past(), training=False).test
    pictured = pictured_shapes(run, shapes, NUM_PICTURES)
    for shape, file, mesh in others_meshes(run, shapes):
        solid = shape.solid()
        (scores,) = occupancy_scores(shape, solid, [mesh], run.spec.f_score_distance)
        is_pictured = pictured.wants(shape.name, scores["chamfer_l1"])
        results[shape.name] = scores, str(file), panels_beside(solid, mesh) if is_pictured else []
    results = dict(sorted(run.gather(results).items(), key=lambda item: -item[1][0]["chamfer_l1"]))
    items = {name: scores for name, (scores, _, _) in results.items()}
    shown = (results[name] for name in pictured.among(items))
    run.finish(0, means(items.values()), items, {caption: panels for _, caption, panels in shown if panels})


def _predict(run: Run, model: MetaSDF, reconstruct: Reconstruct, checkpoint: Checkpoint) -> None:
    """A mesh for each input, at its own position and scale."""
    spec = run.spec
    if not (inputs := shape_inputs(run)):
        raise UserError("predict needs --input with one or more point clouds or meshes.")
    meshes = MeshFiles.of_inputs(run.args.output or run.folder / "predictions", inputs)
    files = FitFiles(meshes, inputs, spec, "Does it show a whole shape, turned like the training shapes?")
    model.alignment = spec.alignment_of_inputs(checkpoint)
    fits = fit_each(run, model, inputs, partial(read_input, spec), partial(fit, spec, model, reconstruct), files)
    files.finish(fits, run.is_main)


def _learnt_alignment(spec: FewShotSpec, checkpoint: Checkpoint) -> Alignment:
    if found := alignment_in(checkpoint):
        return found
    if spec.data and (spec.data / ALIGNMENT_FILE).is_file():
        return read_alignment(spec.data / ALIGNMENT_FILE)
    raise UserError(
        f"{checkpoint.path} learnt with align, and the {ALIGNMENT_FILE} by which inputs are turned is not at hand. "
        "Set `data` to the prepared folder that has it."
    )
