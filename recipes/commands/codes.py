"""For a space of shapes with a code for each: the keys, the shapes to train on, and the commands besides `train`."""

# Axes: L code length. Points are in the unit sphere unless said otherwise.

import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from common import draws
from common.checkpointer import Checkpointer
from common.checkpoints import Checkpoint
from common.console import log
from common.errors import UserError, some
from common.fingerprints import fingerprint
from common.resumable import Results
from common.run import Run
from common.spec import Interval
from recipes.commands.fits import fit_each, predict_without_prior, shape_inputs
from recipes.commands.meshes import others_meshes, pictured_shapes, score_shapes
from recipes.commands.pictured import Pictured
from recipes.commands.shapes import Parts, prepare_shapes, scoring_parts, training_parts
from recipes.data.shapes.codes import GenerateSpec, generated, trained
from recipes.data.shapes.collection import ShapeSpec, example_file, shapes_of_codes
from recipes.data.shapes.observations import Observations, observe
from recipes.data.shapes.prepared import Shape
from recipes.data.shapes.scanned import Meshes, PosedScanSpec, Scan, read_scan
from recipes.data.shapes.sdf_samples import SampleStore
from recipes.data.splits import seeded_share
from recipes.evaluation.fits import FIT_CLASSES, Fit
from recipes.evaluation.panels import Panel
from recipes.evaluation.shapes import ShapeScores, figures, sdf_error, summarize, worst_first
from recipes.evaluation.surfaces import panels_beside
from recipes.legacy import releases
from recipes.legacy.deepsdf import write_experiment
from recipes.models.deepsdf import Decoder, ShapeSpace
from recipes.models.geometry import Frame
from recipes.models.meshing import MAX_RESOLUTION
from recipes.models.scans.shape_prior import ShapePrior
from recipes.models.scans.surface import bound_around, surface_of
from recipes.outputs.fits import FitFiles
from recipes.outputs.meshes import MeshFiles

if TYPE_CHECKING:
    from trimesh import Trimesh

NUM_PICTURES = 12

FitCode = Callable[[Any, ShapeSpace, Observations, int | None], tuple[Tensor, Tensor, list[float]]]
"""A recipe's `fit(spec, model, seen, num_steps)`. It gives a code, a shift and a log scale, and each step's loss."""


class CodeSpec(ShapeSpec):
    """With the keys that the commands read."""

    model_keys: ClassVar[tuple[str, ...]] = ("align",)
    inference_keys: ClassVar[tuple[str, ...]] = (
        *("resolution", "f_score_distance", "partial", "viewpoint", "normalized", "blend"),
        *("eval_train_every", "eval_train_shapes", "eval_test_shapes", "eval_fit_steps", "eval_resolution"),
        *("true_meshes", "memory_gb", "test_split", "scan", "prior", "generate"),
    )
    private_keys = ("viewpoint", "generate")
    scores_others = True

    scan: PosedScanSpec = PosedScanSpec()
    """predict: what is done with a cloud."""
    prior: bool = True
    """predict: use a trained model. If false, each cloud is meshed from its own points alone."""
    generate: GenerateSpec = GenerateSpec()
    """predict: shapes from codes alone."""
    resolution: int = Field(default=256, ge=8, le=MAX_RESOLUTION)
    """Meshes come from a grid with this many nodes along each axis."""
    f_score_distance: PositiveFloat = 0.02
    """What the F-score counts as near: a hundredth of the unit sphere's diameter."""
    eval_train_every: Interval | None = None
    """Steps (or epochs) between scorings of training shapes."""
    eval_train_shapes: PositiveInt = 10
    """How many training shapes those score."""
    eval_test_shapes: PositiveInt = 10
    """How many validation shapes, or else test shapes, are scored at eval_every."""
    eval_fit_steps: PositiveInt | None = None
    """fit.steps for evaluations during training."""
    eval_resolution: int | None = Field(default=None, ge=8, le=MAX_RESOLUTION)
    """resolution for evaluations during training."""
    partial: bool = False
    """predict: a mesh is a scan of part of a shape, to be completed. Clouds may always be partial."""
    viewpoint: tuple[float, float, float] | None = None
    """predict: where the sensor was, in the scan's units. The space that it saw through is kept empty."""
    normalized: bool = False
    """Inputs lie in the unit sphere just as training shapes do, and are not moved or scaled."""
    blend: NonNegativeInt = 0
    """predict: also write this many shapes between each input and the next."""

    @classmethod
    def upgraded(cls, stored: dict[str, Any]) -> dict[str, Any]:
        return releases.deepsdf_settings(stored)

    def prepare_to_share(self, checkpoint: Checkpoint) -> None:
        checkpoint.state.pop("shapes", None)


