"""The step of release 0.1, which sums gradients through a `Cut`, and the names that came with it."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from common import draws
from common.compat.batches import Cut
from common.compat.clock import Clock
from common.compat.logbook import Logbook as Logbook
from common.profiling import Stopwatch
from common.run import Run
from recipes.commands.novel_views import Studio
from recipes.compat.photos import find_capture as find_capture
from recipes.compat.photos import prepare as prepare
from recipes.compat.photos import scene_for as scene_for
from recipes.data.photos.cameras import Camera
from recipes.data.photos.pixels import Pixels
from recipes.models.radiance.grid import GridField
from recipes.nerf import Model, Spec, ray_losses, render
from recipes.outputs.images import Shot


def train_step(
    spec: Spec,
    model: Model,
    optimizer: torch.optim.Optimizer,
    pixels: Pixels,
    clock: Clock,
    cut: Cut,
    stopwatch: Stopwatch,
) -> dict[str, float]:
    """One update. Returns the loss, its terms and the rate."""
    accelerator, cropped = cut.accelerator, clock.step < spec.precrop_steps
    if spec.rays_from == "one_view" or cropped:
        ids = pixels.from_one_view(spec.batch_size, spec.precrop_share if cropped else 1, spec.seed, "view", clock.step)
    else:
        ids = clock.next_batch()
    rays, rgba, counted = pixels[ids.to(accelerator.device)]
    shares = counted / counted.sum().clamp(min=1)  # [R], of the whole batch's loss
    stopwatch.lap("data")

    for places in cut.parts(len(ids), list(model.parameters())):

        def draw(count: int, purpose: str, places: Tensor = places) -> Tensor:
            return draws.uniform(places, count, spec.seed, purpose, clock.step)

        with cut.retry_if_out_of_memory():
            with accelerator.autocast():
                rendering = model(rays[places], draw)
            stopwatch.lap("forward")
            losses = ray_losses(spec, model, rendering, rgba[places], draw, clock.step)
            terms = {name: (values * shares[places]).sum() for name, values in losses.items()}
            stopwatch.lap("loss")
            accelerator.backward(sum(terms.values()))
            cut.add(terms)
            stopwatch.lap("backward")
    values = cut.sum()

    rate = spec.lr.rate(clock)
    for group in optimizer.param_groups:
        group["lr"] = rate * group["scale"]
    optimizer.step()
    if isinstance(model, GridField):
        model.keep_up(clock.step + 1, optimizer)
    stopwatch.lap("update")
    return values | {"lr": rate}


def shoot(
    run: Run[Spec], model: Model, cameras: list[Camera], title: str, center: float | None = None
) -> Iterator[Shot]:
    return Studio(run, model, partial(render, run.spec, model)).shoot(cameras, title, center)


def predict_views(run: Run[Spec], model: Model, folder: Path) -> None:
    Studio(run, model, partial(render, run.spec, model)).write_views(folder)


def predict_tour(run: Run[Spec], model: Model, output: Path) -> None:
    Studio(run, model, partial(render, run.spec, model)).write_tour(output)
