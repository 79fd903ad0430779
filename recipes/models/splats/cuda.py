"""Blending by gsplat's kernels. The projection is the plain one, which knows every lens that the cameras may have."""

from typing import Any

import gsplat
import torch
from torch import Tensor

from recipes.models.splats import plain
from recipes.models.splats.formulas import Gaussians, Viewpoint
from recipes.models.splats.plain import TILE


def rasterise(splats: Gaussians, view: Viewpoint, fade: Tensor, probe: Tensor) -> Tensor:
    """As `plain.rasterise`, but a depth is the mean over the splats that a pixel shows, as gsplat has no median."""
    ellipses = plain.project(splats, view, fade, probe)
    if not len(ellipses.depths):
        return plain.rasterise(splats, view, fade, probe)
    centers, conics, opacities, colors, depths, half_sides, probe = (x[None].contiguous() for x in ellipses)
    held: list[Tensor] = []
    held.append(centers := _Probed.apply(centers, probe, held))
    tiles = -(-view.width // TILE), -(-view.height // TILE)
    _, keys, listed = gsplat.isect_tiles(centers, half_sides.clamp(max=1e6).ceil().int(), depths, TILE, *tiles)
    starts = gsplat.isect_offset_encode(keys, 1, *tiles)
    values = torch.cat([colors, depths[..., None]], dim=2)
    image, alpha = gsplat.rasterize_to_pixels(
        centers, conics, values, opacities, view.width, view.height, TILE, starts, listed, absgrad=True
    )
    depth = torch.where(alpha >= 0.5, image[..., -1:] / alpha, 0).detach()
    return torch.cat([image[..., :3], 1 - alpha, image[..., 3:4], depth, image[..., 4:-1]], dim=3)[0].permute(2, 0, 1)


class _Probed(torch.autograd.Function):
    """gsplat leaves the sizes of the gradients on the centres that it was given, which `held` has by then."""

    @staticmethod
    def forward(context: Any, centers: Tensor, probe: Tensor, held: list[Any]) -> Tensor:
        context.held = held
        return centers.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradients[0], torch.cat([context.held.pop().absgrad.sum(dim=2, keepdim=True), gradients[0]], dim=2), None
