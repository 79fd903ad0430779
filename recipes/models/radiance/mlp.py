"""The parts that classic NeRF and the concentric-sphere model have in common."""

# Axes: R rays, S samples along a ray.

import math
from collections.abc import Callable
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from common.spec import Settings
from recipes.models.linear import Linear
from recipes.models.radiance.rendering import Draw, Rays, Rendering, compositing_weights

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "leakyrelu": F.leaky_relu,
    "elu": F.elu,
    "selu": F.selu,
    "softplus": F.softplus,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}


class MlpSpec(Settings):
    architecture: ClassVar[tuple[str, ...]] = ("depth", "width", "skips", "activation", "frequencies")

    depth: PositiveInt = 8
    """Layers of the network."""
    width: int = Field(default=256, ge=2)
    """Their width."""
    skips: tuple[NonNegativeInt, ...] = (4,)
    """The input is joined in again after these layers, counted from 0. The last layer and beyond are ignored."""
    activation: Literal["relu", "leakyrelu", "elu", "selu", "softplus", "tanh", "sigmoid"] = "relu"
    """What follows each layer."""
    frequencies: int = Field(default=10, ge=0, le=24)
    """Octaves of sines and cosines of a position."""
    samples: int = Field(default=64, ge=3, le=4096)
    """Evenly spaced samples along a ray."""
    jitter: bool = True
    """Move them at random in training."""
    density_noise: NonNegativeFloat = 0.0
    """Standard deviation of the noise added to raw densities in training."""


class Trunk(nn.ModuleList):
    """Activated layers, some of which see the input again."""

    def __init__(self, inputs: int, depth: int, width: int, skips: tuple[int, ...], activation: str) -> None:
        widths = [inputs] + [width + inputs * (index in skips) for index in range(depth - 1)]
        super().__init__(Linear(size, width) for size in widths)
        self.skips = skips
        self.activation = ACTIVATIONS[activation]

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = inputs
        for index, layer in enumerate(self):
            hidden = self.activation(layer(torch.cat([inputs, hidden], dim=-1) if index - 1 in self.skips else hidden))
        return hidden


def initialize_as_fovnerf(layer: nn.Module, activation: str | None) -> None:
    """FoV-NeRF's first weights for a linear layer that this activation follows."""
    assert isinstance(layer, nn.Linear)
    gains = {"relu": 2.0, "selu": 1.0, "elu": 1.5505188080679277, "leakyrelu": 1 / 3}
    if activation in gains:
        nn.init.normal_(layer.weight, std=math.sqrt(gains[activation] / layer.in_features))
    elif activation == "softplus":
        std = math.sqrt(2 / (layer.in_features + layer.out_features))
        nn.init.trunc_normal_(layer.weight, std=std, a=-2 * std, b=2 * std)
    else:
        nn.init.xavier_normal_(layer.weight)
        nn.init.zeros_(layer.bias)


def encode(values: Tensor, frequencies: int) -> Tensor:
    """[…, D] to […, 2·D·frequencies]: sin x, cos x, sin 2x, cos 2x and so on."""
    angles = values[..., None, :] * 2.0 ** torch.arange(frequencies, device=values.device)[:, None]
    return torch.cat([angles.sin(), angles.cos()], dim=-1).flatten(-2)


def stratify(centers: Tensor, num_rays: int, draw: Draw | None) -> Tensor:
    """[R, S] samples at [S] centres or, given `draw`, each anywhere between the midpoints to its neighbours."""
    if draw is None:
        return centers.expand(num_rays, -1)
    edges = torch.cat([centers[:1], (centers[1:] + centers[:-1]) / 2, centers[-1:]])
    return edges[:-1] + edges.diff() * draw(len(centers), "jitter")


def sphere_depths(rays: Rays, radii: Tensor) -> Tensor:
    """[R, S] depths at which rays leave spheres about the origin. One that misses gives its closest approach."""
    along = (rays.origins * rays.directions).sum(dim=1, keepdim=True)
    speed, offset = (x.square().sum(dim=1, keepdim=True) for x in (rays.directions, rays.origins))
    return ((along**2 - speed * (offset - radii**2)).clamp(min=0).sqrt() - along) / speed


def spherical(points: Tensor) -> Tensor:
    """[…, 3] points as inverse radius, longitude from +z towards +x, and latitude towards +y."""
    x, y, z = points.unbind(-1)
    inverse = 1 / points.norm(dim=-1).clamp(min=1e-12)
    return torch.stack([inverse, torch.atan2(x, z), torch.asin((y * inverse).clamp(-1, 1))], dim=-1)


def composite(
    rays: Rays, depths: Tensor, spacing: Tensor, raw_density: Tensor, colors: Tensor, noise: Tensor | float
) -> Rendering:
    """A sample reaches to the next, and the last to infinity. `colors` are [R, S, 3]."""
    lengths = F.pad(depths.diff(dim=1), (0, 1), value=1e10) * rays.directions.norm(dim=1, keepdim=True)
    weights = compositing_weights((raw_density + noise).relu() * lengths)
    return Rendering((weights[..., None] * colors).sum(dim=1), weights, depths, spacing, raw_density)


def density_noise(spec: MlpSpec, count: int, draw: Draw | None) -> Tensor | float:
    if draw is None or not spec.density_noise:
        return 0.0
    uniform = draw(count, f"noise of {count}")
    normal = torch.special.ndtri(uniform.cpu() if uniform.is_mps else uniform)  # MPS lacks it.
    return spec.density_noise * normal.to(uniform.device)
