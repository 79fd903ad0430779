"""The first splats: COLMAP's points, one for each pixel of known depth, low-opacity ones for the rest, and a sky."""

# Axes: P points, H rows and W columns of a small image.

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import draws
from recipes.models.cameras import Camera
from recipes.models.radiance.rendering import Scene
from recipes.models.splats.formulas import Gaussians
from recipes.models.splats.model import balls
from recipes.models.stereo import Picture

SAME_SURFACE = 0.1
"""Depths that differ by less than this share."""
SKY_SPLATS, SKY_DISTANCE = 1000, 20
"""It lies this many times as far off as the cameras and the subject reach."""
OPACITY = 0.7
GUESSED_OPACITY = 0.1
SKY_OPACITY = 0.6
GUESS_STRIDE = 3
REACH = 11
"""A guess takes the farthest depth in a square of so many pixels, since what is unknown mostly lies behind."""
FARTHER = (1, 1.5, 2.5, 5)


class Seeds(NamedTuple):
    positions: Tensor
    sizes: Tensor
    colors: Tensor


class Sketch(NamedTuple):
    """A view in a few pixels. Its camera counts from the scene's origin."""

    camera: Camera
    colors: Tensor
    """[H·W, 3]"""
    depths: Tensor
    """[H·W], and 0 where it is not known."""
    solid: Tensor
    """[H·W] whether it is neither clear nor masked."""


