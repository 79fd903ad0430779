"""The rasteriser in plain PyTorch. It is slow, and the others are tested against it."""

# Axes: N splats, M of them in view, T tiles in a row, K splats on a tile, P pixels of a tile.

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from recipes.models.splats import formulas
from recipes.models.splats.formulas import FLAT, STRONGEST, Gaussians, Viewpoint
from recipes.models.transfers import send

TILE = 16
MARGIN = 0.5
"""In radians. A splat that is farther outside the view of a lens that is not usual is not drawn."""


class Ellipses(NamedTuple):
    """The splats in view, nearest first."""

    centers: Tensor
    """[M, 2] in pixels."""
    conics: Tensor
    """[M, 3] the entries xx, xy and yy of the inverse covariance."""
    opacities: Tensor
    colors: Tensor
    """[M, 4] with 1 / distance as the last, or [M, 7] with the plane after that."""
    depths: Tensor
    half_sides: Tensor
    """[M, 2] of the box outside which a splat is too faint."""
    probe: Tensor


def rasterise(splats: Gaussians, view: Viewpoint, fade: Tensor, probe: Tensor) -> Tensor:
    """A [6, H, W] image, or a [9, H, W] one if the view `has_planes`.

    It has the colour as if on black; the light that gets through; the blend of 1 / distance; without a gradient, the
    depth at which half of the light is stopped; and the blend of the `planes`.

    Args:
        fade: [N] factors of the opacities.
        probe: [3, N], and not read. Its gradient is that of each splat's place on the screen: first the sum over pixels
            of its size (Ye et al. 2024), which is large where one splat cannot show all the detail; then its x and y.
    """
    ellipses = project(splats, view, fade, probe)
    rows = [checkpoint(_row, ellipses, top, view, use_reentrant=False) for top in range(0, view.height, TILE)]
    return torch.cat(rows, dim=1)[:, : view.height, : view.width]


def arms(splats: Gaussians) -> Tensor:
    """[N, 3, 3] whose columns are the splats' axes, each a deviation long. A covariance is `arms @ arms.mT`."""
    return _axes(splats) * splats.scales.T.exp()[:, None]


def _axes(splats: Gaussians) -> Tensor:
    columns = formulas.axes(*F.normalize(splats.rotations, dim=0))
    return torch.stack([torch.stack(x, dim=1) for x in columns], dim=2)


def planes(splats: Gaussians, offsets: Tensor, thinnest: float) -> Tensor:
    """[N, 3] vectors m for splats at [N, 3] `offsets` from a camera, whose rays r meet their planes at r / (m · r).

    A plane holds the densest point of each ray near the splat's centre (Zhang et al. 2024). So a flat splat lies in
    its plane, and that of a round one faces the camera.
    """
    axes = _axes(splats)
    variances = (2 * splats.scales.T).exp() + thinnest**2 * offsets.detach().square().sum(1, keepdim=True) + 1e-24
    normals = (axes * ((axes * offsets[..., None]).sum(1) / variances)[:, None]).sum(2)
    return normals / ((normals * offsets).sum(1, keepdim=True) + 1e-24)


def project(splats: Gaussians, view: Viewpoint, fade: Tensor, probe: Tensor) -> Ellipses:
    turn = send(view.world_to_camera, splats.positions)
    offsets = splats.positions.T - send(view.position, splats.positions)
    points = offsets @ turn.T
    centers, slopes = (through_usual_lens if view.lens.is_usual else through_any_lens)(view, points)
    in_x, in_y = (slopes @ turn @ arms(splats)).unbind(1)
    xx = in_x.square().sum(1) + view.blur
    xy = (in_x * in_y).sum(1)
    yy = in_y.square().sum(1) + view.blur
    determinants = torch.linalg.cross(in_x, in_y).square().sum(1) + view.blur * (xx + yy - view.blur)
    conics = torch.stack([yy, -xy, xx], dim=1) / determinants[:, None]

    count = len(splats.harmonics) // 3
    basis = torch.stack(formulas.spherical_harmonics(*F.normalize(offsets.detach(), dim=1).T))[:count]
    colors = (0.5 + FLAT * splats.colors + (splats.harmonics.unflatten(0, (3, count)) * basis).sum(1)).relu().T
    colors = torch.cat([colors, 1 / offsets.norm(dim=1, keepdim=True).clamp(min=1e-12)], dim=1)
    if view.has_planes:
        colors = torch.cat([colors, planes(splats, offsets, view.thinnest)], dim=1)
    opacities = splats.opacities[0].sigmoid() * fade
    half_sides, depths, seen = footprints(view, points, centers, torch.stack([xx, yy], dim=1), opacities)
    order = seen.nonzero()[:, 0]
    order = order[depths[order].argsort(stable=True)]
    return Ellipses(*(x[order] for x in (centers, conics, opacities, colors, depths, half_sides, probe.T)))


