"""FS-SDF (Ouasfi and Boukhayma 2022) and MetaSDF (Sitzmann et al. 2020): a mesh from a sparse point cloud.

    accelerate launch recipes/metasdf.py --spec demo
    accelerate launch recipes/metasdf.py --spec fast --set data=MESHES
    accelerate launch recipes/metasdf.py predict --run runs/metasdf/fast --input cloud.xyz
    accelerate launch recipes/metasdf.py -res 128 -pc_samples 3000 -epochs 100 -data_path if-net/shapenet

A decoder gives the signed distance at a point, negative inside, from features of the cloud there (FS-SDF) or from
the point's coordinates (MetaSDF). A few gradient steps make it zero on the cloud. Meta-training learns the weights
that those steps start from, and their rates.
"""

# Axes: B shapes, P context points, N queries, F inputs of the decoder. Rows are x, y, z and signed distance.

from collections.abc import Sequence
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import common.threads  # noqa: F401  Before torch: keeps its threads from spinning on a busy machine.

# isort: split
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from common import cli
from common.batches import MicroBatches, retry_on_out_of_memory
from common.checkpointer import Checkpointer
from common.checkpoints import Checkpoint
from common.console import log
from common.devices import accelerator_options, compile_if_asked
from common.errors import UserError
from common.memory import Chunks
from common.metrics import means
from common.resumable import Results
from common.run import TRIAL_STEPS, Run
from common.schedules import Schedule
from common.spec import Interval, Location
from common.state import TrainState
from recipes import SPECS
from recipes.commands.fits import fit_each, shape_inputs
from recipes.commands.meshes import evaluate_as_metasdf
from recipes.data.shapes.alignment import Alignment
from recipes.data.shapes.collection import example_file
from recipes.data.shapes.contexts import context_of, read_context
from recipes.data.shapes.prepared import Shape
from recipes.data.shapes.scanned import Scan, ScanSpec, read_scan, with_scan_method
from recipes.data.shapes.tasks import Tasks, TaskSpec, load_parts, prepare_shapes
from recipes.data.splits import seeded_share
from recipes.evaluation.fits import Fit
from recipes.evaluation.panels import Panel
from recipes.evaluation.surfaces import occupancy_scores, panels_beside
from recipes.legacy import metasdf as legacy
from recipes.models.geometry import Frame
from recipes.models.ifnet import EncoderSpec
from recipes.models.meshing import MAX_RESOLUTION, extract_mesh
from recipes.models.metasdf import DecoderSpec, InnerSpec, MetaSDF, Weights
from recipes.models.scans.surface import bound_around, field_of_mesh, surface_of
from recipes.outputs.fits import FitFiles
from recipes.outputs.meshes import MeshFiles

if TYPE_CHECKING:
    from trimesh import Trimesh

CPU_QUERIES = 8192
"""On a CPU, a micro-batch has about this many queries at most."""
CALIBRATION_SHAPES = 4
NUM_PICTURES = 8


