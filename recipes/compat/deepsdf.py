"""The step of release 0.1, which sums gradients through a `Cut`, and the names that came with it."""

import torch

from common import draws
from common.compat.batches import Cut
from common.compat.clock import Clock
from common.compat.logbook import Logbook as Logbook
from common.profiling import Stopwatch
from common.run import Run
from recipes.compat.outputs import Outputs as Outputs
from recipes.compat.shapes import Shapes as Shapes
from recipes.compat.verdicts import Verdict as Verdict
from recipes.data.shapes.prepared import Shape
from recipes.data.shapes.sdf_samples import SampleStore
from recipes.deepsdf import Spec, chunk_size, loss_terms, validate
from recipes.models.deepsdf import NUM_BENDS, ShapeSpace, bent, bounded
from recipes.models.deepsdf import Decoder as Decoder


def train_step(
    spec: Spec,
    model: ShapeSpace,
    optimizer: torch.optim.Optimizer,
    store: SampleStore,
    clock: Clock,
    cut: Cut,
    stopwatch: Stopwatch,
) -> dict[str, float]:
    """One update. Returns the loss and whatever else is worth a curve."""
    accelerator, chunk = cut.accelerator, chunk_size(spec, store.device)
    shape_ids = clock.next_batch().to(accelerator.device)  # [B]
    num_samples, epoch = len(shape_ids) * spec.samples_per_shape, clock.epochs_done + 1
    # Only this copy's gradient goes between processes, not that of the whole table.
    codes = bounded(model.latents.detach()[shape_ids], spec.code_bound).requires_grad_()  # [B, L]

    for places in cut.parts(len(shape_ids), [*model.decoder.parameters(), codes]):
        with cut.retry_if_out_of_memory():
            keys = draws.integers(places, spec.samples_per_shape, spec.seed, "samples", clock.step)  # [B, N]
            samples = store.draw(shape_ids[places], keys)  # [B, N, 4]
            stopwatch.lap("data")
            code_shifts = torch.zeros_like(codes[places])  # [B, L]
            if spec.warp:
                # The code is told how its shape was bent, so the space comes to hold all such bent shapes.
                bends = spec.warp * (2 * draws.uniform(places, NUM_BENDS, spec.seed, "warp", clock.step) - 1)
                samples[..., :3], code_shifts[:, -NUM_BENDS:] = bent(samples[..., :3], bends), bends
            # A key's remainder chose the sample; its high bits choose the dropout masks.
            for rows, masks in zip(samples.split(chunk, 1), (keys >> 24).split(chunk, 1), strict=True):
                with accelerator.autocast():
                    sums = loss_terms(spec, model.decoder, codes[places] + code_shifts, rows.detach(), masks, epoch)
                terms = {name: total / num_samples for name, total in sums.items()}
                stopwatch.lap("forward")
                accelerator.backward(sum(terms.values()))
                cut.add(terms)
                stopwatch.lap("backward")
    values = cut.sum()

    with torch.no_grad():
        assert codes.grad is not None
        model.latents[shape_ids] = codes
        model.latents.grad = torch.zeros_like(model.latents).index_copy_(0, shape_ids, codes.grad)
    if spec.max_grad_norm:
        accelerator.clip_grad_norm_(model.decoder.parameters(), spec.max_grad_norm)
    rates = {"decoder_lr": spec.decoder_lr.rate(clock), "code_lr": spec.code_lr.rate(clock)}
    for group, rate in zip(optimizer.param_groups, rates.values(), strict=True):
        group["lr"] = rate
    optimizer.step()
    stopwatch.lap("update")
    return values | rates | {"code_norm": model.latents.detach().norm(dim=1).mean().item()}


def monitor(run: Run[Spec], book: Logbook, model: ShapeSpace, shapes: dict[str, list[Shape]]) -> None:
    validate(run, book, model, shapes)
