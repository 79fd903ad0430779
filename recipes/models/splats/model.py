"""A scene as Gaussians, each with a place, a shape, an opacity and a colour that depends on the view."""

# Axes: N splats, H rows and W columns of an image.

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipes.models.cameras import Camera
from recipes.models.radiance.rendering import Scene
from recipes.models.refinement import CameraProbe
from recipes.models.splats import plain
from recipes.models.splats.backends import Rasteriser, rasteriser_for
from recipes.models.splats.formulas import BLUR, FLAT, ROUGH_FAINTEST, ROUGH_HIDDEN, Gaussians, Viewpoint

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
    planes: Tensor
    """[3, H, W] blend of the splats' planes, as in `plain.planes`; or [0, H, W] if they were not asked for."""

    @property
    def normals(self) -> Tensor:
        """[3, H, W] unit vectors in the scene's axes, towards the camera's side; 0 where nothing is met."""
        return -F.normalize(self.planes, dim=0)

    @property
    def depth(self) -> Tensor:
        """[H, W] at which half of the light is stopped; 0 where it never is. It has the gradient of a mean depth."""
        mean = ((1 - self.transmittance).clamp(min=1e-6) / self.inverse_distance.clamp(min=1e-12))[0]
        return self.median * (mean / mean.detach())

    def resized(self, height: int, width: int) -> "Raster":
        """Sampled at so many places, without the colour."""
        images = self.transmittance, self.inverse_distance, self.median[None], self.planes
        light, nearness, median, planes = (F.interpolate(x[None], (height, width), mode="bilinear")[0] for x in images)
        return Raster(planes[:0], light, nearness, median[0], planes)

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

    def load_rasteriser(self) -> Rasteriser:
        """On a GPU the first call may take minutes, so make it before processes wait for each other in a step."""
        return rasteriser_for(self.positions.device)

    def viewpoint(self, camera: Camera, pixel_center: float, has_planes: bool = False) -> Viewpoint:
        """Splats have learnt to count on the blur. So in a larger image it keeps the angle that it had in training."""
        zoom = max(1.0, abs(camera.fx) / (self.scene.longest_focal or math.inf))
        view = camera.viewpoint(self.scene.origin, self.scene.near / 2, pixel_center)
        return replace(view, blur=BLUR * zoom**2, has_planes=has_planes)

    def forward(
        self,
        camera: Camera,
        pixel_center: float = 0.5,
        fade: Tensor | None = None,
        probe: Tensor | None = None,
        camera_probe: Tensor | None = None,
        degree: int = 3,
        planes: bool = False,
        rough: bool = False,
    ) -> Raster:
        """It is in float32, whatever the mixed precision.

        Args:
            fade: and `probe` are those of `plain.rasterise`.
            camera_probe: [10], and not read. Its gradient is that of a correction of the camera; see `Refinement`.
            degree: higher harmonics are left out.
            planes: whether the raster is to have them, and so normals.
            rough: whether to leave out the faint fringes of splats, and what is nearly hidden.
        """
        device = self.positions.device
        splats = self.gaussians
        fade = torch.ones_like(self.screen_gradients) if fade is None else fade
        probe = torch.empty_like(self.positions) if probe is None else probe
        view = self.viewpoint(camera, pixel_center, planes)
        if rough:
            view = replace(view, faintest=ROUGH_FAINTEST, hidden=ROUGH_HIDDEN)
        if (count := (degree + 1) ** 2 - 1) < len(splats.harmonics) // 3:
            harmonics = splats.harmonics if count else splats.harmonics.detach()  # Adam then has nothing to do.
            splats = splats._replace(harmonics=harmonics.unflatten(0, (3, -1))[:, :count].flatten(0, 1))
        with torch.autocast(device.type, enabled=False):
            if camera_probe is not None:
                splats = splats._replace(positions=CameraProbe.apply(splats.positions, camera_probe, view))
            image = self.load_rasteriser()(splats, view, fade, probe)
        color, transmittance, inverse_distance, median, blend = image.split([3, 1, 1, 1, len(image) - 6])
        return Raster(color, transmittance, inverse_distance, median[0].detach(), blend)


def balls(positions: Tensor, sizes: Tensor, colors: Tensor, opacities: Tensor, degree: int) -> Gaussians:
    """Nearly round splats of one colour each, from [N, 3] positions and colours, and [N] deviations and opacities."""
    count = len(positions)
    rotations = torch.eye(4, 1).expand(4, count)
    harmonics = torch.zeros(3 * (degree + 1) ** 2 - 3, count)
    # Turning a round splat changes nothing. Its gradient would be rounding alone, which Adam makes into full steps.
    scales = sizes.log() + torch.tensor([[-0.15], [0.0], [0.15]])
    return Gaussians(positions.T, scales, rotations, opacities.logit()[None], (colors.T - 0.5) / FLAT, harmonics)