class TrainingShapes:
    """From a spec to all that training needs of the shapes. Make it, and call it, on all processes."""

    def __init__(self, run: Run, start: Checkpoint | None) -> None:
        spec = run.spec
        parts = training_parts(run, run.lineage(start))
        _require_same_shapes(parts.train, start.state if start else {})
        MeshFiles(run.folder / "meshes", [shape.name for shape in parts.test]).check()
        self.samples = SampleStore(parts.train, spec.memory_gb, run.accelerator.device)
        self.count = len(parts.train)
        self.notes = parts.notes
        self.evaluations: dict[str, Interval | None] = {"train": spec.eval_train_every}
        if parts.val or parts.test:
            self.evaluations["val" if parts.val else "test"] = spec.eval_every
        self._run = run
        self._parts = parts

    def validate(self, checkpointer: Checkpointer, model: ShapeSpace, fit: FitCode) -> None:
        """The evaluations that are due in training, on a few shapes: training ones by their codes, others by a fit."""
        run = self._run
        step = checkpointer.state.step
        row: dict[str, float] = {}
        with checkpointer.evaluating():
            for part in checkpointer.should_evaluate:
                began = time.perf_counter()
                results, pictures = self._score_some(part, step, model, fit)
                for name, figure in figures(list(results.values())).items():
                    checkpointer.tracker.figure(step, f"{part}/{name}", figure)
                scores = summarize(list(results.values())) | {"seconds": time.perf_counter() - began}
                row |= {f"{part}/{name}": value for name, value in scores.items()}
            run.accelerator.log(row, step=step)
            error = row.get("val/chamfer_x1000", row.get("val/sdf_error"))
            checkpointer.record_evaluation(error, worst_first(results), pictures)

    def finish(self, step: int, model: ShapeSpace, fit: FitCode) -> None:
        """After training: fit, mesh and score the test shapes, and write the report."""
        _evaluate(self._run, model.eval(), fit, step, self._parts)

    def _score_some(
        self, part: str, step: int, model: ShapeSpace, fit: FitCode
    ) -> tuple[dict[str, ShapeScores], dict[str, list[Panel]]]:
        run = self._run
        spec = run.spec.model_copy(update={"resolution": run.spec.eval_resolution or run.spec.resolution})
        shapes = getattr(self._parts, part)
        names = [shape.name for shape in shapes]
        count = spec.eval_train_shapes if part == "train" else spec.eval_test_shapes
        chosen = seeded_share(names, count, spec.split_seed)
        meshes = MeshFiles(run.folder / "meshes" / f"step-{step}" / part, chosen)
        pictured = Pictured(chosen[:NUM_PICTURES])
        results = {}
        for name in run.share(chosen):
            index = names.index(name)
            code = model.codes(index) if part == "train" else None
            results[name] = _assess(spec, model, fit, pictured, shapes[index], meshes, code, spec.eval_fit_steps)
        results = run.gather(results)
        return results, _pictures(results, pictured, meshes.stems)


