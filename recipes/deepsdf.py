"""DeepSDF (Park et al. 2019): learn a space of shapes, then fit, complete and blend shapes in it.

    accelerate launch recipes/deepsdf.py --spec demo
    accelerate launch recipes/deepsdf.py --spec fast --set data=MESHES
    accelerate launch recipes/deepsdf.py predict --run runs/deepsdf/fast --input scan.ply
    accelerate launch recipes/deepsdf.py predict --spec single --input scan.ply
    accelerate launch recipes/deepsdf.py -e EXPERIMENT -c latest

One decoder maps a shape's code and a point to the signed distance from that shape, negative inside. The decoder
and the codes of the training shapes are learnt together; a new shape gets its code by gradient descent.
"""

# Axes: S training shapes, B of a batch, N samples per shape, L code length.
# Points are in the unit sphere unless said otherwise.

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

import common.threads  # noqa: F401  Before torch: keeps its threads from spinning on a busy machine.

# isort: split
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from common import cli, draws
from common.batches import MicroBatches, retry_on_out_of_memory
from common.checkpointer import Checkpointer
from common.checkpoints import Checkpoint
from common.console import log
from common.devices import accelerator_options, compile_if_asked
from common.memory import Chunks
from common.run import Run
from common.schedules import Schedule
from common.spec import Interval, Settings
from common.state import TrainState
from recipes import SPECS
from recipes.commands.codes import CodeSpec, TrainingShapes, code_command
from recipes.data.shapes.observations import Observations
from recipes.data.shapes.sdf_samples import SampleStore
from recipes.legacy import deepsdf as legacy
from recipes.models.deepsdf import NUM_BENDS, Decoder, DecoderSpec, ShapeSpace, bent

if TYPE_CHECKING:
    from trimesh import Trimesh

UNLIMITED = 1 << 40
CPU_CHUNK_BYTES = 8 << 20
"""On a CPU, samples go through the decoder in chunks whose activations, per layer, stay in the cache."""


class FitSpec(Settings):
    """How a new shape gets its code from signed distances. For clouds, see `scan`."""

    steps: PositiveInt = 500
    """Adam steps. The paper has 800."""
    samples: PositiveInt = 512
    """Fresh samples in each. The paper has 8000."""
    lr: PositiveFloat = 1e-2
    """The learning rate, which drops to a tenth half way. The paper has 5e-3."""
    code_weight: NonNegativeFloat = 1e-4
    """Weight of the code's mean square."""
    squared: bool = False
    """Minimise the root mean square of the errors, not their mean: better on outliers, as Chamfer distance asks."""
    start: Literal["zero", "nearest"] = "zero"
    """Start close to zero, as the paper does, or from the training code that fits best."""


class Spec(CodeSpec):
    model_keys = (*CodeSpec.model_keys, "code_length", *(f"decoder.{key}" for key in DecoderSpec.architecture))
    inference_keys = (*CodeSpec.inference_keys, "fit", "norms_every")
    start_keys = ("init_from", "code_init_std")

    decoder: DecoderSpec = DecoderSpec()
    """The network."""
    code_length: PositiveInt = 256
    """Numbers in a shape's code."""
    code_init_std: NonNegativeFloat = 1.0
    """About the norm that codes start with."""
    code_bound: PositiveFloat | None = 1.0
    """A longer code is scaled back to this norm when it is used."""
    code_weight: NonNegativeFloat = 1e-4
    """Weight of the codes' mean norm. It is reached after 100 epochs."""
    samples_per_shape: PositiveInt = 16384
    """Samples of each shape in a batch, half of them inside."""
    clamp_distance: PositiveFloat = 0.1
    """Distances are clamped to ± this, so that the decoder's capacity goes to the surface."""
    clamp_prediction: bool = True
    """As in the paper, a prediction beyond clamp_distance gets no gradient. If false, it does while it is wrong."""
    warp: NonNegativeFloat = 0.0
    """Bend each training shape anew at each step, by cubic terms up to this size. Small sets then generalise."""
    eikonal_weight: NonNegativeFloat = 0.0
    """Weight of the eikonal loss, which keeps the norm of the spatial gradient near 1."""
    max_grad_norm: PositiveFloat | None = None
    """The decoder's gradient is clipped to this norm."""
    decoder_lr: Schedule = Schedule(kind="step", initial=5e-4, interval=500)
    """The decoder's learning rate: a number or a schedule."""
    code_lr: Schedule = Schedule(kind="step", initial=1e-3, interval=500)
    """The codes' learning rate."""
    norms_every: Interval | None = 100
    """Steps (or epochs) between the norms of weights and gradients in TensorBoard."""
    fit: FitSpec = FitSpec()
    """How a new shape gets its code from signed distances."""

    @model_validator(mode="after")
    def _wide_enough(self) -> Self:
        self.decoder.input_widths(self.code_length)
        if self.warp and self.code_length < NUM_BENDS:
            raise ValueError(f"warp needs a code_length of {NUM_BENDS} or more; raise that, or set warp to 0")
        return self


