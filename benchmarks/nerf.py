"""The fast grid beside classic NeRF, and our classic step beside the plain version."""

import json
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import cast

import torch
from accelerate import Accelerator

from benchmarks import plain_nerf
from benchmarks.timing import DEVICE, Result, Row, Turns, race, seconds, side_by_side
from common.batches import MicroBatches
from common.files import write_json
from common.report.pictures import new_figure
from common.spec import make_spec, read_settings
from common.state import TrainState
from recipes import SPECS, nerf
from recipes.commands.renders import render_field
from recipes.commands.scenes import TrainingViews
from recipes.data.photos.bounds import find_scene
from recipes.data.photos.pixels import Pixels
from recipes.data.photos.transforms import read_blender
from recipes.models.radiance.classic import ClassicField
from recipes.models.radiance.grid import GridField
from recipes.models.radiance.rendering import blend
from recipes.synthetic.toy_scene import write_toy_scene

CHANGES = {"paper": ["precrop_steps=40", "rays_from=all"], "fast": []}
"""On a CPU, `paper` would spend all of its time on the centre crop, and score far worse on whole views."""
MINUTES = 30
GRID_STEPS = 1200
"""The grid is then fully grown."""
SCORED_PIXELS = 8192
"""Of the held-out views. Classic NeRF would take minutes to render them all at each point of its curve."""