def code_command(run: Run, restore: Callable[[Any, Checkpoint], ShapeSpace], fit: FitCode) -> None:
    """`prepare`, `evaluate`, `predict` or `export`. `restore` gives the model of a checkpoint."""
    args = run.args
    if not run.spec.prior:
        return predict_without_prior(run)
    if args.command == "prepare":
        return prepare_shapes(run)
    if args.command == "evaluate" and args.input:
        return _evaluate_others(run)
    checkpoint = run.checkpoint()
    model = restore(run.spec, checkpoint).to(run.accelerator.device)
    if args.command == "evaluate":
        _evaluate(run, model, fit, checkpoint.step, scoring_parts(run, [checkpoint]))
    elif args.command == "predict":
        _predict(run, model, fit, checkpoint)
    elif not isinstance(model.decoder, Decoder):
        raise UserError("The original has only its own decoders. To share this model, add --set format=hub.")
    elif run.is_main:
        write_experiment(args.output, checkpoint, run.spec.model_dump(mode="json"))
        log.info(f"Experiment: {args.output}")


def prior_of(model: ShapeSpace) -> ShapePrior:
    return ShapePrior(model.decoder, model.codes(), model.warp, model.band)


def read_input(spec: CodeSpec, path: Path) -> Scan | Observations:
    meshes: Meshes = "open" if spec.partial or spec.viewpoint else "closed" if spec.align else None
    within = 1.5 if spec.normalized else None
    scan = read_scan(path, spec.scan, meshes, spec.viewpoint, within) if spec.scan.method == "robust" else None
    return scan or observe(path, spec.partial, spec.viewpoint, spec.normalized)


def reconstruct(
    spec: CodeSpec, model: ShapeSpace, fit: FitCode, prior: ShapePrior, seen: Scan | Observations
) -> tuple["Trimesh", Fit]:
    """The mesh for one input, in the model's frame, and how well it fits."""
    if isinstance(seen, Observations):
        code, pose, _ = fit(spec, model, seen, None)
        frame = seen.frame.then(Frame(pose[:3].cpu().double().numpy(), pose[3].exp().item()))
        mesh = model.mesh(code, spec.resolution)
        return mesh, Fit(frame, code).measure(Scan.of_observations(seen).taken_to(frame), mesh).rate_code(prior)
    rows = seen.rows()
    random = draws.generator(spec.seed, "fit")
    found = prior.fit(rows, spec.scan.free * (not spec.normalized), spec.scan.starts, spec.scan.detail, random)
    scan = seen.placed(found.poses)
    code = prior.code_alone(found, rows)
    mesh = unrefined = model.mesh(code, 48 if spec.scan.detail else spec.resolution)
    noise = 0.0
    if spec.scan.detail:
        mesh, noise = surface_of(scan, prior.field_of(found, rows, bound_around(scan.points)), spec.resolution)
    result = Fit(scan.frame, code).measure(scan, mesh, noise, unrefined).rate_code(prior, judged=True)
    if result.doubts and not spec.normalized and (above := seen.off_support(spec.scan)):
        return reconstruct(spec, model, fit, prior, above)
    return mesh, result


def _predict(run: Run, model: ShapeSpace, fit: FitCode, checkpoint: Checkpoint) -> None:
    """A mesh for each input at its own position and scale, and those that `generate` and `blend` ask for."""
    spec = run.spec
    inputs = shape_inputs(run)
    if spec.blend and len(inputs) < 2:
        raise UserError("blend needs two or more files after --input, to blend between.")
    if inputs and not spec.normalized:
        spec.scan.require_turning(spec.align)
    prior = prior_of(model)
    names = list(map(str, inputs))
    known = generated(spec.generate, prior, spec.seed)  # Codes and frames that need no fit.
    if spec.generate.shapes or not (inputs or known):
        shapes = shapes_of_codes(spec, run.folder, checkpoint.state.get("shapes"), len(model.latents))
        known |= trained(spec.generate.shapes, shapes, prior.codes)
    meshes = MeshFiles.of_inputs(run.args.output or run.folder / "predictions", inputs, not spec.blend, list(known))
    blends = {
        meshes.add_between(first, second, index): (first, second, index / (spec.blend + 1))
        for first, second in pairwise(names)
        for index in range(1, spec.blend + 1)
    }
    files = FitFiles(meshes, inputs, spec, "Is it like the training shapes? If not, try --spec single.")

    fits = fit_each(run, model, inputs, partial(read_input, spec), partial(reconstruct, spec, model, fit, prior), files)
    known |= {name: fits[first].towards(fits[second], share) for name, (first, second, share) in blends.items()}

    sources = [*inputs, spec.generate.codes] if spec.generate.codes else inputs
    meshing = Results[Fit](run, "Meshing", list(known), model, sources, FIT_CLASSES)
    for name in meshing.remaining():
        code, frame = known[name]
        mesh = model.mesh(code, spec.resolution)
        meshing[name] = files.write_mesh(name, mesh, Fit(frame, code).rate_code(prior))
    files.finish(fits | meshing.gather(), run.is_main)


