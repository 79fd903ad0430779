"""A scene as Gaussians, each with a place, a shape, an opacity and a colour that depends on the view."""

# Axes: N splats, H rows and W columns of an image.

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from common.spec import Settings
from recipes.models.radiance.rendering import Scene
from recipes.models.splats import plain
from recipes.models.splats.formulas import FLAT, Gaussians, Viewpoint

MAX_SPLATS = 30_000_000
COARSEST_SIDE = 180
FEW_VIEWS = 20


class Rates(Settings):
    positions: NonNegativeFloat = 0.05
    """In shares of the subject's size."""
    scales: NonNegativeFloat = 2.0
    """Of the logarithms."""
    rotations: NonNegativeFloat = 1.0
    """Of the quaternions."""
    opacities: NonNegativeFloat = 5.0
    """Of the logits."""
    colors: NonNegativeFloat = 2.0
    """Of the part that is the same from all sides."""
    harmonics: NonNegativeFloat = 0.2
    """Of the rest."""


class SplatSpec(Settings):
    budget: int = Field(default=150_000, ge=16, le=MAX_SPLATS)
    """There are never more splats than this. Time and memory follow it."""
    pixels_per_splat: PositiveFloat = 6.0
    """Nor more than a photo's pixels × √photos divided by this, so that a few small photos are not learnt by heart."""
    degree: int = Field(default=2, ge=0, le=3)
    """Of the spherical harmonics by which a colour depends on the view."""
    grow_every: PositiveInt = 100
    """Steps between rounds of pruning and splitting."""
    grow_until: float = Field(default=0.7, ge=0, le=1)
    """The share of the run after which the budget is reached."""
    coarse_until: tuple[float, ...] = (0.15, 0.45)
    """Shares of the run. The photos' sides are halved once for each that is still ahead, down to 180 pixels."""
    dropout: float = Field(default=0.25, ge=0, lt=1)
    """The share of splats that each training view goes without, so that none can lean on another's error.
    With more than 20 views it falls as the square of their number."""
    dropout_until: float = Field(default=0.75, ge=0, le=1)
    """The share of the run after which all take part, and so sharpen."""
    ssim_weight: float = Field(default=0.2, ge=0, le=1)
    """The share of 1 − SSIM in the loss. The rest is the absolute error."""
    squared_weight: NonNegativeFloat = 5.0
    """The squared error is added to the absolute one with this weight."""
    sketch_steps: PositiveInt = 400
    """Without COLMAP's points, the first splats are put on the surfaces that a small grid finds in this many steps."""
    rates: Rates = Rates()
    """Each part of a splat learns at so many times `lr`."""

    def most_splats(self, num_pixels: int, num_views: int) -> int:
        return max(16, int(min(self.budget, num_pixels / num_views**0.5 / self.pixels_per_splat)))

    def coarseness(self, progress: float, side: int) -> int:
        """By what factor a photo with this longer side is reduced, when so much of the run is over."""
        return max(1, min(2 ** sum(progress < share for share in self.coarse_until), side // COARSEST_SIDE))


@dataclass
class Raster:
    color: Tensor
    """[3, H, W] light from the splats alone, as if on black."""
    clear: Tensor
    """[1, H, W] share of the background that shows."""
    nearness: Tensor
    """[1, H, W] blend of the splats' 1 / distance."""
    median: Tensor
    """[H, W] `depth`, without a gradient."""

    @property
    def depth(self) -> Tensor:
        """[H, W] at which half of the light is stopped; 0 where it never is. It has the gradient of a mean depth."""
        mean = ((1 - self.clear).clamp(min=1e-6) / self.nearness.clamp(min=1e-12))[0]
        return self.median * (mean / mean.detach())

    def on(self, background: Tensor | float) -> Tensor:
        return self.color + self.clear * background

    def exposed(self, gains: Tensor, offsets: Tensor) -> "Raster":
        """As a photo with these [3] gains and offsets would show it."""
        return replace(
            self, color=torch.addcmul(offsets[:, None, None] * (1 - self.clear), gains[:, None, None], self.color)
        )


class Splats(nn.Module):
    """Its parameters are those of `Gaussians`. Positions count from the scene's origin."""

    positions: nn.Parameter
    scales: nn.Parameter
    rotations: nn.Parameter
    opacities: nn.Parameter
    colors: nn.Parameter
    harmonics: nn.Parameter
    pull: Tensor

    def __init__(self, spec: SplatSpec, scene: Scene, gaussians: Gaussians) -> None:
        super().__init__()
        self.spec, self.scene = spec, scene
        for name, values in gaussians._asdict().items():
            self.register_parameter(name, nn.Parameter(values.clone(memory_format=torch.contiguous_format)))
        self.register_buffer("pull", torch.zeros(len(self)))  # Lately, on each splat: see `plain.rasterise`.

    @classmethod
    def like(cls, spec: SplatSpec, scene: Scene, weights: Mapping[str, Tensor]) -> Self:
        """A copy of those in a `state_dict`, or one grey ball if it has none."""
        if weights.keys() >= {*Gaussians._fields}:
            return cls(spec, scene, Gaussians(*(weights[name] for name in Gaussians._fields)))
        half = torch.full((1, 3), 0.5)
        return cls(spec, scene, balls(torch.zeros(1, 3), half[:, 0], half, half[:, 0], spec.degree))

    def __len__(self) -> int:
        return self.positions.shape[1]

    def __bool__(self) -> bool:
        return True

    @property
    def gaussians(self) -> Gaussians:
        return Gaussians(*(getattr(self, name) for name in Gaussians._fields))

    def viewpoint(self, camera: Any, pixel_center: float) -> Viewpoint:
        return camera.viewpoint(self.scene.origin, self.scene.near / 2, pixel_center)

    def dropout(self, random: np.random.Generator, num_views: int, progress: float) -> Tensor:
        """[N] factors of the opacities for a training view."""
        share = self.spec.dropout * min(1, FEW_VIEWS / num_views) ** 2 * (progress < self.spec.dropout_until)
        kept = random.random(len(self), np.float32) >= share
        return torch.from_numpy(kept / np.float32(1 - share)).to(self.pull.device)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """For an optimiser. Each is to learn at `scale` times the learning rate."""
        rates = self.spec.rates.model_dump() | {"positions": self.spec.rates.positions * max(self.scene.half_sides)}
        return [{"params": [x], "scale": rates[name]} for name, x in self.named_parameters()]

    def forward(self, view: Viewpoint, fade: Tensor | None = None, pull: Tensor | None = None) -> Raster:
        """`fade` and `pull` are those of `plain.rasterise`. It is in float32, whatever the mixed precision."""
        device, ones = self.positions.device, torch.ones_like(self.pull)
        with torch.autocast(device.type, enabled=False):
            rasterise = _rasteriser(device)
            image, depth = rasterise(
                self.gaussians, view, ones if fade is None else fade, ones[None] if pull is None else pull
            )
        color, clear, nearness = image.split([3, 1, 1])
        return Raster(color, clear, nearness, depth)


def _rasteriser(device: torch.device) -> Callable[[Gaussians, Viewpoint, Tensor, Tensor], tuple[Tensor, Tensor]]:
    if device.type == "cpu":
        from recipes.models.splats.cpu import rasteriser

        return rasteriser.rasterise
    if device.type == "cuda" and find_spec("gsplat"):
        from recipes.models.splats import cuda

        return cuda.rasterise
    return plain.rasterise


def balls(positions: Tensor, sizes: Tensor, colors: Tensor, opacities: Tensor, degree: int) -> Gaussians:
    """Nearly round splats of one colour each, from [N, 3] positions and colours, and [N] deviations and opacities."""
    count = len(positions)
    rotations, harmonics = torch.eye(4, 1).expand(4, count), torch.zeros(3 * (degree + 1) ** 2 - 3, count)
    # Turning a round splat changes nothing. Its gradient would be rounding alone, which Adam makes into full steps.
    scales = sizes.log() + torch.tensor([[-0.15], [0.0], [0.15]])
    return Gaussians(positions.T, scales, rotations, opacities.logit()[None], (colors.T - 0.5) / FLAT, harmonics)