def first_splats(
    pictures: list[Picture],
    depth_maps: list[Tensor],
    points: tuple[np.ndarray, np.ndarray] | None,
    scene: Scene,
    budget: int,
    degree: int,
    seed: int,
) -> Gaussians:
    """Half of the `budget` is left for densification, unless COLMAP's points need it.

    Args:
        depth_maps: [H, W] for each picture, and 0 where nothing is known.
        points: [P, 3] positions in the cameras' frame, and their [P, 3] colours as bytes.
    """
    sketches = []
    for (camera, rgba), depths in zip(pictures, depth_maps, strict=True):
        solid = rgba[3].flatten() > 0.5
        sketches.append(Sketch(camera, rgba[:3].flatten(1).T, depths.flatten() * solid, solid))

    random = draws.generator(seed, "seeds")
    parts = [(_thinned(_guesses(sketches, scene), budget // 8, random), GUESSED_OPACITY)]
    if not scene.is_object:
        parts.append((_sky(sketches, scene, min(SKY_SPLATS, budget // 16)), SKY_OPACITY))
    if points:
        parts.append((_thinned(_of_points(*points, scene, sketches), budget * 5 // 8, random), OPACITY))
    room = max(budget // 8, budget // 2 - sum(len(seeds.sizes) for seeds, _ in parts))
    parts.append((_thinned(_sheets(sketches), room, random), OPACITY))
    positions, sizes, colors = map(torch.cat, zip(*(seeds for seeds, _ in parts), strict=True))
    opacities = torch.cat([torch.full_like(seeds.sizes, opacity) for seeds, opacity in parts])
    return balls(positions, sizes, colors, opacities, degree)


def _of_points(points: np.ndarray, colors: np.ndarray, scene: Scene, sketches: list[Sketch]) -> Seeds:
    """Each is as large as the gaps to its neighbours. An outlier is no larger than a sheet's would be there."""
    from scipy.spatial import KDTree

    positions = points - scene.origin
    gaps = KDTree(positions).query(positions, 4)[0][:, 1:].mean(axis=1)
    distances, nearest = KDTree([x.camera.position for x in sketches]).query(positions)
    pixel = np.maximum(distances, scene.near) / np.abs([x.camera.fx for x in sketches])[nearest]
    sizes = (gaps / 2).clip(pixel / 20, pixel)
    return Seeds(*(torch.from_numpy(x).float() for x in (positions, sizes, colors / 255)))


def _sheets(sketches: list[Sketch]) -> Seeds:
    """A splat for each pixel of known depth, unless a view that shows that surface more closely has one."""
    parts = []
    for index, (camera, colors, depths, _) in enumerate(sketches):
        positions = camera.rays().at(depths[:, None])[:, 0]
        sizes = depths / abs(camera.fx)
        kept = depths > 0
        for k, other in enumerate(sketches):
            shown, there = other.camera.project(positions)
            same = (shown >= 0) & ((there - other.depths[shown]).abs() < SAME_SURFACE * there)
            kept &= ~(same & (there / abs(other.camera.fx) < sizes * (1.1 if k < index else 0.9)))
        parts.append((positions[kept], 0.55 * sizes[kept], colors[kept]))
    return Seeds(*map(torch.cat, zip(*parts, strict=True)))


def _guesses(sketches: list[Sketch], scene: Scene) -> Seeds:
    """Where depths are unknown: at that of the nearest known pixel, or farther, so as to hide nothing that is known."""
    from scipy.ndimage import distance_transform_edt

    parts = []
    for camera, colors, depths, solid in sketches:
        unknown = (depths == 0).view(camera.height, camera.width)
        filled = torch.full_like(depths, float(np.linalg.norm(scene.local_center - camera.position)) or scene.far)
        if not unknown.all():
            rows, columns = distance_transform_edt(unknown.numpy(), return_distances=False, return_indices=True)
            filled = depths.view_as(unknown)[None, torch.from_numpy(rows), torch.from_numpy(columns)]
            filled = F.max_pool2d(filled, REACH, 1, REACH // 2).flatten()
        lattice = torch.zeros_like(unknown)
        lattice[GUESS_STRIDE // 2 :: GUESS_STRIDE, GUESS_STRIDE // 2 :: GUESS_STRIDE] = True
        ids = ((unknown & lattice).flatten() & solid).nonzero()[:, 0]
        tried = filled[ids, None] * torch.tensor(FARTHER)
        positions = camera.rays()[ids].at(tried)
        hides = torch.zeros(tried.numel(), dtype=torch.bool)
        for other in sketches:
            shown, there = other.camera.project(positions.flatten(0, 1))
            hides |= (shown >= 0) & (there < (1 - SAME_SURFACE) * other.depths[shown])
        free = ~hides.view_as(tried)
        first = free & (free.cumsum(dim=1) == 1)
        parts.append(
            (positions[first], 0.7 * GUESS_STRIDE * tried[first] / abs(camera.fx), colors[ids[first.any(dim=1)]])
        )
    return Seeds(*map(torch.cat, zip(*parts, strict=True)))


def _sky(sketches: list[Sketch], scene: Scene, count: int) -> Seeds:
    """A sphere around all. Each splat has the colour that the photos show in about its direction."""
    turns = torch.arange(count) * math.pi * (3 - math.sqrt(5))
    heights = 1 - (2 * torch.arange(count) + 1) / count
    ring = (1 - heights.square()).sqrt()
    directions = torch.stack([ring * turns.cos(), ring * turns.sin(), heights], dim=1)
    sums = torch.zeros(count, 4)
    spacing = math.sqrt(4 * math.pi / count)
    for camera, colors, depths, solid in sketches:
        ids = torch.arange(0, len(colors), 13)
        seen = F.normalize(camera.rays().directions[ids])
        weights = 0.01 + (solid & (depths == 0))[ids]
        sums += weights * (2 - 2 * directions @ seen.T + spacing**2).pow(-3) @ F.pad(colors[ids], (0, 1), value=1)
    center = np.array(scene.local_center)
    reach = max(*scene.half_sides, *(float(np.linalg.norm(x.camera.position - center)) for x in sketches))
    radius = SKY_DISTANCE * reach
    sizes = torch.full((count,), 0.6 * spacing * radius)
    return Seeds(torch.tensor(center).float() + radius * directions, sizes, sums[:, :3] / sums[:, 3:])


def _thinned(seeds: Seeds, most: int, random: np.random.Generator) -> Seeds:
    """At most so many, and larger to cover as much."""
    if (count := len(seeds.sizes)) <= most:
        return seeds
    kept = torch.from_numpy(np.sort(random.choice(count, most, replace=False)))
    return Seeds(seeds.positions[kept], seeds.sizes[kept] * math.sqrt(count / max(1, most)), seeds.colors[kept])
