"""A scene as Gaussians, each with a place, a shape, an opacity and a colour that depends on the view."""

# Axes: N splats, H rows and W columns of an image.

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Self

import torch
from torch import Tensor, nn

from recipes.models.cameras import Camera
from recipes.models.radiance.rendering import Scene
from recipes.models.splats import plain
from recipes.models.splats.formulas import FLAT, Gaussians, Viewpoint

MAX_SPLATS = 30_000_000


@dataclass
class Raster:
    color: Tensor
    """[3, H, W] light from the splats alone, as if on black."""
    transmittance: Tensor
    """[1, H, W] share of the background that shows."""
    inverse_distance: Tensor
    """[1, H, W] blend of the splats' 1 / distance."""
    median: Tensor
    """[H, W] `depth`, without a gradient."""

    @property
    def depth(self) -> Tensor:
        """[H, W] at which half of the light is stopped; 0 where it never is. It has the gradient of a mean depth."""
        mean = ((1 - self.transmittance).clamp(min=1e-6) / self.inverse_distance.clamp(min=1e-12))[0]
        return self.median * (mean / mean.detach())

    def on(self, background: Tensor | float) -> Tensor:
        return self.color + self.transmittance * background

    def exposed(self, gains: Tensor, offsets: Tensor) -> "Raster":
        """As a photo with these [3] gains and offsets would show it."""
        return replace(
            self,
            color=torch.addcmul(offsets[:, None, None] * (1 - self.transmittance), gains[:, None, None], self.color),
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
    """`screen_gradients`, under the name that checkpoints have."""

    def __init__(self, scene: Scene, gaussians: Gaussians) -> None:
        super().__init__()
        self.scene = scene
        for name, values in gaussians._asdict().items():
            self.register_parameter(name, nn.Parameter(values.clone(memory_format=torch.contiguous_format)))
        self.register_buffer("pull", torch.zeros(len(self)))

    @classmethod
    def like(cls, scene: Scene, weights: Mapping[str, Tensor]) -> Self:
        """A copy of those in a `state_dict`, or one grey ball if it has none."""
        if weights.keys() >= {*Gaussians._fields}:
            return cls(scene, Gaussians(*(weights[name] for name in Gaussians._fields)))
        half = torch.full((1, 3), 0.5)
        return cls(scene, balls(torch.zeros(1, 3), half[:, 0], half, half[:, 0], degree=0))

    def __len__(self) -> int:
        return self.positions.shape[1]

    def __bool__(self) -> bool:
        return True

    @property
    def gaussians(self) -> Gaussians:
        return Gaussians(*(getattr(self, name) for name in Gaussians._fields))

    @property
    def screen_gradients(self) -> Tensor:
        """[N] for a recipe to add up each splat's screen-space gradient in. Change it in place."""
        return self.pull

    def axes(self, indices: Tensor) -> Tensor:
        """[M, 3, 3] for [M] splats. The columns are a splat's axes, each as long as its deviation along that."""
        return plain.arms(Gaussians(*(x[:, indices] for x in self.gaussians)))

    @torch.no_grad()
    def select(self, indices: Tensor, optimizer: torch.optim.Optimizer) -> None:
        """Keep the splats at [M] indices, which may repeat, each with its buffers and the optimiser's moments."""
        for name, old in list(self.named_parameters(recurse=False)):
            new = nn.Parameter(old[..., indices])
            if state := optimizer.state.pop(old, None):
                optimizer.state[new] = {key: x[..., indices] if x.ndim else x for key, x in state.items()}
            for group in optimizer.param_groups:
                group["params"] = [new if x is old else x for x in group["params"]]
            setattr(self, name, new)
        for name, buffer in list(self.named_buffers(recurse=False)):
            setattr(self, name, buffer[..., indices])

    def viewpoint(self, camera: Camera, pixel_center: float) -> Viewpoint:
        return camera.viewpoint(self.scene.origin, self.scene.near / 2, pixel_center)

    def forward(
        self, camera: Camera, pixel_center: float = 0.5, fade: Tensor | None = None, probe: Tensor | None = None
    ) -> Raster:
        """`fade` and `probe` are those of `plain.rasterise`. It is in float32, whatever the mixed precision."""
        device = self.positions.device
        ones = torch.ones_like(self.screen_gradients)
        fade = ones if fade is None else fade
        probe = ones[None] if probe is None else probe
        with torch.autocast(device.type, enabled=False):
            image, depth = _rasteriser(device)(self.gaussians, self.viewpoint(camera, pixel_center), fade, probe)
        color, transmittance, inverse_distance = image.split([3, 1, 1])
        return Raster(color, transmittance, inverse_distance, depth)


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
    rotations = torch.eye(4, 1).expand(4, count)
    harmonics = torch.zeros(3 * (degree + 1) ** 2 - 3, count)
    # Turning a round splat changes nothing. Its gradient would be rounding alone, which Adam makes into full steps.
    scales = sizes.log() + torch.tensor([[-0.15], [0.0], [0.15]])
    return Gaussians(positions.T, scales, rotations, opacities.logit()[None], (colors.T - 0.5) / FLAT, harmonics)
