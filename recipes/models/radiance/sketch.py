"""Rough depths for a capture that has no points: those of a small grid that is trained for a moment."""

from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from common import draws
from common.console import progress
from recipes.models.cameras import Camera
from recipes.models.exposure import Exposures
from recipes.models.radiance.grid import GridField, GridSpec
from recipes.models.radiance.rendering import Rays, Scene, blend

RAYS = 1024


class Pixels(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, ids: Tensor) -> tuple[Rays, Tensor, Tensor]:
        """Rays, their RGBA and their mask."""

    def view_of(self, ids: Tensor) -> Tensor: ...


def sketch_grid(pixels: Pixels, names: list[str], scene: Scene, steps: int, seed: int) -> GridField:
    """A coarse grid, trained on the CPU just long enough to know where the surfaces are. `names` are the views'."""
    torch.manual_seed(seed)
    field = GridField(GridSpec(resolution=80, growth_steps=steps // 2, color_channels=8, width=32), scene)
    network = [x for layer in field.children() for x in layer.parameters()]
    groups = [{"params": network, "lr": 0.01}, {"params": [field.planes, field.lines], "lr": 0.04}]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-10, fused=True)
    exposures = Exposures(names, "cpu")
    with progress("Finding the surfaces", steps, 0, True) as advance:
        for step in range(steps):
            ids = torch.from_numpy(draws.generator(seed, "sketch", step).integers(len(pixels), size=RAYS))
            rays, rgba, mask = pixels[ids]
            views = pixels.view_of(ids)
            draw = partial(_draw, seed, step)
            rendering = field(rays, draw)
            strength = ((step + 1) / steps) ** 2
            background = 0.5 + strength * (draw(3, "background") - 0.5)
            exposed = rendering.exposed(exposures.gains[views], exposures.offsets[views])
            losses = (exposed.on(background) - blend(rgba, background)).square().mean(dim=1)
            losses += 0.005 * (strength * rendering.distortion() + field.roughness(draw))
            optimizer.zero_grad()
            (losses * mask).mean().backward()
            optimizer.step()
            exposures.update(exposures.measure(views, rendering.on(0.5), rgba, mask))
            field.upsample(step + 1, optimizer)
            advance("")
    return field


@torch.no_grad()
def depths_of_field(field: GridField, small: Camera) -> Tensor:
    """[H, W], and 0 where nothing is met."""
    rays = small.rays()
    ids = torch.arange(small.width * small.height)
    return torch.cat([field(rays[part]).depth for part in ids.split(field.rays_on_a_cpu)]).view(small.height, -1)


def _draw(seed: int, step: int, count: int, purpose: str) -> Tensor:
    return draws.uniform(torch.arange(RAYS), count, seed, purpose, step)