class Trainer:
    """A bundled spec's model, trained a step at a time as the recipe does it."""

    def __init__(self, name: str, data: Path) -> None:
        accelerator = Accelerator()
        file = SPECS / "nerf" / f"{name}.yaml"
        self.spec = spec = make_spec(nerf.Spec, read_settings(file), CHANGES[name], file)
        capture = read_blender({split: data / f"transforms_{split}.json" for split in ("train", "test")}, 1)
        self.pixels, self.held_out = (
            Pixels(views, spec, accelerator.device) for views in (capture.train, capture.test)
        )
        model = nerf.new_model(spec, find_scene(self.pixels, capture.bounds))
        assert isinstance(model, GridField | ClassicField)
        self.model = model.to(accelerator.device)
        self.prepared, self.optimizer = accelerator.prepare(self.model, nerf.new_optimizer(self.model))
        self.state = TrainState(spec, len(self.pixels))
        max_rays = self.model.rays_on_a_cpu if accelerator.device.type == "cpu" else None
        self.batches = MicroBatches(accelerator, self.prepared, self.state, max_rays)

    def step(self) -> None:
        self.optimizer.zero_grad()
        views = cast(TrainingViews, SimpleNamespace(pixels=self.pixels, depth_maps=None))  # It needs no run.
        losses = nerf.forward_backward(self.spec, self.prepared, self.model, views, None, self.state, self.batches)
        for group in self.optimizer.param_groups:
            group["lr"] = self.spec.lr.rate(self.state) * group["scale"]
        self.optimizer.step()
        self.state.advance(losses["loss"])
        if isinstance(self.model, GridField):
            self.model.upsample(self.state.step, self.optimizer)

    @torch.no_grad()
    def psnr(self) -> float:
        """The mean over held-out views, on the same random pixels of each for every model."""
        num_views = len(self.held_out.views)
        errors = []
        area = len(self.held_out) // num_views
        random = torch.Generator().manual_seed(0)
        ids = torch.randint(area, (num_views, SCORED_PIXELS // num_views), generator=random)
        ids = (ids + area * torch.arange(num_views)[:, None]).flatten().to(self.batches.accelerator.device)
        for part in ids.split(self.model.rays_on_a_cpu):
            rays, rgba, _ = self.held_out[part]
            errors.append((self.model(rays).on(1.0) - blend(rgba, 1.0)).square())
        return -10 * torch.cat(errors).view(num_views, -1).mean(dim=1).log10().mean().item()

    def curve(self, goes_on: Callable[[float], bool], growth: float) -> list[tuple[float, float, int]]:
        """(seconds of training, PSNR, steps) while it `goes_on` after so many seconds, ever more widely spaced."""
        points = []
        spent = 0.0
        while goes_on(spent):
            due = self.state.step + min(growth * self.state.step + 4, 75)
            while self.state.step < due and goes_on(spent):
                spent += seconds(self.step)
            points.append((spent, self.psnr(), self.state.step))
        return points


def classic_step(data: Path, plain: bool) -> Callable[[], object]:
    trainer = Trainer("paper", data)
    if not plain:
        return trainer.step
    model = trainer.model
    optimizer = torch.optim.Adam(trainer.model.parameters(), lr=5e-4)
    rays, rgba, _ = trainer.pixels[trainer.pixels.from_one_view(trainer.spec.batch_size, 1, 0).to(DEVICE)]

    def plain_step() -> None:
        assert isinstance(model, ClassicField) and model.fine
        optimizer.zero_grad()
        plain_nerf.loss(model.coarse, model.fine, rays.origins, rays.directions, blend(rgba, 1.0), True).backward()
        optimizer.step()

    return plain_step


def classic_curve(data: Path, step_seconds: float, output: Path) -> list[tuple[float, float, int]]:
    """The PSNR after so many steps does not depend on the machine. So it is kept, and only the step is timed anew."""
    kept = output / f"classic-{data.name}.json"
    num_steps = 60 * MINUTES / step_seconds
    if not (kept.exists() and json.loads(kept.read_bytes())[-1][2] >= num_steps):
        classic = Trainer("paper", data)
        write_json(kept, classic.curve(lambda _: classic.state.step < num_steps, growth=1))
    points = [(steps * step_seconds, psnr, steps) for _, psnr, steps in json.loads(kept.read_bytes())]
    return points[: 1 + sum(steps < num_steps for _, _, steps in points)]


def grow_grid(data: Path, output: Path, turns: Turns) -> None:
    grid = Trainer("fast", data)
    while turns.next():
        write_json(output / "grid.json", grid.curve(lambda _: grid.state.step < GRID_STEPS, growth=0.15))
    torch.save(grid.model.state_dict(), output / "grid.pt")


def our_view(data: Path, output: Path) -> Callable[[], object]:
    grid = Trainer("fast", data)
    weights = torch.load(output / "grid.pt")
    model = GridField(grid.spec.grid, grid.model.scene, weights["lines"].shape[1]).to(DEVICE)
    model.load_state_dict(weights)
    return partial(render_field, grid.spec, model, grid.held_out.cameras[0])


def their_rays(data: Path, count: int) -> Callable[[], object]:
    classic = Trainer("paper", data)
    model = classic.model
    rays, _, _ = classic.held_out[torch.arange(count, device=DEVICE)]
    assert isinstance(model, ClassicField) and model.fine
    return torch.no_grad()(partial(plain_nerf.render, model.coarse, model.fine, rays.origins, rays.directions, False))


def plot(curves: dict[str, list[tuple[float, float, int]]], level: float, file: Path) -> None:
    figure = new_figure(6, 3.4)
    axes = figure.subplots()
    for name, points in curves.items():
        axes.semilogx([point[0] for point in points], [point[1] for point in points], ".-", label=name)
    axes.axhline(level, color="grey", linewidth=0.8, linestyle="--")
    axes.set(xlabel="seconds of training", ylabel="held-out PSNR (dB)")
    axes.legend()
    figure.savefig(file)


def rows(photos: Path | None, output: Path) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data = photos or Path(name, "generated")
        if not photos:
            write_toy_scene(data, 100, side=200)
        ours, plain = side_by_side(*(partial(classic_step, data, x) for x in (False, True)), rounds=3, multiplies=True)
        yield Row("NeRF classic training step, 1,024 rays", ours, plain)

        classic = classic_curve(data, ours.seconds, output)
        memory = race({"grid": partial(grow_grid, data, folder)}, rounds=1, warm_ups=0)["grid"].gib
        grid = json.loads((folder / "grid.json").read_bytes())
        best = max(psnr for _, psnr, _ in classic)
        plot({"classic NeRF": classic, "grid": grid}, best, output / "nerf-speed.png")
        reached = Result(next((spent for spent, psnr, _ in grid if psnr >= best), torch.inf), memory)
        remark = f"{best:.1f} dB; baseline: our classic NeRF"
        yield Row("NeRF time to equal PSNR", reached, Result(60 * MINUTES, ours.gib), remark)

        camera = Trainer("fast", data).held_out.cameras[0]
        count = 256 if DEVICE.type == "cpu" else 1 << 15
        ours, part = side_by_side(partial(our_view, data, folder), partial(their_rays, data, count))
        plain = replace(part, seconds=part.seconds * camera.width * camera.height / count)
        yield Row(f"NeRF view of {camera.width}×{camera.height}, grid", ours, plain, f"baseline: from {count} rays")