class Spec(TaskSpec):
    scores_others = True
    model_keys = (
        "align",
        *(f"encoder.{key}" for key in EncoderSpec.architecture),
        *(f"decoder.{key}" for key in DecoderSpec.architecture),
        "inner.rates",
    )
    input_keys = ("encoder.voxels", "extent", "points", "context", "inner.divisor")
    start_keys = ("init_from", "encoder_from", "decoder_from")
    inference_keys = (
        *("val_batches", "adapt_steps", "max_points", "normalized", "resolution", "f_score_distance"),
        *("memory_gb", "test_split", "scan"),
    )

    batch_size: PositiveInt = 8
    """Shapes in the whole batch, however many processes share it."""
    decoder: DecoderSpec = DecoderSpec()
    """The network that is adapted."""
    inner: InnerSpec = InnerSpec()
    """How it is adapted."""
    pretrain: Interval | None = None
    """The run's first steps (or epochs) are supervised, without adaptation. Meta-training takes the rest, if any."""
    encoder_from: Location | None = None
    """A run or checkpoint, ours or an original's, whose encoder a new run starts with."""
    decoder_from: Location | None = None
    """The same for the decoder."""
    freeze_encoder: bool = False
    """Leave the encoder as encoder_from gives it, or else as pre-training leaves it."""
    lr: Schedule = Schedule(initial=1e-4)
    """Adam's learning rate: a number or a schedule over the whole run."""
    max_grad_value: PositiveFloat | None = None
    """Each value of the gradient is clipped to ± this."""
    val_batches: PositiveInt | None = 15
    """At most this many batches in a validation."""
    adapt_steps: NonNegativeInt | None = None
    """evaluate, predict: inner steps, if not as many as in training."""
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

    @model_validator(mode="after")
    def _fits_the_encoder(self) -> Self:
        plain_options = self.decoder.kind == "pe" or self.decoder.loss == "composite" or self.context == "dense"
        if self.encoder.kind != "none" and plain_options:
            raise ValueError("decoder.kind: pe, decoder.loss: composite and context: dense need encoder.kind: none")
        if self.encoder.kind == "none" and (self.encoder_from or self.freeze_encoder):
            raise ValueError("encoder_from and freeze_encoder need an encoder, and encoder.kind is none")
        return self

    @classmethod
    def upgraded(cls, stored: dict[str, Any]) -> dict[str, Any]:
        return with_scan_method(stored, bool(stored.get("true_frame")))

    def prepare_to_share(self, checkpoint: Checkpoint) -> None:
        if self.align:
            Alignment.required(checkpoint, self.data).add_to(checkpoint)
        super().prepare_to_share(checkpoint)

    @property
    def uses_batch_statistics(self) -> bool:
        trained = self.encoder.kind != "none" and not (self.freeze_encoder and (self.encoder_from or not self.pretrain))
        return trained and self.encoder.norm == "batch"


def shape_losses(
    model: MetaSDF, outputs: Tensor, true_sdf: Tensor, sigma: Tensor | None, outer: bool = False
) -> Tensor:
    """[B] mean losses of the decoder's outputs against [B, N] distances. A `sigma` selects the composite loss."""
    if sigma is None:
        return (model.sdf(outputs) - true_sdf).abs().mean(dim=1)
    sign_loss = F.binary_cross_entropy_with_logits(outputs[..., 0], (true_sdf > 0).to(outputs), reduction="none")
    distance_loss = (outputs[..., 1] - true_sdf).abs()
    if outer:
        distance_loss = distance_loss * (true_sdf != -1)  # MetaSDF's mark for "inside, distance unknown".
    # Each task is weighted by a learnt uncertainty (Kendall et al. 2018).
    return (sign_loss / sigma[0] ** 2 + distance_loss / sigma[1] ** 2).mean(dim=1) / 2 + sigma.prod().abs().log()


def adapt(spec: Spec, model: MetaSDF, inputs: Tensor, true_sdf: Tensor, num_steps: int) -> Weights:
    """The inner loop: each shape's own decoder, after gradient steps on its [B, P, F] inputs and [B, P] distances.

    The steps are differentiable, unless this is called under `torch.no_grad`.
    """
    differentiable = torch.is_grad_enabled()
    scale = spec.points / spec.inner.divisor if model.encoder else 1.0
    weights = [tensor.expand(len(inputs), *tensor.shape) for tensor in model.decoder.parameters()]
    chunks, num_points = Chunks(inputs.shape[1]), inputs.shape[1]

    @torch.enable_grad()
    def gradients_of(inputs: Tensor, true_sdf: Tensor, second_order: bool = False) -> Sequence[Tensor]:
        # A shape's loss depends on its own weights alone, so one sum gives each shape its own gradient.
        loss = shape_losses(model, model.decoder(inputs, weights), true_sdf, model.inner_sigma).sum()
        return torch.autograd.grad(scale * (inputs.shape[1] / num_points) * loss, weights, create_graph=second_order)

    for step in range(num_steps):
        if differentiable:
            gradients = gradients_of(inputs, true_sdf, not spec.inner.first_order or step == num_steps - 1)
        else:  # A user's cloud may be too large for one pass.
            weights = [tensor.detach().requires_grad_() for tensor in weights]
            parts = chunks.map(lambda part: gradients_of(inputs[:, part], true_sdf[:, part]), num_points)
            gradients = [reduce(torch.add, terms) for terms in zip(*parts, strict=True)]
        weights = [
            torch.addcmul(tensor, model.rate(index, step), gradient, value=-1)
            for index, (tensor, gradient) in enumerate(zip(weights, gradients, strict=True))
        ]
    return weights


