"""Finding where the scene is, from the training views alone."""

# Axes: V views, P points. While a box is sought, positions count from the scene's origin.

import numpy as np
import torch
import torch.nn.functional as F

from common import draws
from recipes.data.photos.pixels import Pixels
from recipes.data.photos.placement import origin_of, view_depths
from recipes.models.radiance.rendering import Scene

OUTSIDE = 6
"""Per cent of what the views look at that may lie beyond each wall of the box."""
MARGIN = 0.02
"""Around measured depths, as a share of their box's longest side."""
LEAST_CLEAR = 0.3
"""The share of clear pixels from which on the images may be those of a lone object."""
CARVING_VIEWS = 32
CARVING_CELLS = 48


def find_scene(pixels: Pixels, bounds: tuple[float, float] | None, measured: np.ndarray | None = None) -> Scene:
    """The box is that of the silhouettes if the images have alpha, or else that with the [2, 3] `measured` corners.

    Without either, it holds what most views look at.
    """
    depths = view_depths(pixels.views)
    first = pixels.cameras[0]
    origin = origin_of(pixels.views)
    seen = []
    for camera, depth in zip((x.relative_to(origin) for x in pixels.cameras), depths[:, 1], strict=True):
        x = ((np.linspace(0, camera.width, 9) - camera.cx) / camera.fx).clip(-1.5, 1.5)
        y = ((np.linspace(0, camera.height, 9) - camera.cy) / camera.fy).clip(-1.5, 1.5)
        directions = np.stack(np.broadcast_arrays(x, -y[:, None], -1), axis=-1).reshape(-1, 3)
        seen.append(camera.position + depth * directions @ camera.camera_to_world[:, :3].T)
    low, high = np.percentile(np.concatenate(seen), [OUTSIDE, 100 - OUTSIDE], axis=0)
    center = (low + high) / 2
    half_sides = np.full(3, (high - low).max() / 2)
    if measured is not None:
        center = measured.mean(axis=0) - origin
        half_sides = (measured[1] - measured[0]) / 2 + MARGIN * np.ptp(measured, axis=0).max()
    hull = _silhouettes_box(pixels, origin, center, 3 * half_sides)
    hull = hull and (_silhouettes_box(pixels, origin, hull[0], 1.3 * hull[1]) or hull)
    if is_object := bool(hull and _holds_all_that_is_seen(pixels, origin, *hull)):
        center, half_sides = hull or (center, half_sides)
    near, far = bounds or (0.8 * float(depths[:, 0].min()), 1.2 * float(depths[:, 2].max()))
    size = [first.width, first.height]
    focal = [first.fx, first.fy]
    landmarks = {view.name: view.camera.position.tolist() for view in pixels.views[:: -(-len(pixels.views) // 8)]}
    return Scene(
        near,
        far,
        (center + origin).tolist(),
        half_sides.tolist(),
        is_object,
        size,
        focal,
        landmarks,
        origin,
    )


def _silhouettes_box(
    pixels: Pixels, origin: list[float], center: np.ndarray, half: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Centre and half sides of what is in most views and in front of no clear pixel; None unless in the given box."""
    axis = torch.linspace(-1, 1, CARVING_CELLS)
    nodes = torch.cartesian_prod(axis, axis, axis)  # [P, 3]
    points = (nodes * torch.tensor(half) + torch.tensor(center)).float()
    carved = torch.zeros(len(points), dtype=torch.bool)
    sightings = torch.zeros(len(points))
    chosen = np.unique(np.linspace(0, len(pixels.cameras) - 1, CARVING_VIEWS).astype(int)).tolist()
    for index in chosen:
        camera = pixels.cameras[index].relative_to(origin)
        rgba, mask = pixels.image(index)
        solid = ((rgba[..., 3] > 0) | ~mask).cpu()
        if solid.all():
            continue
        # A thin part between the nodes must not be lost, so the silhouette is widened by the size of a cell.
        distance = max(np.linalg.norm(center - camera.position), half.max())
        reach = int(np.ceil(abs(camera.fx) * np.linalg.norm(half) / (CARVING_CELLS - 1) / distance))
        wide = solid.float()
        for _ in range(2):
            wide = F.max_pool1d(wide, 2 * reach + 1, 1, reach).T
        shown, _ = camera.project(points)
        carved |= (shown >= 0) & (wide.flatten()[shown] == 0)
        sightings += shown >= 0
    left = nodes[~carved & (sightings >= len(chosen) / 2)].numpy()
    if not len(left) or np.abs(left).max() == 1:
        return None
    low, high = left.min(axis=0), left.max(axis=0)
    return center + half * (low + high) / 2, half * ((high - low) / 2 + 1 / (CARVING_CELLS - 1))


def _holds_all_that_is_seen(pixels: Pixels, origin: list[float], center: np.ndarray, half: np.ndarray) -> bool:
    """A room may have clear pixels too, such as the corners of undistorted photos or a sky that was cut out."""
    ids = draws.shuffled(np.arange(min(len(pixels), 20_000)), len(pixels), "box")
    rays, rgba, mask = pixels[torch.from_numpy(ids).to(pixels.device)]
    corners = rgba.new_tensor(np.stack([center - half, center + half]).tolist())
    walls = (corners[:, None] - rays.relative_to(origin).origins) / rays.directions
    hits = walls.amin(dim=0).amax(dim=1).clamp(min=0) < walls.amax(dim=0).amin(dim=1)
    if (rgba[:, 3] == 0).float().mean() < LEAST_CLEAR:
        return False
    return bool(hits[rgba[:, 3] * mask > 0.5].float().mean() > 0.995)