def _assess(
    spec: CodeSpec,
    model: ShapeSpace,
    fit: FitCode,
    pictured: Pictured,
    shape: Shape,
    files: MeshFiles,
    code: Tensor | None = None,
    num_steps: int | None = None,
) -> ShapeScores:
    """Write and score a shape's mesh. Without a `code` of its own, one is fitted to its samples."""
    samples = shape.samples()
    losses: list[float] = []
    if code is None:
        code, _, losses = fit(spec, model, Observations.of_samples(samples, None), num_steps)
    mesh = model.mesh(code, spec.resolution)
    files.write(shape.name, mesh, shape.frame())
    result = ShapeScores.of(mesh, shape, spec.f_score_distance, losses)
    result.scores["sdf_error"] = sdf_error(model.field(code), samples, model.band, code.device)
    result.scores["code_norm"] = code.norm().item()
    if pictured.wants(shape.name, result.error):
        result.panels = panels_beside(shape.solid(), mesh)
    return result


def _pictures(results: dict[str, ShapeScores], pictured: Pictured, captions: dict[str, str]) -> dict[str, list[Panel]]:
    return {
        captions[name]: results[name].panels for name in pictured.among(worst_first(results)) if results[name].panels
    }


def _evaluate(run: Run, model: ShapeSpace, fit: FitCode, step: int, parts: Parts) -> None:
    pictured = pictured_shapes(run, parts.test, NUM_PICTURES)
    results, meshes = score_shapes(run, model, step, parts.test, partial(_assess, run.spec, model, fit, pictured))
    if not all("chamfer_x1000" in result.scores for result in results.values()):
        log.info("Shapes that have only SdfSamples get no Chamfer distance. Set true_meshes to their meshes.")
    scores = summarize(list(results.values()))
    pictures = _pictures(results, pictured, meshes.stems)
    then = ["predict", "--input", example] if (example := example_file(parts.test)) else ["predict"]
    run.finish(step, scores, worst_first(results), pictures, {"Meshes": meshes.folder}, then, parts.is_held_out)


def _evaluate_others(run: Run) -> None:
    results = {}
    captions = {}
    shapes = scoring_parts(run, run.past()).test
    pictured = pictured_shapes(run, shapes, NUM_PICTURES)
    for shape, file, mesh in others_meshes(run, shapes):
        results[shape.name] = result = ShapeScores.of(mesh, shape, run.spec.f_score_distance, [])
        if pictured.wants(shape.name, result.error):
            result.panels = panels_beside(shape.solid(), mesh)
        captions[shape.name] = str(file)
    results = run.gather(results)
    pictures = _pictures(results, pictured, run.gather(captions))
    run.finish(0, summarize(list(results.values())), worst_first(results), pictures)


def _require_same_shapes(train: list[Shape], state: dict[str, Any]) -> None:
    """The codes of a checkpoint with this `state` belong to its training shapes, in their order."""
    split = state.get("val_split") or state.get("split") or {"train": {}}
    prints = [x for name, x in split["train"].items() if name not in split.get("left_out", [])]
    known = state.get("shapes", {}).get("train") or list(split["train"])
    names = [shape.name for shape in train]
    if known and known != names and prints != [fingerprint(shape.sources()) for shape in train]:
        differing = sorted(set(known) ^ set(names))
        raise UserError(
            f"The checkpoint has codes for other training shapes than `data` and its splits now give "
            f"({some(differing) if differing else 'the order differs'}). Put that back, or start another --run "
            "with init_from."
        )