def task_losses(spec: Spec, model: MetaSDF, context: Tensor, queries: Tensor, num_steps: int) -> tuple[Tensor, Tensor]:
    """[B] outer losses on [B, N, 4] queries after adapting on [B, P, 4] contexts, and [B] shares of wrong signs."""
    volumes, weights = model.encode(context[..., :3]), None
    if num_steps:
        weights = adapt(spec, model, model.inputs(volumes, context[..., :3]), context[..., 3], num_steps)
    outputs = model.field(volumes, weights, queries.shape[1])(queries[..., :3])
    losses = shape_losses(model, outputs, queries[..., 3], model.outer_sigma, outer=True)
    wrong_signs = ((model.sdf(outputs) < 0) != (queries[..., 3] < 0)).float().mean(dim=1)
    return losses * (queries.shape[1] if model.encoder else 1), wrong_signs  # FS-SDF sums over the queries.


@retry_on_out_of_memory
def forward_backward(
    spec: Spec, model: MetaSDF, tasks: Tasks, state: TrainState, micro_batches: MicroBatches
) -> dict[str, float]:
    """Leave the next batch's gradient on the model, supervised or through the inner loop. Returns the losses."""
    accelerator, meta = micro_batches.accelerator, state.reached(spec.pretrain)
    if model.encoder:
        model.encoder.requires_grad_(not (spec.freeze_encoder and (meta or spec.encoder_from))).train()
    for batch in micro_batches(state.next_batch()):  # All but the last run under no_sync.
        context, queries = tasks.draw(batch.indices, batch.positions, "train", state.step, augment=True)
        with accelerator.autocast():
            losses, wrong_signs = task_losses(spec, model, context, queries, spec.inner.steps if meta else 0)
        loss = losses.mean()
        accelerator.backward(loss * batch.weight)
        batch.record(loss=loss, **{"meta_loss" if meta else "supervised_loss": loss}, sign_error=wrong_signs.mean())
    return micro_batches.means


