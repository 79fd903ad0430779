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

import time
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import common.threads  # noqa: F401  Before torch: keeps its threads from spinning on a busy machine.

# isort: split
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from common import cli, draws
from common.batches import MicroBatches, retry_on_out_of_memory
from common.checkpointer import Checkpointer
from common.checkpoints import Checkpoint
from common.console import log
from common.devices import accelerator_options, compile_if_asked
from common.errors import UserError
from common.memory import Chunks
from common.resumable import Results
from common.run import TRIAL_STEPS, Run
from common.schedules import Schedule
from common.spec import Interval, Settings
from common.state import TrainState
from recipes import SPECS
from recipes.commands.fits import fit_each, predict_without_prior, shape_inputs
from recipes.commands.meshes import evaluate_as_deepsdf
from recipes.data.shapes.codes import GenerateSpec, generated, trained
from recipes.data.shapes.collection import ShapeSet, ShapeSpec, example_file, require_same_shapes, shapes_of_codes
from recipes.data.shapes.observations import Observations, observe
from recipes.data.shapes.prepared import Shape
from recipes.data.shapes.scanned import Meshes, PosedScanSpec, Scan, read_scan, with_scan_method
from recipes.data.shapes.sdf_samples import SampleStore
from recipes.data.splits import seeded_share
from recipes.evaluation.fits import FIT_CLASSES, Fit
from recipes.evaluation.panels import Panel
from recipes.evaluation.shapes import ShapeScores, figures, pictures_of, sdf_error, summarize, worst_first
from recipes.legacy import deepsdf as legacy
from recipes.models.deepsdf import NUM_BENDS, DecoderSpec, ShapeSpace, bent, bounded
from recipes.models.geometry import RADIUS, Frame
from recipes.models.meshing import MAX_RESOLUTION, SignedDistance, extract_mesh
from recipes.models.scans.shape_prior import ShapePrior
from recipes.models.scans.surface import bound_around, surface_of
from recipes.outputs.fits import FitFiles
from recipes.outputs.meshes import MeshFiles

if TYPE_CHECKING:
    from trimesh import Trimesh

CPU_CHUNK_BYTES = 8 << 20
"""On a CPU, samples go through the decoder in chunks whose activations, per layer, stay in the cache."""
NUM_PICTURES = 12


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


class Spec(ShapeSpec):
    scores_others = True
    model_keys = ("align", "code_length", *(f"decoder.{key}" for key in DecoderSpec.architecture))
    start_keys = ("init_from", "code_init_std")
    private_keys = ("viewpoint", "generate")
    inference_keys = (
        *("fit", "resolution", "f_score_distance", "partial", "viewpoint", "normalized", "blend", "norms_every"),
        *("eval_train_every", "eval_train_shapes", "eval_test_shapes", "eval_fit_steps", "eval_resolution"),
        *("true_meshes", "memory_gb", "test_split", "scan", "prior", "generate"),
    )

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
    """Distances beyond this count as this, which spends the decoder near the surface."""
    clamp_prediction: bool = True
    """As in the paper, a prediction beyond clamp_distance gets no gradient. If false, it does while it is wrong."""
    warp: NonNegativeFloat = 0.0
    """Bend each training shape anew at each step, by cubic terms up to this size. Small sets then generalise."""
    eikonal_weight: NonNegativeFloat = 0.0
    """Weight of the term that asks for a slope of 1."""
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

    @model_validator(mode="after")
    def _wide_enough(self) -> Self:
        self.decoder.input_widths(self.code_length)
        if self.warp and self.code_length < NUM_BENDS:
            raise ValueError(f"warp needs a code_length of {NUM_BENDS} or more; raise that, or set warp to 0")
        return self

    @classmethod
    def upgraded(cls, stored: dict[str, Any]) -> dict[str, Any]:
        fit = stored.get("fit", {})
        return with_scan_method(stored, (fit.get("start"), fit.get("lr"), fit.get("squared")) == ("zero", 5e-3, False))