def new_model(spec: Spec, num_shapes: int) -> ShapeSpace:
    """Any module can be the decoder. It maps [B, L] codes and [B, N, 3] points to [B, N] signed distances.

    In training it also gets [B, N] random integers, from which to choose its dropout masks. With another
    decoder, give `chunk_size` its width, and put its keys in place of those of `spec.decoder`.
    """
    torch.manual_seed(spec.seed)
    decoder = Decoder(spec.decoder, spec.code_length)
    latents = torch.randn(num_shapes, spec.code_length) * spec.code_init_std / math.sqrt(spec.code_length)
    return ShapeSpace(decoder, latents, spec.code_bound, spec.clamp_distance, spec.warp)


def loss_terms(
    spec: Spec, decoder: nn.Module, codes: Tensor, samples: Tensor, dropout_keys: Tensor, epoch: int
) -> dict[str, Tensor]:
    """Each term summed over [B, N, 4] samples (x, y, z, distance) of the shapes with [B, L] codes."""
    band = spec.clamp_distance
    points = samples[..., :3].requires_grad_(spec.eikonal_weight > 0)
    true_sdf = samples[..., 3]
    sdf = decoder(codes, points, dropout_keys)  # [B, N]
    if spec.clamp_prediction:
        sdf = sdf.clamp(-band, band)
    terms = {
        "sdf_loss": violation(sdf, true_sdf, true_sdf, band).sum(),
        "code_loss": spec.code_weight * min(1, epoch / 100) * samples.shape[1] * codes.norm(dim=1).sum(),
    }
    if spec.eikonal_weight:
        (slopes,) = torch.autograd.grad(sdf.clamp(-band, band).sum(), points, create_graph=True)  # [B, N, 3]
        terms["eikonal_loss"] = spec.eikonal_weight * (1 - slopes.norm(dim=-1)).square().sum()
    return terms


def violation(sdf: Tensor, lowest: Tensor, highest: Tensor, band: float) -> Tensor:
    """How far `sdf` lies outside its bounds. A bound beyond ±band says only "at least that far"."""
    too_low = (lowest.clamp(max=band) - sdf).relu() * (lowest > -band)
    too_high = (sdf - highest.clamp(min=-band)).relu() * (highest < band)
    return too_low + too_high


