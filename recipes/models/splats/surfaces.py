"""The surface that a raster shows, and losses that make it thin and even (Huang et al. 2024; Chen et al. 2024)."""

# Axes: H rows and W columns of an image.

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from recipes.models.cameras import Camera
from recipes.models.splats.model import Raster, Splats
from recipes.models.transfers import send

SIDE = 120
"""Of the image in which the losses are taken, at most."""
EDGE = 10
"""Where the photo's colour steps by the inverse of this, a crease costs 1/e as much."""
FLATNESS = 0.5
"""The cost of a change of the plane, beside that of a point that lies off its neighbour's plane."""
SAME_SURFACE = 0.25


@dataclass
class Surface:
    """A raster with planes in a few pixels, and the [3, H, W] rays through them, each one unit of depth long."""

    raster: Raster
    rays: Tensor

    @classmethod
    def of(cls, raster: Raster, camera: Camera, lens: Camera) -> Self:
        """`lens` is the camera before it was refined, whose rays can be kept from step to step."""
        scale = min(1, SIDE / max(camera.width, camera.height))
        width, height = (max(2, round(scale * x)) for x in (camera.width, camera.height))
        own = send(_own_rays(*lens.resized(width, height).intrinsics), raster.planes)
        rays = (send(camera.camera_to_world[:, :3, None, None], own) * own).sum(dim=1)
        return cls(raster.resized(height, width), rays)

    @property
    def inverse_depth(self) -> Tensor:
        """[H, W] blend of 1 / depth, where each ray meets the splats' planes."""
        return (self.raster.planes * self.rays).sum(dim=0)

    def normal_loss(self, photo: Tensor) -> Tensor:
        """How far neighbouring pixels lie off each other's planes, and those differ, where the photo has no edge."""
        photo = F.interpolate(photo[None], self.rays.shape[1:], mode="bilinear")[0]
        inverse_depth = self.inverse_depth.detach().clamp(min=1e-6)[None]
        losses = []
        for axis in (1, 2):
            change = self.raster.planes.diff(dim=axis)
            step = self.rays.diff(dim=axis)
            off_plane = (change * _midway(self.rays, axis)).sum(dim=0) / step.square().sum(dim=0).sqrt().clamp(min=1e-6)
            errors = (off_plane.abs() + FLATNESS * change.abs().sum(dim=0)) / _midway(inverse_depth, axis)
            losses.append((errors.log1p() * (-EDGE * photo.diff(dim=axis).abs().mean(dim=0)).exp()).mean())
        return (losses[0] + losses[1]) / 2

    def distortion_loss(self) -> Tensor:
        """How far the mean depth of a pixel's splats is from their median, as a fraction. It draws them together."""
        raster = self.raster
        distance = raster.median * self.rays.square().sum(dim=0).sqrt()
        errors = (raster.inverse_distance * distance - (1 - raster.transmittance)) * (distance > 0)
        return robust(errors, 0.03).mean()


def robust(errors: Tensor, scale: float) -> Tensor:
    """Their sizes, which beyond `scale` grow only as the logarithm."""
    return scale * (errors.abs() / scale).log1p()


@torch.no_grad()
def surface_depth(splats: Splats, camera: Camera) -> Tensor:
    """[H, W] depths of the planes, which unlike the splats' centres follow a slope. At an edge they are the median."""
    raster = splats(camera, planes=True)
    rays = camera.rays().directions.T.reshape(raster.planes.shape).to(raster.planes.device)
    depth = (1 - raster.transmittance[0]) / Surface(raster, rays).inverse_depth
    return torch.where((depth - raster.median).abs() < SAME_SURFACE * raster.median, depth, raster.median).cpu()


def _midway(images: Tensor, axis: int) -> Tensor:
    return images.narrow(axis, 0, images.shape[axis] - 1) + images.diff(dim=axis) / 2


@lru_cache(maxsize=1024)
def _own_rays(width: int, height: int, *lens: Any) -> Tensor:
    return Camera(np.eye(3, 4), width, height, *lens).rays().directions.T.reshape(3, height, width).contiguous()