def part_size(spec: Spec, device: torch.device) -> int | None:
    """The most shapes that go through the model at once. Batch normalisation has to see them all."""
    return max(1, CPU_QUERIES // spec.queries) if device.type == "cpu" and not spec.uses_batch_statistics else None


@torch.no_grad()
def calibrate(model: MetaSDF, tasks: Tasks, device: torch.device) -> None:
    """Measure the statistics of a fixed norm on a few clouds, the same on every process."""
    if model.encoder and model.encoder.spec.norm == "fixed":
        places = torch.arange(CALIBRATION_SHAPES, device=device)
        context, _ = tasks.draw(places % len(tasks.shapes), places, "calibration")
        model.encoder(context[..., :3], calibrate=True)


def new_model(run: Run[Spec], tasks: Tasks, start: Checkpoint | None) -> MetaSDF:
    """A model to train. Unless it continues from `start`, it takes the parts that the spec names."""
    spec, device = run.spec, run.accelerator.device
    torch.manual_seed(spec.seed)
    model = MetaSDF(spec.encoder, spec.decoder, spec.inner).to(device)
    if start:
        return model
    if spec.freeze_encoder and not (spec.pretrain or spec.encoder_from or spec.init_from):
        raise UserError("freeze_encoder would freeze random weights. Set pretrain or encoder_from as well.")
    calibrate(model, tasks, device)
    for part, path in (("encoder", spec.encoder_from), ("decoder", spec.decoder_from)):
        if path:
            run.read(path).part(part).load_weights(getattr(model, part))
            log.info(f"The {part} starts from {path}.")
    return model


def train(run: Run[Spec]) -> None:
    spec, accelerator = run.spec, run.accelerator
    start = run.starting_point()
    shapes = load_parts(spec, run.folder, run.lineage(start), training=True)
    run.failed |= shapes.unusable
    MeshFiles(run.folder / "meshes", [shape.name for shape in shapes.test]).check()
    tasks = Tasks(spec, shapes.train, accelerator.device)
    names = [shape.name for shape in shapes.val]
    chosen = set(seeded_share(names, spec.batch_size * (spec.val_batches or len(names)), spec.split_seed))
    val_tasks = Tasks(spec, [x for x in shapes.val if x.name in chosen], accelerator.device) if names else None
    if spec.uses_batch_statistics:
        log.warning("With encoder.norm: batch, results depend on the number of processes and on accumulation.")

    model = new_model(run, tasks, start)
    if model.encoder:  # Not the decoder: the inner loop needs second derivatives, which compiled code lacks.
        compile_if_asked(accelerator, model.encoder)
    # The inner loop calls the model's parts, so it has no use for the wrapper. That still exchanges the gradients.
    wrapper, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), fused=True))
    state, max_shapes = TrainState(spec, len(shapes.train)), part_size(spec, accelerator.device)
    micro_batches = MicroBatches(accelerator, wrapper, state, max_shapes, "queries or encoder.voxels")
    evaluations = {"val": spec.eval_every if val_tasks else None}
    notes = {"shapes": shapes.note(), **shapes.splits}

    with Checkpointer(run, model, optimizer, state, start, evaluations, notes) as checkpointer:
        if isinstance(spec.pretrain, int) and spec.pretrain >= state.last_step:
            log.info(f"pretrain is {spec.pretrain}, so all of this run is supervised and nothing is meta-trained.")
        while True:
            if checkpointer.should_evaluate and val_tasks:
                with checkpointer.evaluating():
                    scores = validate(run, model, val_tasks)
                    accelerator.log(scores, step=state.step)
                    checkpointer.record_evaluation(scores["val/loss"])
            if state.finished:
                break
            optimizer.zero_grad()
            losses = forward_backward(spec, model, tasks, state, micro_batches)
            if state.reached(spec.pretrain) != model.meta_trained:
                optimizer.state.clear()  # The loss is now another one, so Adam starts afresh.
                model.meta_trained.logical_not_()
            if spec.max_grad_value:
                accelerator.clip_grad_value_(model.parameters(), spec.max_grad_value)
            optimizer.param_groups[0]["lr"] = lr = spec.lr.rate(state)
            optimizer.step()
            state.advance(losses["loss"])
            accelerator.log(losses | {"lr": lr}, step=state.step)
            checkpointer.save_if_due()
    evaluate(run, model.eval(), state.step, shapes.test, shapes.is_held_out)


@torch.no_grad()
def validate(run: Run[Spec], model: MetaSDF, tasks: Tasks) -> dict[str, float]:
    """The outer loss on the same draws every time."""
    items = {}
    for index in run.share(range(len(tasks.shapes))):
        shape_ids = torch.tensor([index], device=run.accelerator.device)
        context, queries = tasks.draw(shape_ids, shape_ids, "val")
        loss, wrong_signs = task_losses(
            run.spec, model, context, queries, run.spec.inner.steps if model.meta_trained else 0
        )
        items[str(index)] = {"val/loss": loss.item(), "val/sign_error": wrong_signs.item()}
    return means(run.gather(items).values())


