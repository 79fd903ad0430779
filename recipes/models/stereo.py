"""Depths between and beyond COLMAP's points, by sweeping planes through each view and comparing its neighbours."""

# Axes: V views, P points, D planes, H rows and W columns of a small image.

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from recipes.models.cameras import Camera

PLANES = 128
NEIGHBOURS = 4
WINDOW = 5
NOISE = 0.01
"""A window that varies less than this matches nothing."""
UNSEEN = 0.7
"""A cost is 1 − the correlation of two windows, or this where the neighbour does not see the place."""
SLOPE_COST = 0.1
JUMP_COST = 1.5
MATCHED = 0.5
"""The highest cost of a match."""
LEAST_ALIKE = 8
"""Of a window's depths. A lone mistake would hang in front of other views."""
AGREEMENT = 1.5
"""In pixels, between a pixel and where it comes back to from a neighbour's depth."""


class Picture(NamedTuple):
    camera: Camera
    rgba: Tensor
    """[4, H, W], and clear where it is masked."""


def neighbours(camera: Camera, others: list[Camera], points: Tensor) -> list[int]:
    """The others that see most of this one's [P, 3] points, from an angle that is neither too small nor too large."""
    own = F.normalize(points - points.new_tensor(camera.position))
    scores = []
    for other in others:
        angles = (F.normalize(points - points.new_tensor(other.position)) - own).norm(dim=1)
        suitable = (angles / 0.1).clamp(max=1).square() * torch.exp(-2 * angles)
        scores.append(float((suitable * (other.project(points)[0] >= 0)).sum()))
    return [k for k in np.argsort(scores)[::-1][:NEIGHBOURS].tolist() if scores[k] > 1e-3 * len(points)]


def sweep(picture: Picture, others: list[Picture], nearest: float) -> tuple[Tensor, Tensor]:
    """[H, W] depths from `nearest` on, and [H, W] whether the photos match there."""
    costs = sweep_costs(picture, others, nearest)
    smooth = _along_rows(costs) + _along_rows(costs.mT).mT
    plane = smooth.argmin(dim=0, keepdim=True).clamp(1, PLANES - 2)
    before, at, after = (smooth.gather(0, plane + k)[0] for k in (-1, 0, 1))
    between = ((before - after) / (2 * (before + after - 2 * at)).clamp(min=1e-6)).clamp(-1, 1)
    return nearest / ((plane[0] + between + 1) / PLANES).square(), costs.gather(0, plane)[0] < MATCHED


def sweep_costs(picture: Picture, others: list[Picture], nearest: float) -> Tensor:
    """[D, H, W] how badly the others match at each plane, from the farthest to that at `nearest`."""
    camera = picture.camera
    grey = picture.rgba[:3].mean(dim=0)[None]
    marks = (torch.arange(PLANES) + 1) / PLANES
    depths = nearest / marks.square()
    points = camera.rays().at(depths.expand(grey.numel(), -1)).transpose(0, 1).reshape(-1, 3)
    mean = window(grey)
    variance = window(grey.square()) - mean.square() + NOISE**2
    best = second = torch.full((PLANES, camera.height, camera.width), 2.0)
    for other, rgba in others:
        column, row, _, seen = other.locate(points)
        places = torch.stack([2 * column / other.width - 1, 2 * row / other.height - 1], dim=1).nan_to_num()
        image = rgba[:3].mean(dim=0)[None, None]
        warped = F.grid_sample(image, places[None, None], padding_mode="border", align_corners=False).view_as(best)
        their_mean = window(warped)
        spread = (variance * (window(warped.square()) - their_mean.square() + NOISE**2)).rsqrt()
        cost = torch.where(seen.view_as(best), 1 - (window(warped * grey) - mean * their_mean) * spread, UNSEEN)
        best, second = best.minimum(cost), second.minimum(best.maximum(cost))
    return ((best + second) / 2 if len(others) > 1 else best).clamp(max=UNSEEN + 0.2)  # Others may be occluded.


def deviations(picture: Picture) -> Tensor:
    """[H, W] of the brightness in each window."""
    grey = picture.rgba[:3].mean(dim=0)[None]
    return (window(grey.square()) - window(grey).square()).relu().sqrt()[0]


def agrees(camera: Camera, depths: Tensor, other: Camera, their_depths: Tensor) -> Tensor:
    """[H, W] whether another view has the same surface."""
    shown, _ = other.project(points := camera.rays().at(depths.view(-1, 1))[:, 0])
    column, row, _, _ = other.locate(points)
    there = other.rays().at(their_depths.view(-1, 1))[shown, 0]
    their_place = torch.stack([shown % other.width + 0.5 - column, shown // other.width + 0.5 - row]).norm(dim=0)
    back = torch.stack(camera.locate(there)[:2]) - torch.stack(camera.locate(points)[:2])
    return ((shown >= 0) & (back.norm(dim=0) < AGREEMENT + their_place - 0.5)).view_as(depths)


def without_specks(depths: Tensor) -> Tensor:
    """[H, W] whether a depth is known, and enough of those around it are alike."""
    around = F.unfold(depths[None, None], WINDOW, padding=WINDOW // 2).view(-1, *depths.shape)
    return ((around - depths).abs() < 0.2 * depths).sum(dim=0) >= LEAST_ALIKE


def window(images: Tensor) -> Tensor:
    """Means over squares, in [D, H, W] images."""
    wide = F.pad(images, (WINDOW // 2,) * 4, mode="replicate")
    for axis in (1, 2):
        wide = sum((wide.narrow(axis, k, images.shape[axis]) for k in range(WINDOW)), torch.zeros(()))
    return wide / WINDOW**2


def _along_rows(costs: Tensor) -> Tensor:
    """[D, H, W] least costs of the paths from above and below, which pay for changing planes (Hirschmüller 2008)."""
    rows = torch.stack([costs, costs.flip(1)]).permute(2, 0, 3, 1).contiguous()  # [H, 2, W, D]
    for before, row in pairwise(rows):
        excess = before - before.amin(dim=-1, keepdim=True)
        beside = F.pad(excess, (1, 1), value=JUMP_COST)
        row += (beside[..., 2:].minimum(beside[..., :-2]) + SLOPE_COST).minimum(excess).clamp(max=JUMP_COST)
    return (rows[:, 0] + rows[:, 1].flip(0)).permute(2, 0, 1)
