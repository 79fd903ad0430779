"""The step of release 0.1, which sums gradients through a `Cut`, and the names that came with it."""

import torch

from common.compat.batches import Cut
from common.compat.clock import Clock
from common.compat.logbook import Logbook as Logbook
from common.profiling import Stopwatch
from recipes.compat.sweeps import Inputs as Inputs
from recipes.compat.sweeps import find_pairs as find_pairs
from recipes.compat.sweeps import pairs_to_score as pairs_to_score
from recipes.data.sweeps.collection import Pairs
from recipes.models.flow.hplflownet import HPLFlowNet
from recipes.sceneflow import Spec, Task, pair_losses, residual_flows


def train_step(
    spec: Spec,
    model: HPLFlowNet,
    optimizer: torch.optim.Optimizer,
    pairs: Pairs,
    clock: Clock,
    cut: Cut,
    stopwatch: Stopwatch,
) -> dict[str, float]:
    """One update at the optimiser's rate. Returns the loss, a mean over pairs, and its terms."""
    accelerator, ids = cut.accelerator, clock.next_batch().tolist()
    for places in cut.parts(len(ids), list(model.parameters())):
        with cut.retry_if_out_of_memory():
            drawn = [
                pairs.draw(ids[place], spec.loss == "epe", spec.seed, "train", clock.step, place, augment=True)
                for place in places.tolist()
            ]
            if not (drawn := [pair for pair in drawn if not pair.is_empty]):
                continue
            stopwatch.lap("data")
            tasks = [Task.of(spec, pair, accelerator.device) for pair in drawn]
            stopwatch.lap("align")
            with accelerator.autocast():
                residuals = residual_flows(model, tasks)
            stopwatch.lap("forward")
            losses = [pair_losses(spec, *members) for members in zip(drawn, tasks, residuals, strict=True)]
            terms = {name: torch.stack([loss[name] for loss in losses]).sum() / len(ids) for name in losses[0]}
            stopwatch.lap("loss")
            accelerator.backward(sum(terms.values()))
            cut.add(terms)
            stopwatch.lap("backward")
    values = cut.sum()
    optimizer.step()
    stopwatch.lap("update")
    return values