@torch.no_grad()
def reconstruct(spec: Spec, model: MetaSDF, context: Tensor, adapted: bool = True) -> "Trimesh":
    """The closed mesh for one [P, 4] context, both in the model's frame."""
    points, weights = context[None, :, :3], None
    volumes = model.encode(points[:, : spec.points])
    if adapted and model.meta_trained:
        num_steps = spec.inner.steps if spec.adapt_steps is None else spec.adapt_steps
        inputs = Chunks(len(context)).map(lambda part: model.inputs(volumes, points[:, part]), len(context))
        weights = [x[0] for x in adapt(spec, model, torch.cat(inputs, dim=1), context[None, :, 3], num_steps)]
    field = model.field(volumes, weights, 4 * spec.resolution**2)  # About as many nodes lie near a surface.
    return extract_mesh(
        lambda points: model.sdf(field(points[None]))[0], spec.resolution, spec.bound, device=context.device
    )


def read_input(spec: Spec, path: Path) -> Scan | tuple[Tensor, Frame]:
    """A scan, or else a context and its frame."""
    is_robust, within = spec.scan.method == "robust", 1.5 * spec.bound if spec.normalized else None
    scan = read_scan(path, spec.scan, "closed" if spec.align else None, None, within) if is_robust else None
    return scan or read_context(path, spec, spec.max_points, spec.normalized)


def fit(spec: Spec, model: MetaSDF, seen: Scan | tuple[Tensor, Frame]) -> tuple["Trimesh", Fit]:
    """The mesh for one input, and its frame and how well it fits."""
    if not isinstance(seen, Scan):
        mesh = reconstruct(spec, model, seen[0].to(model.meta_trained.device))
        return mesh, Fit(seen[1]).measure(Scan.of_rows(seen[0].numpy(), seen[1]), mesh)
    turning = None if spec.normalized else model.alignment
    scan = seen.moved(Frame.around(seen.points, turning.rotation_of(seen.points))) if turning else seen
    (context, frame), noise = context_of(scan, spec, spec.max_points, spec.normalized), 0.0
    mesh = unrefined = reconstruct(spec, model, context.to(model.meta_trained.device))
    mesh.vertices = frame.restore(mesh.vertices)
    if spec.scan.detail and len(mesh.faces):
        mesh, noise = surface_of(scan, field_of_mesh(mesh, bound_around(scan.points)), spec.resolution)
    result = Fit(scan.frame).measure(scan, mesh, noise, unrefined, whole=True)
    if result.doubts and not spec.normalized and (standing := seen.off_support(spec.scan)):
        return fit(spec, model, standing)
    return mesh, result


def mesh_from(spec: Spec, model: MetaSDF, path: str | Path) -> "Trimesh":
    """For a notebook: what `predict` makes of a file."""
    mesh, found = fit(spec, model, read_input(spec, Path(path)))
    mesh.vertices = found.frame.restore(mesh.vertices)
    return mesh


def assess(
    spec: Spec, model: MetaSDF, shape: Shape, files: MeshFiles, pictured: bool
) -> tuple[dict[str, float], list[Panel]]:
    """Write a shape's mesh from one cloud, and score it before and after adaptation."""
    context, frame = Tasks(spec, [shape], model.meta_trained.device).test_context(0)
    meshes = {"": reconstruct(spec, model, context), "_unadapted": reconstruct(spec, model, context, adapted=False)}
    for mesh in meshes.values():
        mesh.vertices = frame.restore(mesh.vertices)
    files.write(shape.name, meshes[""], shape.frame())
    solid = shape.solid()
    scores = occupancy_scores(shape, solid, list(meshes.values()), spec.f_score_distance)
    panels = panels_beside(solid, meshes[""], frame.restore(context[:, :3].cpu().numpy())) if pictured else []
    return {name + suffix: x[name] for name in scores[0] for suffix, x in zip(meshes, scores, strict=True)}, panels


