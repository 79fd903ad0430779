"""Classic NeRF (Mildenhall et al. 2020): a coarse network says where a fine one should look."""

# Axes: R rays, S samples along a ray.

from typing import ClassVar, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from recipes.models.linear import linear
from recipes.models.radiance import mlp
from recipes.models.radiance.rendering import Draw, Rays, Rendering, Scene
from recipes.models.transfers import send

CPU_SAMPLES = 8192
"""On a CPU, about this many samples go through the network at once, so that its activations stay in the cache."""


class ClassicSpec(mlp.MlpSpec):
    architecture: ClassVar[tuple[str, ...]] = (
        *mlp.MlpSpec.architecture,
        *("fine_depth", "fine_width", "fine_skips", "view_directions", "direction_frequencies", "ndc"),
    )

    fine_samples: int = Field(default=128, ge=0, le=4096)
    """More samples, drawn where the coarse network saw something. With 0 there is no fine network."""
    fine_depth: PositiveInt = 8
    """Layers of the fine network."""
    fine_width: int = Field(default=256, ge=2)
    """Their width."""
    fine_skips: tuple[NonNegativeInt, ...] = (4,)
    """Its skips."""
    view_directions: bool = True
    """Let colours depend on where they are seen from."""
    direction_frequencies: int = Field(default=4, ge=0, le=24)
    """Octaves of sines and cosines of a direction."""
    sampling: Literal["xyz", "lindisp", "xyz_disp", "spherical", "spherical_radius"] = "xyz"
    """Samples are even in depth (xyz) or in 1/depth (lindisp; xyz_disp also jitters and refines in 1/depth).
    spherical is xyz_disp in spherical coordinates; spherical_radius puts the samples on spheres about the origin."""
    ndc: bool = False
    """Work in normalised device coordinates, for cameras that all look along −z, as those of LLFF data do."""
    variant: Literal["nerf-pytorch", "fovnerf"] = "nerf-pytorch"
    """Whose initialisation and floor under the coarse weights to use, and whose checkpoint `export` writes."""

    @model_validator(mode="after")
    def _ndc_is_even(self) -> Self:
        if self.ndc and self.sampling != "xyz":
            raise ValueError("ndc needs sampling: xyz")
        return self