def loss_terms(
    spec: Spec, decoder: nn.Module, codes: Tensor, samples: Tensor, dropout_keys: Tensor, epoch: int
) -> dict[str, Tensor]:
    """Each term summed over [B, N, 4] samples (x, y, z, distance) of the shapes with [B, L] codes."""
    band = spec.clamp_distance
    points, true_sdf = samples[..., :3].requires_grad_(spec.eikonal_weight > 0), samples[..., 3]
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
    return max(256, CPU_CHUNK_BYTES // (4 * max(spec.decoder.dims))) if cached else 1 << 40


@retry_on_out_of_memory
def forward_backward(
    spec: Spec, decoder: nn.Module, latents: Tensor, store: SampleStore, state: TrainState, micro_batches: MicroBatches
) -> dict[str, float]:
    """Leave the next batch's gradient on the decoder and the [S, L] `latents`. Returns the loss and its terms."""
    accelerator, chunk = micro_batches.accelerator, chunk_size(spec, store.device)
    shape_ids = state.next_batch().to(accelerator.device)  # [B]
    # Only this copy's gradient goes between processes, not that of the whole table.
    codes = bounded(latents.detach()[shape_ids], spec.code_bound).requires_grad_()  # [B, L]

    for batch in micro_batches(shape_ids, leaves=[codes]):  # All but the last run under no_sync.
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
        latents[shape_ids] = codes
        latents.grad = torch.zeros_like(latents) if latents.grad is None else latents.grad
        latents.grad.index_add_(0, shape_ids, codes.grad)
    return micro_batches.means


def train(run: Run[Spec]) -> None:
    spec, accelerator = run.spec, run.accelerator
    start = run.starting_point()
    shapes = ShapeSet(spec, run.folder, past=run.lineage(start))
    split = shapes.training_split()
    validation = shapes.validation_split(split.train)
    split.train = validation.train
    run.failed |= shapes.unusable
    require_same_shapes(split.train, start.state if start else {})
    MeshFiles(run.folder / "meshes", [shape.name for shape in split.held_out]).check()
    store = SampleStore(split.train, spec.memory_gb, accelerator.device)
    if spec.decoder.has_batch_norm:
        log.warning("With batch normalisation, results depend on the number of processes and on accumulation.")

    torch.manual_seed(spec.seed)
    model = ShapeSpace(spec.decoder, spec.code_length, len(split.train), spec.code_init_std).to(accelerator.device)
    optimizer = torch.optim.Adam(
        [{"params": list(model.decoder.parameters())}, {"params": [model.latents]}], fused=True
    )
    decoder, optimizer = accelerator.prepare(model.decoder, optimizer)
    state = TrainState(spec, len(split.train), drop_last=True)
    max_shapes = max(1, chunk_size(spec, accelerator.device) // spec.samples_per_shape)
    micro_batches = MicroBatches(accelerator, decoder, state, max_shapes, "samples_per_shape")
    watched = {"train": split.train} | (
        {"val": validation.held_out} if validation.held_out else {"test": split.held_out}
    )
    evaluations = {
        part: spec.eval_train_every if part == "train" else spec.eval_every for part in watched if watched[part]
    }
    notes = {"split": split.note, "shapes": shapes.note(split.train, split.held_out)}
    if validation.held_out:
        notes["val_split"] = validation.note

    with Checkpointer(run, model, optimizer, state, start, evaluations, notes) as checkpointer:
        if start is None:
            checkpointer.tracker.graph(model.decoder, [model.latents[:1].detach(), model.latents.new_zeros(1, 8, 3)])
        if not spec.eikonal_weight:  # Compiled code has no second derivatives.
            compile_if_asked(accelerator, model.decoder)
        while True:
            if checkpointer.should_evaluate:
                with checkpointer.evaluating():
                    validate(run, checkpointer, model, watched)
            if state.finished:
                break
            optimizer.zero_grad()
            losses = forward_backward(spec, decoder, model.latents, store, state, micro_batches)
            if spec.max_grad_norm:
                accelerator.clip_grad_norm_(decoder.parameters(), spec.max_grad_norm)
            rates = {"decoder_lr": spec.decoder_lr.rate(state), "code_lr": spec.code_lr.rate(state)}
            optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"] = rates.values()
            optimizer.step()
            state.advance(losses["loss"])
            accelerator.log(
                losses | rates | {"code_norm": model.latents.detach().norm(dim=1).mean().item()}, step=state.step
            )
            if state.every(spec.norms_every):
                checkpointer.tracker.norms(state.step, model)
            checkpointer.save_if_due()
    evaluate(run, model.eval(), state.step, split.held_out, split.is_held_out)


def fit(spec: Spec, model: ShapeSpace, seen: Observations, num_steps: int) -> tuple[Tensor, Frame, list[float]]:
    """The [L] code that best explains `seen`, the frame that takes the input to its shape, and each step's loss."""
    device, band, chunks = model.latents.device, spec.clamp_distance, Chunks(1 << 40)
    groups = [torch.from_numpy(rows).float().to(device) for rows in seen.groups]
    # Where the frame is a guess, a shift and the logarithm of a scale are fitted too.
    pose = torch.zeros(4, device=device, requires_grad=seen.frame_is_a_guess)

    def draw(step: int, count: int) -> Tensor:
        keys = draws.integers(
            torch.arange(len(groups), device=device), -(-count // len(groups)), spec.seed, "fit", step
        )
        return torch.cat([rows[key % len(rows)] for rows, key in zip(groups, keys, strict=True)])  # [N, 5]

    def placed(rows: Tensor) -> Tensor:
        return (rows[:, :3] + pose[:3]) * pose[3].exp()

    def error(code: Tensor, rows: Tensor) -> Tensor:
        # Distances are judged at the input's scale, or shrinking it would always pay.
        sdf = chunks.cat(field_of(model, code), placed(rows)) / pose[3].exp()
        errors = violation(sdf.clamp(-band, band) if spec.clamp_prediction else sdf, rows[:, 3], rows[:, 4], band)
        return errors.norm() / len(errors) ** 0.5 if spec.fit.squared else errors.mean()

    code = torch.from_numpy(draws.generator(spec.seed, "fit").normal(0, 0.01, spec.code_length)).float().to(device)
    if spec.fit.start == "nearest":
        with torch.no_grad():
            rows, candidates = draw(-1, 512), model.latents[:: -(-len(model.latents) // 256)]
            code = min(candidates, key=lambda candidate: error(candidate, rows).item()).clone()
    unknowns = [code.requires_grad_(), pose] if seen.frame_is_a_guess else [code.requires_grad_()]
    optimizer, losses = torch.optim.Adam(unknowns, fused=True), []

    def backward(rows: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = error(code, rows) + spec.fit.code_weight * code.square().mean()
        if seen.frame_is_a_guess:  # Like every training shape, the surface must stay in the unit sphere.
            loss = loss + 0.1 * (placed(groups[0]).norm(dim=1).max() - RADIUS).relu()
        loss.backward(inputs=unknowns)
        return loss.detach()

    for step in range(num_steps):
        optimizer.param_groups[0]["lr"] = spec.fit.lr if step < num_steps // 2 else spec.fit.lr / 10
        losses.append(chunks.retry(partial(backward, draw(step, spec.fit.samples)), spec.fit.samples))
        optimizer.step()
    shift, scale = pose.detach()[:3].cpu().double().numpy(), pose[3].exp().item()
    return code.detach(), seen.frame.then(Frame(shift, scale)), torch.stack(losses).tolist()


def field_of(model: ShapeSpace, code: Tensor) -> SignedDistance:
    return lambda points: model.decoder(code.to(points)[None], points[None])[0]


def mesh_of(spec: Spec, model: ShapeSpace, code: Tensor, resolution: int) -> "Trimesh":
    return extract_mesh(field_of(model, code), resolution, trusted=spec.clamp_distance, device=model.latents.device)


def assess(
    spec: Spec, model: ShapeSpace, shape: Shape, code: Tensor | None, outputs: MeshFiles, pictured: bool
) -> ShapeScores:
    """Write and score a shape's mesh. Without a `code` of its own, one is fitted to its samples."""
    samples, losses = shape.samples(), list[float]()
    if code is None:
        code, _, losses = fit(spec, model, Observations.of_samples(samples, None), spec.fit.steps)
    mesh = mesh_of(spec, model, code, spec.resolution)
    outputs.write(shape.name, mesh, shape.frame())
    result = ShapeScores.of(mesh, shape, spec.f_score_distance, losses, pictured)
    result.scores["sdf_error"] = sdf_error(field_of(model, code), samples, spec.clamp_distance, code.device)
    result.scores["code_norm"] = code.norm().item()
    return result


def validate(run: Run[Spec], checkpointer: Checkpointer, model: ShapeSpace, shapes: dict[str, list[Shape]]) -> None:
    """Score a few shapes during training: training shapes by their own codes, held-out ones by a fit."""
    spec, step, row = run.spec.model_copy(deep=True), checkpointer.state.step, dict[str, float]()
    spec.fit.steps, spec.resolution = spec.eval_fit_steps or spec.fit.steps, spec.eval_resolution or spec.resolution
    for part in checkpointer.should_evaluate:
        began, names = time.perf_counter(), [shape.name for shape in shapes[part]]
        count = spec.eval_train_shapes if part == "train" else spec.eval_test_shapes
        chosen, results = seeded_share(names, count, spec.split_seed), {}
        meshes = MeshFiles(run.folder / "meshes" / f"step-{step}" / part, chosen)
        for name in run.share(chosen):
            index = names.index(name)
            code = bounded(model.latents.detach()[index], spec.code_bound) if part == "train" else None
            results[name] = assess(spec, model, shapes[part][index], code, meshes, name in chosen[:NUM_PICTURES])
        results = run.gather(results)
        for name, figure in figures(list(results.values())).items():
            checkpointer.tracker.figure(step, f"{part}/{name}", figure)
        scores = summarize(list(results.values())) | {"seconds": time.perf_counter() - began}
        row |= {f"{part}/{name}": value for name, value in scores.items()}
    run.accelerator.log(row, step=step)
    error = row.get("val/chamfer_x1000", row.get("val/sdf_error"))
    checkpointer.record_evaluation(error, worst_first(results), pictures_of(results, meshes.stems))


def evaluate(run: Run[Spec], model: ShapeSpace, step: int, shapes: list[Shape], held_out: bool = True) -> None:
    """Fit, mesh and score every held-out shape, and write the report."""
    spec, by_name = run.spec, {shape.name: shape for shape in shapes}
    meshes = MeshFiles(run.folder / "meshes", list(by_name)).check({x.name: x.sources() for x in shapes})
    pictured = seeded_share(list(by_name), NUM_PICTURES, spec.split_seed)
    sources = [file for shape in shapes for file in shape.sources()]
    work = Results[ShapeScores](run, "Evaluating", sorted(by_name), model, sources, [ShapeScores, Panel])
    for name in work.remaining():
        work[name] = assess(spec, model, by_name[name], None, meshes, name in pictured)
    results, example = work.gather(), example_file(shapes)
    scores, pictures = summarize(list(results.values())), pictures_of(results, meshes.stems)
    if not all("chamfer_x1000" in result.scores for result in results.values()):
        log.info("Shapes that have only SdfSamples get no Chamfer distance. Set true_meshes to their meshes.")
    if step >= TRIAL_STEPS:
        run.failed |= meshes.missing()
    then = ["predict", "--input", example] if example else ["predict"]
    run.finish(step, scores, worst_first(results), pictures, {"Meshes": meshes.folder}, then, held_out)


def prior_of(spec: Spec, model: ShapeSpace) -> ShapePrior:
    return ShapePrior(model.decoder, bounded(model.latents, spec.code_bound), spec.warp, spec.clamp_distance)


def read_input(spec: Spec, path: Path) -> Scan | Observations:
    meshes: Meshes = "open" if spec.partial or spec.viewpoint else "closed" if spec.align else None
    is_robust, within = spec.scan.method == "robust", 1.5 if spec.normalized else None
    scan = read_scan(path, spec.scan, meshes, spec.viewpoint, within) if is_robust else None
    return scan or observe(path, spec.partial, spec.viewpoint, spec.normalized)


def reconstruct(spec: Spec, model: ShapeSpace, prior: ShapePrior, seen: Scan | Observations) -> tuple["Trimesh", Fit]:
    """The mesh for one input, in the model's frame, and how well it fits."""
    if isinstance(seen, Observations):
        code, frame, _ = fit(spec, model, seen, spec.fit.steps)
        mesh = mesh_of(spec, model, code, spec.resolution)
        return mesh, Fit(frame, code).measure(Scan.of_observations(seen).taken_to(frame), mesh).rate_code(prior)
    rows, random = seen.rows(), draws.generator(spec.seed, "fit")
    found = prior.fit(rows, spec.scan.free * (not spec.normalized), spec.scan.starts, spec.scan.detail, random)
    scan, code, noise = seen.placed(found.poses), prior.code_alone(found, rows), 0.0
    mesh = unrefined = mesh_of(spec, model, code, 48 if spec.scan.detail else spec.resolution)
    if spec.scan.detail:
        mesh, noise = surface_of(scan, prior.field_of(found, rows, bound_around(scan.points)), spec.resolution)
    result = Fit(scan.frame, code).measure(scan, mesh, noise, unrefined).rate_code(prior, judged=True)
    if result.doubts and not spec.normalized and (standing := seen.off_support(spec.scan)):
        return reconstruct(spec, model, prior, standing)
    return mesh, result


def predict(run: Run[Spec], model: ShapeSpace, checkpoint: Checkpoint) -> None:
    """A mesh for each input at its own position and scale, and those that `generate` and `blend` ask for."""
    spec, inputs = run.spec, shape_inputs(run)
    if spec.blend and len(inputs) < 2:
        raise UserError("blend needs two or more files after --input, to blend between.")
    if inputs and not spec.normalized:
        spec.scan.require_turning(spec.align)
    prior, names = prior_of(spec, model), list(map(str, inputs))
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

    fits = fit_each(run, model, inputs, partial(read_input, spec), partial(reconstruct, spec, model, prior), files)
    known |= {name: fits[first].towards(fits[second], share) for name, (first, second, share) in blends.items()}

    sources = [*inputs, spec.generate.codes] if spec.generate.codes else inputs
    meshing = Results[Fit](run, "Meshing", list(known), model, sources, FIT_CLASSES)
    for name in meshing.remaining():
        code, frame = known[name]
        mesh = mesh_of(spec, model, code, spec.resolution)
        meshing[name] = files.write_mesh(name, mesh, Fit(frame, code).rate_code(prior))
    files.finish(fits | meshing.gather())


def restore(spec: Spec, checkpoint: Checkpoint) -> ShapeSpace:
    model = ShapeSpace(spec.decoder, spec.code_length, len(checkpoint.model.get("latents", ())))
    checkpoint.load_weights(model)
    return model.eval()


def load_run(path: str | Path) -> tuple[Spec, ShapeSpace]:
    """For a notebook: the spec and the trained model, on the CPU, of a run, a checkpoint or an experiment."""
    spec, checkpoint = legacy.open_experiment(Spec, path) or cli.open_run(Spec, path)
    return spec, restore(spec, checkpoint)


def main(argv: Sequence[str] | None = None) -> None:
    with cli.command_line():
        args, spec = cli.parse(Spec, __file__, __doc__, SPECS / "deepsdf", legacy, argv)
        with Run(args, spec, Accelerator(**accelerator_options(spec)), legacy.read_checkpoint) as run:
            if not spec.prior:
                return predict_without_prior(run)
            if args.command == "evaluate" and args.input:
                split = ShapeSet(spec, run.folder, past=run.past()).scoring_split()
                return evaluate_as_deepsdf(run, split.held_out, NUM_PICTURES)
            if args.command == "train":
                return train(run)
            if args.command == "prepare":
                return ShapeSet(spec, run.folder, args.output).prepare_everything()
            checkpoint = run.checkpoint()
            model = restore(spec, checkpoint).to(run.accelerator.device)
            if args.command == "evaluate":
                shapes = ShapeSet(spec, run.folder, past=[checkpoint])
                split = shapes.scoring_split()
                run.failed |= shapes.unusable
                evaluate(run, model, checkpoint.step, split.held_out, split.is_held_out)
            elif args.command == "predict":
                predict(run, model, checkpoint)
            elif run.is_main:
                legacy.write_experiment(args.output, checkpoint, spec.model_dump(mode="json"))
                log.info(f"Experiment: {args.output}")


if __name__ == "__main__":
    main()