def evaluate(run: Run[Spec], model: MetaSDF, step: int, shapes: list[Shape], held_out: bool = True) -> None:
    """Score every held-out shape, and write the report."""
    spec, by_name = run.spec, {shape.name: shape for shape in shapes}
    files = MeshFiles(run.folder / "meshes", list(by_name)).check({x.name: x.sources() for x in shapes})
    pictured = seeded_share(list(by_name), NUM_PICTURES, spec.split_seed)
    if not model.meta_trained:
        log.info("This model is not meta-trained, so nothing is adapted.")
    sources = [file for shape in shapes for file in shape.sources()]
    work = Results[tuple[dict[str, float], list[Panel]]](run, "Evaluating", sorted(by_name), model, sources, [Panel])
    for name in work.remaining():
        work[name] = assess(spec, model, by_name[name], files, name in pictured)
    results, example = work.gather(), example_file(shapes)
    items = {name: results[name][0] for name in sorted(results, key=lambda x: -results[x][0].get("chamfer_l1", 0))}
    pictures = {files.stems[name]: panels for name, (_, panels) in results.items() if panels}
    if step >= TRIAL_STEPS:
        run.failed |= files.missing()
    then = ["predict", "--input", example] if example else []
    run.finish(step, means(items.values()), items, pictures, {"Meshes": files.folder}, then, held_out)


def predict(run: Run[Spec], model: MetaSDF, checkpoint: Checkpoint) -> None:
    """A mesh for each input, at its own position and scale."""
    spec, inputs = run.spec, shape_inputs(run)
    if not inputs:
        raise UserError("predict needs --input with one or more point clouds or meshes.")
    meshes = MeshFiles.of_inputs(run.args.output or run.folder / "predictions", inputs)
    files = FitFiles(meshes, inputs, spec, "Does it show a whole shape, turned like the training shapes?")
    add_alignment(spec, model, checkpoint)
    files.finish(fit_each(run, model, inputs, partial(read_input, spec), partial(fit, spec, model), files))


def add_alignment(spec: Spec, model: MetaSDF, checkpoint: Checkpoint) -> MetaSDF:
    """So that inputs are turned as the training shapes were."""
    if spec.align and not spec.normalized:
        spec.scan.require_turning(spec.align)
        model.alignment = Alignment.required(checkpoint, spec.data)
    return model


def restore(spec: Spec, checkpoint: Checkpoint) -> MetaSDF:
    model = MetaSDF(spec.encoder, spec.decoder, spec.inner)
    checkpoint.load_weights(model)
    return model.eval()


def load_run(path: str | Path) -> tuple[Spec, MetaSDF]:
    """For a notebook: the spec and the trained model, on the CPU, of a run or of one of its checkpoints."""
    spec, checkpoint = cli.open_run(Spec, path)
    return spec, add_alignment(spec, restore(spec, checkpoint), checkpoint)


def main(argv: Sequence[str] | None = None) -> None:
    with cli.command_line():
        args, spec = cli.parse(Spec, __file__, __doc__, SPECS / "metasdf", legacy, argv)
        read_original = partial(legacy.read_checkpoint, inner=spec.inner)
        with Run(args, spec, Accelerator(**accelerator_options(spec)), read_original) as run:
            if args.command == "evaluate" and args.input:
                parts = load_parts(spec, run.folder, run.past(), training=False)
                return evaluate_as_metasdf(run, parts.test, NUM_PICTURES)
            if args.command == "train":
                return train(run)
            if args.command == "prepare":
                return prepare_shapes(spec, run.folder, args.output)
            checkpoint = run.checkpoint()
            model = restore(spec, checkpoint).to(run.accelerator.device)
            if args.command == "evaluate":
                shapes = load_parts(spec, run.folder, [checkpoint], training=False)
                run.failed |= shapes.unusable
                evaluate(run, model, checkpoint.step, shapes.test, shapes.is_held_out)
            elif args.command == "predict":
                predict(run, model, checkpoint)
            elif run.is_main:
                file = legacy.write_checkpoint(args.output, checkpoint, spec.model_dump(mode="json"))
                log.info(f"Checkpoint: {file}")


if __name__ == "__main__":
    main()