class Network(nn.Module):
    def __init__(self, spec: ClassicSpec, depth: int, width: int, skips: tuple[int, ...]) -> None:
        super().__init__()
        self.spec = spec
        self.width = width
        self.trunk = mlp.Trunk(3 + 6 * spec.frequencies, depth, width, skips, spec.activation)
        self.density = nn.Linear(width, 1)
        if spec.view_directions:
            self.feature = nn.Linear(width, width)
            self.view = nn.Linear(width + 3 + 6 * spec.direction_frequencies, width // 2)
        self.color = nn.Linear(width // 2 if spec.view_directions else width, 3)
        if spec.variant == "fovnerf":
            for name, layer in self.named_modules():
                if isinstance(layer, nn.Linear):
                    mlp.initialize_as_fovnerf(layer, spec.activation if name.startswith(("trunk", "view")) else None)

    def forward(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """[R, S] raw densities and [R, S, 3] colours at [R, S, 3] points, seen along [R, 3] unit directions."""
        spec = self.spec
        shape = points.shape[:2]
        points = points.flatten(0, 1)
        hidden = self.trunk(torch.cat([points, mlp.encode(points, spec.frequencies)], dim=-1))
        density = self.density(hidden).view(shape)
        if spec.view_directions:
            # No activation parts `feature` from `view`, so they are one matrix; and a ray has one direction.
            of_feature = self.view.weight[:, : self.width]
            of_direction = self.view.weight[:, self.width :]
            directions = torch.cat([directions, mlp.encode(directions, spec.direction_frequencies)], dim=-1)
            per_ray = F.linear(directions, of_direction, self.view.bias + of_feature @ self.feature.bias)
            per_sample = linear(hidden, of_feature @ self.feature.weight).view(*shape, -1)
            hidden = self.trunk.activation(per_sample + per_ray[:, None])
        return density.float(), self.color(hidden).view(*shape, 3).float().sigmoid()


class ClassicField(nn.Module):
    def __init__(self, spec: ClassicSpec, scene: Scene) -> None:
        super().__init__()
        self.spec = spec
        self.scene = scene
        self.coarse = Network(spec, spec.depth, spec.width, spec.skips)
        self.fine = Network(spec, spec.fine_depth, spec.fine_width, spec.fine_skips) if spec.fine_samples else None
        self.rays_on_a_cpu = max(1, CPU_SAMPLES // (spec.samples + spec.fine_samples))

    def forward(self, rays: Rays, draw: Draw | None = None) -> Rendering:
        spec = self.spec
        jitter = draw if self.spec.jitter else None
        rays = rays.relative_to(self.scene.origin)
        near, far = (0.0, 1.0) if spec.ndc else (self.scene.near, self.scene.far)
        ends = (near, far) if spec.sampling == "xyz" else (1 / near, 1 / far)
        centers = torch.linspace(*ends, spec.samples, device=rays.origins.device)
        steps = mlp.stratify(1 / centers if spec.sampling == "lindisp" else centers, len(rays), jitter)  # [R, S]
        coarse = self._render(self.coarse, rays, steps, ends, draw)
        if self.fine is None:
            return coarse

        even = torch.linspace(0, 1, spec.fine_samples, device=steps.device).expand(len(rays), -1)
        quantiles = jitter(spec.fine_samples, "fine") if jitter else even
        floor = 1e-7 if spec.variant == "fovnerf" else 1e-5
        more = invert_cdf((steps[:, 1:] + steps[:, :-1]) / 2, coarse.weights[:, 1:-1].detach(), quantiles, floor)
        steps = torch.cat([steps, more], dim=1).sort(dim=1, descending=spec.sampling not in ("xyz", "lindisp")).values
        fine = self._render(self.fine, rays, steps, ends, draw)
        fine.coarse = coarse
        return fine

    def _render(
        self, network: Network, rays: Rays, steps: Tensor, ends: tuple[float, float], draw: Draw | None
    ) -> Rendering:
        """`steps` are depths, or their inverses if the sampling works in those."""
        spec = self.spec
        marched = to_ndc(rays, self.scene) if self.spec.ndc else rays
        depths = steps if spec.sampling in ("xyz", "lindisp") else 1 / steps
        spacing = ((depths if spec.sampling == "xyz" else 1 / depths) - ends[0]) / (ends[1] - ends[0])
        if spec.sampling == "spherical_radius":
            depths = mlp.sphere_depths(rays, depths)
        points = marched.at(depths)  # [R, S, 3]
        points = mlp.spherical(points) if spec.sampling.startswith("spherical") else points
        raw_density, colors = network(points, F.normalize(rays.directions, dim=1))
        noise = mlp.density_noise(spec, steps.shape[1], draw)
        rendering = mlp.composite(marched, depths, spacing, raw_density, colors, noise)
        if spec.ndc:  # Step t lies on the plane z = −1 / (1 − t).
            rendering.depths = (1 / (depths - 1).clamp(max=-1e-3) - rays.origins[:, 2:]) / rays.directions[:, 2:]
        return rendering


def to_ndc(rays: Rays, scene: Scene) -> Rays:
    """Rays on which depths 0 and 1 are the plane z = −1 and infinity, and the frustum along −z is a cube."""
    start = rays.at(-(1 + rays.origins[:, 2:]) / rays.directions[:, 2:])[:, 0]  # [R, 3], with z = −1
    scale = send([2 * focal / side for focal, side in zip(scene.focal, scene.image_size, strict=True)], start)
    origins = scale * start[:, :2]
    directions = -scale * rays.directions[:, :2] / rays.directions[:, 2:] - origins
    return Rays(F.pad(origins, (0, 1), value=-1.0), F.pad(directions, (0, 1), value=2.0))


def invert_cdf(edges: Tensor, masses: Tensor, quantiles: Tensor, floor: float) -> Tensor:
    """Where [R, Q] quantiles fall, for [R, S] masses spread evenly between [R, S + 1] edges."""
    masses = masses + floor
    cdf = F.pad((masses / masses.sum(dim=1, keepdim=True)).cumsum(dim=1), (1, 0))
    above = torch.searchsorted(cdf, quantiles.contiguous(), right=True)
    below = (above - 1).clamp(min=0)
    above = above.clamp(max=masses.shape[1])
    mass = cdf.gather(1, above) - cdf.gather(1, below)
    share = (quantiles - cdf.gather(1, below)) / torch.where(mass < floor, 1.0, mass)
    return torch.lerp(edges.gather(1, below), edges.gather(1, above), share)
