"""The rasteriser by gsplat's kernels. Only the number of tiles that the splats touch makes the host wait."""

# Axes: N splats, K harmonics. gsplat's first axis is that of the cameras, of which there is one.

import math
from typing import Any

import gsplat
import numpy as np
import torch
from torch import Tensor

from recipes.models.splats import plain
from recipes.models.splats.formulas import Gaussians, Viewpoint
from recipes.models.splats.plain import TILE
from recipes.models.transfers import send

Projection = tuple[Tensor, Tensor, Tensor, Tensor]
"""[1, N, 2] half sides in pixels, 0 for a splat out of view; [1, N, 2] centres; [1, N] depths; [1, N, 3] conics."""


def rasterise(splats: Gaussians, view: Viewpoint, fade: Tensor, probe: Tensor) -> Tensor:
    """As `plain.rasterise`, but a depth is the mean over the splats that a pixel shows, as gsplat has no median."""
    offsets = splats.positions.T - send(view.position, fade)
    rotations = splats.rotations.T
    deviations = splats.scales.T.exp()
    opacities = splats.opacities.sigmoid() * fade  # [1, N]
    is_pinhole = view.lens.is_usual and not any(view.distortion) and min(view.pinhole[:2]) > 0
    project = _through_pinhole if is_pinhole else _through_lens
    radii, centers, depths, conics = project(view, offsets, rotations, deviations, opacities.detach())

    coefficients = torch.cat([splats.colors[:, None], splats.harmonics.view(3, -1, len(fade))], dim=1)  # [3, K, N]
    degree = math.isqrt(coefficients.shape[1]) - 1
    colors = gsplat.spherical_harmonics(degree, offsets.detach(), coefficients.permute(2, 1, 0))
    distances = offsets.norm(dim=1, keepdim=True).clamp(min=1e-12)
    values = [(colors + 0.5).relu(), distances.reciprocal(), depths.detach().T]
    if view.has_planes:  # See `plain.planes`.
        widened = deviations.hypot(view.thinnest * distances.detach())
        precisions = gsplat.quat_scale_to_covar_preci(rotations, widened, compute_covar=False)[1]
        normals = (precisions * offsets[:, None]).sum(dim=2)
        values.append(normals / ((normals * offsets).sum(dim=1, keepdim=True) + 1e-24))

    held: list[Tensor] = []
    held.append(centers := _Probed.apply(centers, probe, held))
    tiles = -(-view.width // TILE), -(-view.height // TILE)
    _, keys, listed = gsplat.isect_tiles(centers, radii, depths, TILE, *tiles)
    lists = gsplat.isect_offset_encode(keys, 1, *tiles), listed
    image, alpha = gsplat.rasterize_to_pixels(
        centers, conics, torch.cat(values, dim=1)[None], opacities, view.width, view.height, TILE, *lists, absgrad=True
    )
    color, nearness, depth, planes = image.split([3, 1, 1, 3 * view.has_planes], dim=3)
    depth = torch.where(alpha >= 0.5, depth / alpha, 0).detach()
    return torch.cat([color, 1 - alpha, nearness, depth, planes], dim=3).squeeze(0).permute(2, 0, 1)


def _through_pinhole(
    view: Viewpoint, offsets: Tensor, rotations: Tensor, deviations: Tensor, opacities: Tensor
) -> Projection:
    fx, fy, cx, cy = view.pinhole
    intrinsics = np.array([[[fx, 0, cx], [0, fy, cy], [0, 0, 1]]])
    turn = np.eye(4)[None]
    turn[0, :3, :3] = view.world_to_camera
    camera = send(turn, offsets), send(intrinsics, offsets), view.width, view.height
    options = {"eps2d": view.blur, "near_plane": view.near, "opacities": opacities[0]}
    return gsplat.fully_fused_projection(offsets, None, rotations, deviations, *camera, **options)[:4]


def _through_lens(
    view: Viewpoint, offsets: Tensor, rotations: Tensor, deviations: Tensor, opacities: Tensor
) -> Projection:
    """gsplat's projection with distortion has no gradient, so the lens is ours."""
    turn = send(view.world_to_camera, offsets)
    points = offsets @ turn.T
    centers, slopes = (plain.through_usual_lens if view.lens.is_usual else plain.through_any_lens)(view, points)
    slopes = slopes @ turn
    in_space = gsplat.quat_scale_to_covar_preci(rotations, deviations, compute_preci=False)[0]
    xx, xy, _, yy = (slopes @ in_space @ slopes.mT + send(view.blur * np.eye(2), offsets)).flatten(1).unbind(dim=1)
    conics = torch.stack([yy, -xy, xx], dim=1) / (xx * yy - xy * xy).clamp(min=view.blur**2)[:, None]
    radii, depths, seen = plain.footprints(view, points, centers, torch.stack([xx, yy], dim=1), opacities[0])
    radii = radii.clamp(max=1e6).ceil().int() * seen[:, None]
    return radii[None], centers[None], depths[None], conics[None]


class _Probed(torch.autograd.Function):
    """gsplat leaves the sizes of the gradients on the centres that it was given, which `held` has by then."""

    @staticmethod
    def forward(context: Any, centers: Tensor, probe: Tensor, held: list[Any]) -> Tensor:
        context.held = held
        return centers.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        sizes = context.held.pop().absgrad[0].sum(dim=1)
        return gradients[0], torch.cat([sizes[None], gradients[0][0].T]), None
