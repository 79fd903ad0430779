"""FoV-NeRF's field (Deng et al. 2022): samples on spheres about the origin, for cameras that look outward.

One network call gives all of a ray's samples in a shell of spheres, which makes it quick to render.
"""

# Axes: R rays, S samples along a ray.

from typing import ClassVar, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from recipes.models.radiance import mlp
from recipes.models.radiance.rendering import Draw, Rays, Rendering, Scene


class SpheresSpec(mlp.MlpSpec):
    architecture: ClassVar[tuple[str, ...]] = (*mlp.MlpSpec.architecture, "samples", "shells", "with_radius")

    frequencies: int = Field(default=6, ge=1, le=24)
    """Octaves of sines and cosines of a position."""
    jitter: bool = False
    """Move the spheres at random in training."""
    shells: PositiveInt = 1
    """Networks, each for an equal share of the spheres."""
    with_radius: bool = False
    """Give the networks the inverse radius as well as the two angles."""

    @model_validator(mode="after")
    def _equal_shells(self) -> Self:
        if self.samples % self.shells:
            raise ValueError(f"{self.samples} samples do not divide into {self.shells} shells")
        return self


class Shell(nn.Module):
    def __init__(self, spec: SpheresSpec) -> None:
        super().__init__()
        samples = spec.samples // spec.shells
        inputs = samples * 2 * spec.frequencies * (2 + spec.with_radius)
        self.trunk = mlp.Trunk(inputs, spec.depth, spec.width, spec.skips, spec.activation)
        self.density = nn.Linear(spec.width, samples)
        self.color = nn.Linear(spec.width, 3 * samples)
        for layer in (*self.trunk, self.density, self.color):
            mlp.initialize_as_fovnerf(layer, None if layer in (self.density, self.color) else spec.activation)

    def forward(self, encoded: Tensor) -> Tensor:
        """[R, S, 4] raw densities and colour logits, from [R, S, ·] encoded samples."""
        hidden = self.trunk(encoded.flatten(1))
        return torch.cat([self.density(hidden)[..., None], self.color(hidden).unflatten(1, (-1, 3))], dim=-1).float()


class SpheresField(nn.Module):
    rays_on_a_cpu = 1024

    def __init__(self, spec: SpheresSpec, scene: Scene) -> None:
        super().__init__()
        self.spec = spec
        self.scene = scene
        self.shells = nn.ModuleList(Shell(spec) for _ in range(spec.shells))

    def forward(self, rays: Rays, draw: Draw | None = None) -> Rendering:
        spec = self.spec
        first = 1 / self.scene.near
        last = 1 / self.scene.far
        rays = rays.relative_to(self.scene.origin)
        centers = torch.linspace(first, last, spec.samples, device=rays.origins.device)
        inverse_radii = mlp.stratify(centers, len(rays), draw if spec.jitter else None)  # [R, S]
        depths = mlp.sphere_depths(rays, 1 / inverse_radii)
        encoded = mlp.encode(mlp.spherical(rays.at(depths))[..., 0 if spec.with_radius else 1 :], spec.frequencies)
        parts = zip(self.shells, encoded.chunk(spec.shells, dim=1), strict=True)
        outputs = torch.cat([shell(part) for shell, part in parts], dim=1)  # [R, S, 4]
        spacing = (inverse_radii - first) / (last - first)
        noise = mlp.density_noise(spec, spec.samples, draw)
        return mlp.composite(rays, depths, spacing, outputs[..., 0], outputs[..., 1:].sigmoid(), noise)