def chunk_size(spec: Spec, device: torch.device) -> int:
    """Samples that go through the decoder at once. Batch normalisation has to see them all."""
    cached = device.type == "cpu" and not spec.decoder.has_batch_norm
    return max(256, CPU_CHUNK_BYTES // (4 * max(spec.decoder.dims))) if cached else UNLIMITED


@retry_on_out_of_memory
def forward_backward(
    spec: Spec,
    decoder: nn.Module,
    model: ShapeSpace,
    store: SampleStore,
    state: TrainState,
    micro_batches: MicroBatches,
) -> dict[str, float]:
    """Leave the next batch's gradient on the `model`, whose prepared `decoder` this is. Returns the losses."""
    accelerator = micro_batches.accelerator
    chunk = chunk_size(spec, store.device)
    shape_ids = state.next_batch().to(accelerator.device, non_blocking=True)  # [B]
    # Only this copy's gradient goes between processes, not that of the whole table.
    codes = model.codes(shape_ids).requires_grad_()  # [B, L]

    for batch in micro_batches(shape_ids, leaves=[codes]):  # This process's share, under no_sync.
        keys = batch.integers(spec.samples_per_shape, "samples")  # [B, N]
        samples = store.draw(batch.indices, keys)  # [B, N, 4]
        code_shifts: Tensor | float = 0.0
        if spec.warp:
            # The code is told how its shape was bent, so the space comes to hold all such bent shapes.
            bends = spec.warp * (2 * batch.uniform(NUM_BENDS, "warp") - 1)
            samples[..., :3] = bent(samples[..., :3], bends)
            code_shifts = F.pad(bends, (spec.code_length - NUM_BENDS, 0))  # [B, L]
        # A key's remainder chose the sample; its high bits choose the dropout masks.
        for rows, masks in zip(samples.split(chunk, 1), (keys >> 24).split(chunk, 1), strict=True):
            with accelerator.autocast():
                own_codes = codes[batch.span] + code_shifts
                sums = loss_terms(spec, decoder, own_codes, rows.detach(), masks, state.epochs_done + 1)
            terms = {name: total / keys.numel() for name, total in sums.items()}
            loss = sum(terms.values())
            accelerator.backward(loss * batch.weight)
            batch.record(loss=loss, **terms)

    with torch.no_grad():
        assert codes.grad is not None
        latents = model.latents  # [S, L]
        latents[shape_ids] = codes  # Keeps them within code_bound.
        latents.grad = torch.zeros_like(latents) if latents.grad is None else latents.grad
        latents.grad.index_add_(0, shape_ids, codes.grad)
    return micro_batches.means


def train(run: Run[Spec]) -> None:
    spec = run.spec
    accelerator = run.accelerator
    start = run.starting_point()
    shapes = TrainingShapes(run, start)
    if spec.decoder.has_batch_norm:
        log.warning("With batch normalisation, results depend on the number of processes and on accumulation.")
    model = new_model(spec, shapes.count).to(accelerator.device)
    groups = [{"params": list(model.decoder.parameters())}, {"params": [model.latents]}]
    decoder, optimizer = accelerator.prepare(model.decoder, torch.optim.Adam(groups, fused=True))
    state = TrainState(spec, shapes.count, drop_last=True)
    max_shapes = max(1, chunk_size(spec, accelerator.device) // spec.samples_per_shape)
    micro_batches = MicroBatches(accelerator, decoder, state, max_shapes, "samples_per_shape")

    with Checkpointer(run, model, optimizer, state, start, shapes.evaluations, shapes.notes) as checkpointer:
        if start is None:
            checkpointer.tracker.graph(model.decoder, [model.latents[:1].detach(), model.latents.new_zeros(1, 8, 3)])
        if not spec.eikonal_weight:  # Compiled code has no second derivatives.
            compile_if_asked(accelerator, model.decoder)
        while True:
            if checkpointer.should_evaluate:
                shapes.validate(checkpointer, model, fit)
            if state.finished:
                break
            optimizer.zero_grad()
            losses = forward_backward(spec, decoder, model, shapes.samples, state, micro_batches)
            if spec.max_grad_norm:
                accelerator.clip_grad_norm_(decoder.parameters(), spec.max_grad_norm)
            rates = {"decoder_lr": spec.decoder_lr.rate(state), "code_lr": spec.code_lr.rate(state)}
            for group, rate in zip(optimizer.param_groups, rates.values(), strict=True):
                group["lr"] = rate
            optimizer.step()
            state.advance(losses["loss"])
            code_norm = model.latents.detach().norm(dim=1).mean().item()
            accelerator.log(losses | rates | {"code_norm": code_norm}, step=state.step)
            if state.every(spec.norms_every):
                checkpointer.tracker.norms(state.step, model)
            checkpointer.save_if_due()
    shapes.finish(state.step, model, fit)


def fit(
    spec: Spec, model: ShapeSpace, seen: Observations, num_steps: int | None = None
) -> tuple[Tensor, Tensor, list[float]]:
    """The [L] code that best explains `seen`, the [4] pose that takes the input to its shape, and each step's loss."""
    num_steps = num_steps or spec.fit.steps
    device = model.latents.device
    band = spec.clamp_distance
    chunks = Chunks(UNLIMITED)
    groups = [torch.from_numpy(rows).float().to(device) for rows in seen.groups]
    # Where the frame is a guess, a shift and the logarithm of a scale are fitted too.
    pose = torch.zeros(4, device=device, requires_grad=seen.frame_is_a_guess)

    def draw(step: int, count: int) -> Tensor:
        places = torch.arange(len(groups), device=device)
        keys = draws.integers(places, math.ceil(count / len(groups)), spec.seed, "fit", step)
        return torch.cat([rows[key % len(rows)] for rows, key in zip(groups, keys, strict=True)])  # [N, 5]

    def placed(rows: Tensor) -> Tensor:
        return (rows[:, :3] + pose[:3]) * pose[3].exp()

    def error(code: Tensor, rows: Tensor) -> Tensor:
        # Distances are judged at the input's scale, or shrinking it would always pay.
        sdf = chunks.cat(model.field(code), placed(rows)) / pose[3].exp()
        errors = violation(sdf.clamp(-band, band) if spec.clamp_prediction else sdf, rows[:, 3], rows[:, 4], band)
        return errors.norm() / len(errors) ** 0.5 if spec.fit.squared else errors.mean()

    code = torch.from_numpy(draws.generator(spec.seed, "fit").normal(0, 0.01, spec.code_length)).float().to(device)
    if spec.fit.start == "nearest":
        with torch.no_grad():
            rows = draw(-1, 512)
            candidates = model.latents[:: math.ceil(len(model.latents) / 256)]
            code = min(candidates, key=lambda candidate: error(candidate, rows).item()).clone()
    unknowns = [code.requires_grad_(), pose] if seen.frame_is_a_guess else [code.requires_grad_()]
    optimizer = torch.optim.Adam(unknowns, fused=True)
    losses = []

    def backward(rows: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = error(code, rows) + spec.fit.code_weight * code.square().mean()
        if seen.frame_is_a_guess:  # Like every training shape, the surface must stay in the unit sphere.
            loss = loss + 0.1 * (placed(groups[0]).norm(dim=1).max() - seen.radius).relu()
        loss.backward(inputs=unknowns)
        return loss.detach()

    for step in range(num_steps):
        optimizer.param_groups[0]["lr"] = spec.fit.lr if step < num_steps // 2 else spec.fit.lr / 10
        losses.append(chunks.retry(partial(backward, draw(step, spec.fit.samples)), spec.fit.samples))
        optimizer.step()
    return code.detach(), pose.detach(), torch.stack(losses).tolist()


def restore(spec: Spec, checkpoint: Checkpoint) -> ShapeSpace:
    model = new_model(spec, len(checkpoint.model.get("latents", ())))
    checkpoint.load_weights(model)
    return model.eval()


def load_run(path: str | Path) -> tuple[Spec, ShapeSpace]:
    """For a notebook: the spec and the trained model, on the CPU, of a run, a checkpoint or an experiment."""
    spec, checkpoint = legacy.open_experiment(Spec, path) or cli.open_run(Spec, path)
    return spec, restore(spec, checkpoint)


def mesh_of(spec: Spec, model: ShapeSpace, code: Tensor, resolution: int) -> "Trimesh":
    """For a notebook: the shape of an [L] code, in the unit sphere."""
    return model.mesh(code, resolution)


def main(argv: Sequence[str] | None = None) -> None:
    with cli.command_line():
        args, spec = cli.parse(Spec, __file__, __doc__, SPECS / "deepsdf", legacy, argv)
        with Run(args, spec, Accelerator(**accelerator_options(spec)), legacy.read_checkpoint) as run:
            if args.command == "train" and spec.prior:  # Without one, as in `single`, there is no model.
                train(run)
            else:
                code_command(run, restore, fit)


if __name__ == "__main__":
    main()