@torch.no_grad()
def footprints(
    view: Viewpoint, points: Tensor, centers: Tensor, variances: Tensor, opacities: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """[N, 2] half sides of the splats' boxes in pixels, [N] depths to sort by, and [N] flags of those in view.

    `points` are in the camera's axes, and `variances` are [N, 2] along the image's.
    """
    half_sides = (2 * (opacities / view.faintest).log().relu()[:, None] * variances).sqrt()
    middle = send([view.width / 2, view.height / 2], points)
    depths = points.norm(dim=1) if view.lens.is_wide else points[:, 2].detach()
    seen = ((centers - middle).abs() < middle + half_sides).all(1) & (depths > view.near)
    return half_sides, depths, seen & (opacities > view.faintest)


def through_usual_lens(view: Viewpoint, points: Tensor) -> tuple[Tensor, Tensor]:
    """For [N, 3] points in the camera's axes: [N, 2] pixels, and their [N, 2, 3] Jacobians.

    Outside the field the lens goes on in a straight line.
    """
    new = partial(send, like=points)
    z = points[:, 2:].clamp(min=view.near)
    ideal = points[:, :2] / z
    limits = new(view.limits)
    focal = new(view.pinhole[:2])
    held = ideal.detach() * (view.field[4] / ideal.detach().norm(dim=1, keepdim=True)).clamp(max=1)
    x, y, xx, xy, yy = formulas.distort(*held.T, *view.distortion)
    slopes = focal[:, None] * torch.stack([xx, xy, xy, yy], dim=1).view(-1, 2, 2)
    pixels = focal * torch.stack([x, y], dim=1) + new(view.pinhole[2:]) + (slopes @ (ideal - held)[..., None])[..., 0]
    leaning = -ideal.clamp(limits[::2], limits[1::2])[..., None]
    return pixels, torch.cat([slopes, slopes @ leaning], dim=2) / z[..., None]


def through_any_lens(view: Viewpoint, points: Tensor) -> tuple[Tensor, Tensor]:
    """The same by autograd, at any angle from the axis. A Jacobian's own gradient is that of its size alone."""
    fx, fy, cx, cy = view.pinhole
    distances = points.norm(dim=1).clamp(min=1e-12)
    x, y, z = points.detach().T
    off_axis = (x * x + y * y + 1e-18).sqrt()
    angles = torch.atan2(off_axis, z)
    held = angles.clamp(max=view.widest_angle)
    x = x / off_axis
    y = y / off_axis
    sines = held.sin()
    cosines = held.cos()
    beyond = angles - held
    with torch.enable_grad():
        direction = [part.requires_grad_() for part in (x * sines, y * sines, cosines.clone())]
        u, v = view.lens.project(*direction)
        rows = [torch.autograd.grad(a.sum(), direction, retain_graph=True, materialize_grads=True) for a in (u, v)]
    slopes = torch.stack([fx * torch.stack(rows[0]), fy * torch.stack(rows[1])])  # [2, 3, N]
    outward = (slopes * torch.stack([x * cosines, y * cosines, -sines])).sum(dim=1)
    pixels = torch.stack([fx * u.detach() + cx, fy * v.detach() + cy]) + beyond * outward
    pixels = torch.where(beyond < MARGIN, pixels, 1e9).T
    slopes = (slopes / distances).permute(2, 0, 1)
    if points.requires_grad:
        pixels = pixels + (slopes.detach() * (points - points.detach())[:, None]).sum(dim=2)
    return pixels, slopes


def _row(ellipses: Ellipses, top: int, view: Viewpoint) -> Tensor:
    """[6 or 9, TILE, W or more] for one row of tiles."""
    new = ellipses.centers.new_tensor
    lefts = torch.arange(0, view.width, TILE).to(ellipses.centers)
    corners = torch.stack([lefts, torch.full_like(lefts, top)], dim=1)[:, None]  # [T, 1, 2]
    touches = ((ellipses.centers - corners - TILE / 2).abs() < ellipses.half_sides + TILE / 2).all(2)  # [T, M]
    chosen = touches.byte().argsort(dim=1, descending=True, stable=True)[:, : int(touches.sum(1).max())]  # [T, K]
    pixels = corners + new([[k % TILE + 0.5, k // TILE + 0.5] for k in range(TILE**2)])  # [T, P, 2]

    offsets = _Probed.apply(pixels[:, :, None] - ellipses.centers[chosen][:, None], ellipses.probe[chosen])
    dx, dy = offsets.unbind(3)
    xx, xy, yy = ellipses.conics[chosen][:, None].unbind(3)  # [T, P, K]
    opacities = (ellipses.opacities[chosen] * touches.gather(1, chosen))[:, None]
    alphas = opacities * torch.exp(-0.5 * (xx * dx * dx + yy * dy * dy) - xy * dx * dy)
    alphas = alphas.clamp(max=STRONGEST) * (alphas > view.faintest)
    light = F.pad(1 - alphas, (1, 0), value=1).cumprod(dim=2)
    weights = alphas * light[..., :-1] * (light[..., :-1] > view.hidden)
    depths = F.pad(ellipses.depths[chosen], (0, 1)).gather(1, (light[..., 1:] > 0.5).sum(2))
    blend = weights @ ellipses.colors[chosen]
    channels = blend[..., :3], 1 - weights.sum(2, keepdim=True), blend[..., 3:4], depths[..., None], blend[..., 4:]
    return torch.cat(channels, dim=2).unflatten(1, (TILE, TILE)).permute(3, 1, 0, 2).flatten(2)


class _Probed(torch.autograd.Function):
    """Passes [T, P, K, 2] offsets on, and gives the sizes and the sums of their gradients to the [T, K, 3] probe."""

    @staticmethod
    def forward(context: Any, offsets: Tensor, probe: Tensor) -> Tensor:
        return offsets.view_as(offsets)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        return gradients[0], torch.cat([gradients[0].abs().sum(dim=(1, 3))[..., None], -gradients[0].sum(1)], dim=2)
