"""A coloured mesh from rendered depths and colours (Curless and Levoy 1996).

Unlike a level of the density, this works for any field, and has only the surfaces that the cameras see.
"""

# Axes: P nodes or vertices.

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from recipes.models.radiance.rendering import Scene
from recipes.outputs.images import Render, to_bytes

BAND_CELLS = 3
"""A depth says something of the nodes up to this many cells behind it."""
CHUNK = 1 << 16
SPECK = 0.002
"""A separate piece with less than this share of the vertices is dropped."""
CRUMB = 0.05
"""In an open scene, real objects stand on something. There a piece needs this share of the largest one's vertices."""


def fuse(renders: list[Render], scene: Scene, resolution: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Vertices, faces and 8-bit vertex colours in the scene's box, whose longest side gets `resolution` nodes.

    The vertices are in the cameras' frame, and in float64.
    """
    from scipy.ndimage import minimum_filter
    from skimage import measure

    renders = [replace(rendered, camera=rendered.camera.relative_to(scene.origin)) for rendered in renders]
    cell = 2 * max(scene.half_sides) / (resolution - 1)
    shape = tuple(round(2 * half / cell) + 1 + 2 * BAND_CELLS for half in scene.half_sides)
    corner = np.array(scene.local_center) - cell * (np.array(shape) - 1) / 2
    pixel = float(np.median([x.depth[x.depth > 0].median().nan_to_num().item() / abs(x.camera.fx) for x in renders]))
    band = BAND_CELLS * max(cell, pixel)
    sums, counts = torch.zeros(2, int(np.prod(shape)))
    for nodes in torch.arange(len(sums), dtype=torch.int32).split(CHUNK):
        points = torch.stack(torch.unravel_index(nodes, shape), dim=1) * cell + sums.new_tensor(corner)
        span = slice(int(nodes[0]), int(nodes[-1]) + 1)
        for rendered in renders:
            _, gaps = _gaps(rendered, points, scene.is_object)
            sums[span] += (gaps / band).clamp(max=1).where(gaps > -band, 0)
            counts[span] += gaps > -band

    distances = (sums / counts).nan_to_num(-1).view(shape).numpy()  # What no camera sees is inside.
    if scene.is_object:
        distances[[0, -1]] = distances[:, [0, -1]] = distances[:, :, [0, -1]] = 1
    # A room has no inside, so there the surface ends where the views do.
    known = None if scene.is_object else minimum_filter(counts.view(shape).numpy() >= min(2, len(renders)), 3)
    try:
        vertices, faces, _, _ = measure.marching_cubes(distances, 0.0, mask=known, allow_degenerate=False)
    except (ValueError, RuntimeError):  # Its two ways to say that there is no surface.
        return np.empty((0, 3)), np.empty((0, 3), int), np.empty((0, 3), np.uint8)
    vertices, faces = _without_specks(vertices * cell + corner, faces, 0 if scene.is_object else CRUMB)
    return vertices + scene.origin, faces, _colors(renders, sums.new_tensor(vertices), band)


def _gaps(rendered: Render, points: Tensor, blank_is_empty: bool) -> tuple[Tensor, Tensor]:
    """[P] pixels, and how far each point is in front of the surface there; −∞ if the render does not tell."""
    pixels, depths = rendered.camera.project(points)
    surface = rendered.depth.flatten()[pixels]
    gaps = torch.where(surface > 0, surface - depths, torch.inf if blank_is_empty else -torch.inf)
    return pixels, gaps.where(pixels >= 0, -torch.inf)


def _colors(renders: list[Render], vertices: Tensor, band: float) -> np.ndarray:
    """The mean over the renders that see a vertex. One that none sees takes after those that nearly do."""
    sums = vertices.new_full((len(vertices), 3), 0.5e-12)
    weights = vertices.new_full((len(vertices), 1), 1e-12)
    for rendered in renders:
        pixels, gaps = _gaps(rendered, vertices, blank_is_empty=False)
        weight = 1 / (1 + (2 * gaps[:, None] / band) ** 4)
        sums = sums + weight * rendered.color.flatten(0, 1)[pixels]
        weights = weights + weight
    return to_bytes((sums / weights).numpy())


def _without_specks(vertices: np.ndarray, faces: np.ndarray, crumb: float) -> tuple[np.ndarray, np.ndarray]:
    from trimesh.graph import connected_component_labels

    pieces = connected_component_labels(np.vstack([faces[:, :2], faces[:, 1:]]), len(vertices))
    sizes = np.bincount(pieces)
    kept = sizes[pieces] >= min(sizes.max(), max(SPECK * len(vertices), crumb * sizes.max()))
    return vertices[kept], (kept.cumsum() - 1)[faces[kept[faces[:, 0]]]]
