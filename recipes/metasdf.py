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
from typing import TYPE_CHECKING, Self

import common.threads  # noqa: F401  Before torch: keeps its threads from spinning on a busy machine.

# isort: split
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from common import cli
from common.batches import MicroBatches, retry_on_out_of_memory
from common.checkpointer import Checkpointer
from common.checkpoints import Checkpoint
from common.console import log
from common.devices import accelerator_options, compile_if_asked
from common.errors import UserError
from common.memory import Chunks
from common.run import Run
from common.schedules import Schedule
from common.spec import Interval, Location
from common.state import TrainState
from recipes import SPECS
from recipes.commands.few_shot import FewShotSpec, TrainingTasks, few_shot_command, mesh_of_file
from recipes.legacy import metasdf as legacy
from recipes.models.meshing import extract_mesh
from recipes.models.metasdf import DecoderSpec, InnerSpec, MetaSDF

if TYPE_CHECKING:
    from trimesh import Trimesh

CPU_QUERIES = 8192
"""On a CPU, a micro-batch has about this many queries at most."""
CALIBRATION_SHAPES = 4


class Spec(FewShotSpec):
    model_keys = (*FewShotSpec.model_keys, "inner.rates", *(f"decoder.{key}" for key in DecoderSpec.architecture))
    input_keys = (*FewShotSpec.input_keys, "inner.divisor", "inner.huber")
    inference_keys = (*FewShotSpec.inference_keys, "adapt_steps")
    start_keys = ("init_from", "encoder_from", "decoder_from")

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
    adapt_steps: NonNegativeInt | None = None
    """evaluate, predict: inner steps, if not as many as in training."""

    @model_validator(mode="after")
    def _fits_the_encoder(self) -> Self:
        plain_options = self.decoder.kind == "pe" or self.decoder.loss == "composite" or self.context == "dense"
        if self.encoder.kind != "none" and plain_options:
            raise ValueError("decoder.kind: pe, decoder.loss: composite and context: dense need encoder.kind: none")
        if self.inner.huber and self.decoder.loss == "composite":
            raise ValueError("inner.huber needs decoder.loss: l1")
        if self.encoder.kind == "none" and (self.encoder_from or self.freeze_encoder):
            raise ValueError("encoder_from and freeze_encoder need an encoder, and encoder.kind is none")
        return self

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


def inner_losses(spec: Spec, model: MetaSDF, outputs: Tensor, true_sdf: Tensor) -> Tensor:
    """[B] what the inner steps lower."""
    if unit := spec.inner.huber:
        return F.huber_loss(model.sdf(outputs) / unit, true_sdf / unit, reduction="none").mean(dim=1)
    scale = spec.points / spec.inner.divisor if model.encoder else 1.0
    return scale * shape_losses(model, outputs, true_sdf, model.inner_sigma)


def adapt(spec: Spec, model: MetaSDF, inputs: Tensor, true_sdf: Tensor, num_steps: int) -> list[Tensor]:
    """The inner loop: each shape's own decoder, after gradient steps on its [B, P, F] inputs and [B, P] distances.

    The steps are differentiable, unless this is called under `torch.no_grad`.
    """
    differentiable = torch.is_grad_enabled()
    weights = [tensor.expand(len(inputs), *tensor.shape) for tensor in model.decoder.parameters()]
    chunks = Chunks(inputs.shape[1])
    num_points = inputs.shape[1]

    @torch.enable_grad()
    def gradients_of(inputs: Tensor, true_sdf: Tensor, second_order: bool = False) -> Sequence[Tensor]:
        # A shape's loss depends on its own weights alone, so one sum gives each shape its own gradient.
        loss = inner_losses(spec, model, model.decoder(inputs, weights), true_sdf).sum()
        return torch.autograd.grad(inputs.shape[1] / num_points * loss, weights, create_graph=second_order)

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


class MetaLearner(MetaSDF):
    """Its forward pass is a whole task, inner loop and all."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec.encoder, spec.decoder, spec.inner)
        self.spec = spec

    def forward(self, context: Tensor, queries: Tensor, num_steps: int) -> tuple[Tensor, Tensor]:
        """[B] outer losses on [B, N, 4] queries after adapting on [B, P, 4] contexts, and [B] shares of wrong signs."""
        volumes = self.encode(context[..., :3])
        weights = None
        if num_steps:
            seen = context[:, : self.inner.points] if torch.is_grad_enabled() else context
            weights = adapt(self.spec, self, self.inputs(volumes, seen[..., :3]), seen[..., 3], num_steps)
        outputs = self.field(volumes, weights, queries.shape[1])(queries[..., :3])
        losses = shape_losses(self, outputs, queries[..., 3], self.outer_sigma, outer=True)
        wrong_signs = ((self.sdf(outputs) < 0) != (queries[..., 3] < 0)).float().mean(dim=1)
        return losses * (queries.shape[1] if self.encoder else 1), wrong_signs  # FS-SDF sums over the queries.


@retry_on_out_of_memory
def forward_backward(
    spec: Spec, model: nn.Module, tasks: TrainingTasks, state: TrainState, micro_batches: MicroBatches
) -> dict[str, float]:
    """Leave the next batch's gradient on the model, supervised or through the inner loop. Returns the losses."""
    is_meta = state.reached(spec.pretrain)
    for batch in micro_batches(state.next_batch()):  # This process's share, under no_sync.
        context, queries = tasks.draw(batch.indices, batch.positions, "train", state.step, augment=True)
        losses, wrong_signs = model(context, queries, spec.inner.steps if is_meta else 0)
        loss = losses.mean()
        micro_batches.accelerator.backward(loss * batch.weight)
        batch.record(loss=loss, **{"meta_loss" if is_meta else "supervised_loss": loss}, sign_error=wrong_signs.mean())
    return micro_batches.means


