"""A mesh from rendered depths (Curless and Levoy 1996).

Unlike a level of the density, this works for any field, and has only the surfaces that the cameras see.
"""

# Axes: P nodes, points or vertices.

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from recipes.models.radiance.rendering import Scene
from recipes.outputs.images import Render, to_bytes

BAND_CELLS = 3
"""A depth says something of the nodes up to this many cells behind it."""
COARSE = 4
"""Nodes are first measured so many cells apart, and then one by one where there may be a surface."""
AGREEMENT, MEASURED_AGREEMENT = 0.008, 0.02
"""Depths that differ by less than this share are of one surface. A model's must agree better."""
MOST_PARTNERS = 24
WIDEST_HOLE = 0.05
"""Holes up to this share of the box's longest side are closed."""
CHUNK = 1 << 16
SPECK, MEASURED_SPECK = 0.002, 1e-4
"""A separate piece of a lone object, or of measured depths, is dropped under this share of the largest."""
CRUMB = 0.05
"""In a model's open scene, a piece must come within this share of the box's side of a large one."""
LARGE = 0.03
"""As a share of the largest piece's vertices."""
NOTHING = np.empty((0, 3)), np.empty((0, 3), int), np.empty((0, 3), np.uint8)


def fuse(
    renders: list[Render], scene: Scene, resolution: int, measured: bool = False
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Vertices, faces and 8-bit vertex colours in the scene's box, whose longest side gets `resolution` nodes.

    The vertices are in the cameras' frame, and in float64. Depths that were `measured` have no floaters, so small
    pieces of them stay.
    """
    from scipy import ndimage
    from scipy.spatial import KDTree
    from skimage import measure

    renders = [replace(rendered, camera=rendered.camera.relative_to(scene.origin)) for rendered in renders]
    cell = 2 * max(scene.half_sides) / (resolution - 1)
    shape = tuple(round(2 * half / cell) + 1 + 2 * BAND_CELLS for half in scene.half_sides)
    corner = np.array(scene.local_center) - cell * (np.array(shape) - 1) / 2
    pixel = float(np.median([x.depth[x.depth > 0].median().nan_to_num().item() / abs(x.camera.fx) for x in renders]))
    band = BAND_CELLS * max(cell, pixel)

    def distances_at(nodes: np.ndarray) -> np.ndarray:
        parts = torch.from_numpy(nodes).split(CHUNK)
        points = (part * cell + torch.from_numpy(corner) for part in parts)
        return torch.cat([_distances(renders, x.float(), band, scene.is_object) for x in points]).numpy()

    def at_each_node(blocks: np.ndarray) -> np.ndarray:
        return blocks[np.ix_(*(np.arange(side) // COARSE for side in shape))]

    is_near = np.zeros([-(-side // COARSE) for side in shape], bool)
    points = [_surface_points(rendered) for rendered in renders]
    for part in points:
        blocks = np.floor((part - corner) / (COARSE * cell)).astype(int)
        is_near[*blocks[((blocks >= 0) & (blocks < is_near.shape)).all(axis=1)].T] = True
    coarse = distances_at(COARSE * np.argwhere(np.ones_like(is_near)) + COARSE // 2).reshape(is_near.shape)
    if scene.is_object:
        is_near |= ndimage.binary_dilation(coarse > 0) & ~(coarse > 0)
    distances = at_each_node(coarse)
    is_near = at_each_node(ndimage.maximum_filter(is_near, 3))
    distances[is_near] = distances_at(np.argwhere(is_near))

    if scene.is_object:
        distances[[0, -1]] = distances[:, [0, -1]] = distances[:, :, [0, -1]] = 1
    known = np.isfinite(distances)
    try:  # What no camera sees is inside.
        vertices, faces, _, _ = measure.marching_cubes(np.nan_to_num(distances, nan=-1), 0.0, allow_degenerate=False)
    except (ValueError, RuntimeError):  # Its two ways to say that there is no surface.
        return NOTHING
    is_seen = known[*np.floor(vertices).astype(int).T] & known[*np.ceil(vertices).astype(int).T]
    vertices = vertices * cell + corner
    if not scene.is_object:  # A room has no inside, so there the surface ends where the views do.
        reach = band / BAND_CELLS
        tree = KDTree(np.vstack(points), balanced_tree=False)
        is_seen[is_seen] = tree.query(vertices[is_seen], distance_upper_bound=reach)[0] < reach
        faces = faces[is_seen[faces].all(axis=1)]
    if not len(faces):
        return NOTHING
    if scene.is_object or measured:
        vertices, faces = _without_specks(vertices, faces, MEASURED_SPECK if measured else SPECK, 0)
    else:
        vertices, faces = _without_specks(vertices, faces, LARGE, CRUMB * resolution * cell)
    vertices, faces = _without_holes(vertices, faces, WIDEST_HOLE * resolution * cell)
    return vertices + scene.origin, faces, _colors(renders, torch.from_numpy(vertices).float(), band)


def confirmed(renders: list[Render], origin: list[float], measured: bool = False) -> list[Render]:
    """With only the depths that another view has too. The rest are edges, fog and guesses."""
    local = [replace(rendered, camera=rendered.camera.relative_to(origin)) for rendered in renders]
    agreement = MEASURED_AGREEMENT if measured else AGREEMENT
    results = []
    for rendered, own in zip(renders, local, strict=True):
        depths = own.depth.flatten()
        points = own.camera.rays().at(depths[:, None])[:, 0]
        others = sorted(
            (x for x in local if x is not own), key=lambda x: -int((x.camera.project(points[::97])[0] >= 0).sum())
        )
        agrees = torch.full_like(depths, not others, dtype=torch.bool)
        for other in others[:MOST_PARTNERS]:
            left = (~agrees & (depths > 0)).nonzero()[:, 0]
            agrees[left] = _gaps(other, points[left], False)[1].abs() < agreement * depths[left]
        results.append(replace(rendered, depth=own.depth * agrees.view_as(own.depth)))
    return results


def _surface_points(rendered: Render) -> np.ndarray:
    """[P, 3] for the pixels that have a depth."""
    depths = rendered.depth.flatten()
    return rendered.camera.rays().at(depths[:, None])[depths > 0, 0].numpy()


def _distances(renders: list[Render], points: Tensor, band: float, blank_is_empty: bool) -> Tensor:
    """[P] truncated distances in front of the surface, in bands; NaN where no render tells."""
    sums, counts = torch.zeros(2, len(points))
    for rendered in renders:
        _, gaps = _gaps(rendered, points, blank_is_empty)
        weights = (1 + gaps / band).clamp(0, 1)  # Farther behind a surface, it may have ended.
        sums += weights * (gaps / band).clamp(-1, 1)
        counts += weights
    return sums / counts


def _without_holes(vertices: np.ndarray, faces: np.ndarray, widest: float) -> tuple[np.ndarray, np.ndarray]:
    """Each rim that fits into a box with this diagonal gets a fan of faces."""
    from trimesh.graph import connected_component_labels

    edges = faces[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2).astype(np.int64)
    rims = edges[~np.isin(edges @ [len(vertices), 1], edges @ [1, len(vertices)])]
    if not len(rims):
        return vertices, faces
    _, holes = np.unique(connected_component_labels(rims, len(vertices))[rims[:, 0]], return_inverse=True)
    corners = vertices[rims[:, 0]]
    centers = np.column_stack([np.bincount(holes, x) for x in corners.T]) / np.bincount(holes)[:, None]
    is_small = np.bincount(holes, np.linalg.norm(corners - centers[holes], axis=1) > widest / 2) == 0
    fans = np.column_stack([rims[:, ::-1], len(vertices) + is_small.cumsum()[holes] - 1])[is_small[holes]]
    return np.vstack([vertices, centers[is_small]]), np.vstack([faces, fans])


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


def _without_specks(
    vertices: np.ndarray, faces: np.ndarray, share: float, reach: float
) -> tuple[np.ndarray, np.ndarray]:
    """Pieces under this `share` of the largest stay only within `reach` of a larger: real things stand on something."""
    from scipy.spatial import KDTree
    from trimesh.graph import connected_component_labels

    pieces = connected_component_labels(np.vstack([faces[:, :2], faces[:, 1:]]), len(vertices))
    sizes = np.bincount(pieces)[pieces]
    kept = sizes >= max(3, share * sizes.max())
    if reach:
        small = ~kept & (sizes >= 12)
        gaps, _ = KDTree(vertices[kept]).query(vertices[small], distance_upper_bound=reach)
        kept |= np.isin(pieces, pieces[small][gaps < reach])
    return vertices[kept], (kept.cumsum() - 1)[faces[kept[faces[:, 0]]]]
