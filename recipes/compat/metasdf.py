"""The step of release 0.1, which sums gradients through a `Cut`, and the names that came with it."""

import torch

from common.compat.batches import Cut
from common.compat.clock import Clock
from common.compat.logbook import Logbook as Logbook
from common.profiling import Stopwatch
from recipes.compat.outputs import Outputs as Outputs
from recipes.compat.shapes import find_shapes as find_shapes
from recipes.compat.shapes import prepare as prepare
from recipes.data.shapes.tasks import Tasks
from recipes.metasdf import Spec, task_losses
from recipes.models.metasdf import MetaSDF


def train_step(
    spec: Spec,
    model: MetaSDF,
    optimizer: torch.optim.Optimizer,
    tasks: Tasks,
    clock: Clock,
    cut: Cut,
    stopwatch: Stopwatch,
) -> dict[str, float]:
    """One update, supervised or through the inner loop. Returns the loss and whatever else is worth a curve."""
    accelerator, meta = cut.accelerator, clock.reached(spec.pretrain)
    if model.encoder:
        model.encoder.requires_grad_(not (spec.freeze_encoder and (meta or spec.encoder_from))).train()
    optimizer.zero_grad()
    trained = [
        x
        for name, x in model.named_parameters()
        if x.requires_grad and (meta or not name.startswith(("rates", "inner")))
    ]
    shape_ids = clock.next_batch().to(accelerator.device)  # [B]

    for places in cut.parts(len(shape_ids), trained):
        with cut.retry_if_out_of_memory():
            context, queries = tasks.draw(shape_ids[places], places, "train", clock.step, augment=True)
            stopwatch.lap("data")
            with accelerator.autocast():
                losses, wrong_signs = task_losses(spec, model, context, queries, spec.inner.steps if meta else 0)
            loss = losses.sum() / len(shape_ids)
            stopwatch.lap("forward")
            accelerator.backward(loss)
            cut.add({"meta_loss" if meta else "supervised_loss": loss}, sign_error=wrong_signs.sum() / len(shape_ids))
            stopwatch.lap("backward")
    values = cut.sum()

    if meta != model.meta_trained:
        optimizer.state.clear()  # The loss is now another one, so Adam starts afresh.
        model.meta_trained.fill_(meta)
    if spec.max_grad_value:
        accelerator.clip_grad_value_(trained, spec.max_grad_value)
    optimizer.param_groups[0]["lr"] = rate = spec.lr.rate(clock)
    optimizer.step()
    stopwatch.lap("update")
    return values | {"lr": rate}