def task_scores(learner: MetaLearner, context: Tensor, queries: Tensor) -> dict[str, float]:
    """For one validation task."""
    loss, wrong_signs = learner(context, queries, learner.inner.steps if learner.meta_trained else 0)
    return {"loss": loss.item(), "sign_error": wrong_signs.item()}


def part_size(spec: Spec, device: torch.device) -> int | None:
    """The most shapes that go through the model at once. Batch normalisation has to see them all."""
    return max(1, CPU_QUERIES // spec.queries) if device.type == "cpu" and not spec.uses_batch_statistics else None


@torch.no_grad()
def calibrate(model: MetaSDF, tasks: TrainingTasks, device: torch.device) -> None:
    """Measure the statistics of a fixed norm on a few clouds, the same on every process."""
    if model.encoder and model.encoder.spec.norm == "fixed":
        places = torch.arange(CALIBRATION_SHAPES, device=device)
        context, _ = tasks.draw(places % tasks.count, places, "calibration")
        model.encoder(context[..., :3], calibrate=True)


def new_model(run: Run[Spec], tasks: TrainingTasks, start: Checkpoint | None) -> MetaLearner:
    """A model to train. Unless it continues from `start`, it takes the parts that the spec names."""
    spec = run.spec
    device = run.accelerator.device
    torch.manual_seed(spec.seed)
    model = MetaLearner(spec).to(device)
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
    spec = run.spec
    accelerator = run.accelerator
    start = run.starting_point()
    tasks = TrainingTasks(run, start)
    if spec.uses_batch_statistics:
        log.warning("With encoder.norm: batch, results depend on the number of processes and on accumulation.")
    learner = new_model(run, tasks, start)
    if learner.encoder:  # Not the decoder: the inner loop needs second derivatives, which compiled code lacks.
        compile_if_asked(accelerator, learner.encoder)
    model, optimizer = accelerator.prepare(learner, torch.optim.Adam(learner.parameters(), fused=True))
    state = TrainState(spec, tasks.count)
    max_shapes = part_size(spec, accelerator.device)
    micro_batches = MicroBatches(accelerator, model, state, max_shapes, "queries or encoder.voxels")

    with Checkpointer(run, model, optimizer, state, start, tasks.evaluations, tasks.notes) as checkpointer:
        if isinstance(spec.pretrain, int) and spec.pretrain >= state.last_step:
            log.info(f"pretrain is {spec.pretrain}, so all of this run is supervised and nothing is meta-trained.")
        was_meta = bool(learner.meta_trained)
        while True:
            if checkpointer.should_evaluate:
                tasks.validate(checkpointer, partial(task_scores, learner))
            if state.finished:
                break
            is_meta = state.reached(spec.pretrain)
            if learner.encoder:
                learner.encoder.requires_grad_(not (spec.freeze_encoder and (is_meta or spec.encoder_from))).train()
            optimizer.zero_grad()
            losses = forward_backward(spec, model, tasks, state, micro_batches)
            if is_meta != was_meta:
                optimizer.state.clear()  # The loss is now another one, so Adam starts afresh.
                learner.meta_trained.fill_(was_meta := is_meta)
            if spec.max_grad_value:
                accelerator.clip_grad_value_(model.parameters(), spec.max_grad_value)
            optimizer.param_groups[0]["lr"] = lr = spec.lr.rate(state)
            optimizer.step()
            state.advance(losses["loss"])
            accelerator.log(losses | {"lr": lr}, step=state.step)
            checkpointer.save_if_due()
    tasks.finish(state.step, learner, reconstruct)


@torch.no_grad()
def reconstruct(spec: Spec, model: MetaSDF, context: Tensor, adapted: bool = True) -> "Trimesh":
    """The closed mesh for one [P, 4] context, both in the model's frame."""
    points = context[None, :, :3]
    weights = None
    volumes = model.encode(points[:, : spec.points])
    if adapted and model.meta_trained:
        num_steps = spec.inner.steps if spec.adapt_steps is None else spec.adapt_steps
        inputs = Chunks(len(context)).map(lambda part: model.inputs(volumes, points[:, part]), len(context))
        weights = [x[0] for x in adapt(spec, model, torch.cat(inputs, dim=1), context[None, :, 3], num_steps)]
    field = model.field(volumes, weights, 4 * spec.resolution**2)  # About as many nodes lie near a surface.
    return extract_mesh(
        lambda points: model.sdf(field(points[None]))[0], spec.resolution, spec.bound, device=context.device
    )


def restore(spec: Spec, checkpoint: Checkpoint) -> MetaLearner:
    model = MetaLearner(spec)
    checkpoint.load_weights(model)
    return model.eval()


def load_run(path: str | Path) -> tuple[Spec, MetaLearner]:
    """For a notebook: the spec and the trained model, on the CPU, of a run or of one of its checkpoints."""
    spec, checkpoint = cli.open_run(Spec, path)
    model = restore(spec, checkpoint)
    model.alignment = spec.alignment_of_inputs(checkpoint)
    return spec, model


def mesh_from(spec: Spec, model: MetaSDF, path: str | Path) -> "Trimesh":
    """For a notebook: what `predict` makes of a file."""
    return mesh_of_file(spec, model, path, reconstruct)


def main(argv: Sequence[str] | None = None) -> None:
    with cli.command_line():
        args, spec = cli.parse(Spec, __file__, __doc__, SPECS / "metasdf", legacy, argv)
        read_original = partial(legacy.read_checkpoint, inner=spec.inner)
        with Run(args, spec, Accelerator(**accelerator_options(spec)), read_original) as run:
            if args.command == "train":
                train(run)
            else:
                few_shot_command(run, restore, reconstruct)


if __name__ == "__main__":
    main()
