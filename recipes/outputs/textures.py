"""A mesh's texture, cut from the photos. Each face takes the photo that shows it and its surroundings best."""

# Axes: V vertices, F faces, H rows and W columns of an image, C charts. A chart is a patch of faces with one photo.

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from recipes.models.cameras import Camera
from recipes.outputs.images import Render, to_bytes

MOST_SIDE = 4096
"""Of the texture, as phones can load it. Charts are reduced to fit."""
BORDER = 3
HIDDEN = 0.04
"""A face that is farther than the rendered surface by this share of its depth is not seen."""
SMOOTHING_ROUNDS = 12
LIGHT_SIDE = 24
"""What a photo shows in so few pixels comes from the model instead. So photos of any exposure meet without a seam."""
SHADES = 32
"""Of each channel, in the palette for faces that no photo sees."""


@dataclass
class Texture:
    image: Image.Image
    corners: np.ndarray
    """[F, 3, 2] places in it, from 0 to 1, with y up."""


def cut_texture(
    mesh: Any, colors: np.ndarray, renders: Sequence[Render], photo_of: Callable[[int], tuple[Camera, np.ndarray]]
) -> Texture:
    """For a Trimesh near zero, whose [V, 3] `colors` serve where no photo does.

    `photo_of` gives, for the index of a render, its camera at the photo's size and the [H, W, 3] bytes.
    """
    from trimesh.graph import connected_component_labels

    views = _best_views(mesh, renders)
    pairs = mesh.face_adjacency
    charts = connected_component_labels(pairs[views[pairs[:, 0]] == views[pairs[:, 1]]], len(views))
    shades = colors[mesh.faces].mean(axis=1).astype(int) * SHADES // 256
    palette = np.indices((SHADES,) * 3).reshape(3, -1, 8 * SHADES).transpose(1, 2, 0) * 255 / (SHADES - 1)
    flat = np.column_stack(np.divmod(shades @ [SHADES**2, SHADES, 1], 8 * SHADES)[::-1]) + 0.5
    corners = flat[:, None].repeat(3, axis=1)  # [F, 3, 2] in the pixels of each face's own crop.
    crops = [Image.fromarray(palette.round().astype(np.uint8))]
    crop_of = np.zeros(len(views), int)
    for view in np.unique(views[views >= 0]):
        camera, photo = photo_of(view)
        faces = np.flatnonzero(views == view)
        faces = faces[charts[faces].argsort(kind="stable")]
        places = torch.stack(camera.locate(torch.tensor(mesh.triangles[faces].reshape(-1, 3)))[:2], dim=1).numpy()
        corners[faces] = places.reshape(-1, 3, 2)
        image = Image.fromarray(np.pad(photo, [(BORDER, BORDER)] * 2 + [(0, 0)], mode="edge"))
        for chart in np.split(faces, np.flatnonzero(np.diff(charts[faces])) + 1):
            low = np.floor(corners[chart].min(axis=(0, 1)))
            crop_of[chart] = len(crops)
            crops.append(image.crop((*low, *np.ceil(corners[chart].max(axis=(0, 1))) + 2 * BORDER)))
            corners[chart] -= low - BORDER
    atlas, offsets, scales = _packed(crops)
    corners = (corners * scales[crop_of, None] + offsets[crop_of, None]) / atlas.size
    return Texture(atlas, corners * [1, -1] + [0, 1])


def relit(photo: np.ndarray, is_shown: np.ndarray, rendered: Render) -> np.ndarray:
    """Bytes of the [H, W, 3] photo in the model's light. Where it is not `is_shown`, they are the render's."""
    import torch.nn.functional as F

    size = photo.shape[:2]
    model = F.interpolate(rendered.color.permute(2, 0, 1)[None], size, mode="bilinear")
    own = torch.from_numpy(photo).permute(2, 0, 1)[None].where(torch.from_numpy(is_shown), model)
    small = [max(1, round(LIGHT_SIDE * side / max(size))) for side in size]
    theirs, ours = (F.interpolate(x, small, mode="bilinear", antialias=True) + 0.02 for x in (model, own))
    return to_bytes((own * F.interpolate(theirs / ours, size, mode="bicubic"))[0].permute(1, 2, 0).numpy())


def _best_views(mesh: Any, renders: Sequence[Render]) -> np.ndarray:
    """[F] indices of renders, or −1. A face counts for more the larger and the more frontal a view shows it."""
    from scipy.sparse import coo_array

    count = len(mesh.faces)
    rows, columns = np.vstack([mesh.face_adjacency, mesh.face_adjacency[:, ::-1], np.arange(count)[:, None] + [0, 0]]).T
    averaging = coo_array(((1 / np.bincount(rows)[rows]).astype(np.float32), (rows, columns)), (count, count)).tocsr()
    vertices = torch.tensor(mesh.vertices, dtype=torch.float32)
    normals = mesh.vertex_normals[mesh.faces].mean(axis=1)
    best = np.zeros(count, np.float32)
    views = np.full(count, -1)
    for index, rendered in enumerate(renders):
        pixels, depths = rendered.camera.project(vertices)
        surface = rendered.depth.flatten()[pixels]
        is_seen = ((pixels >= 0) & ((depths < (1 + HIDDEN) * surface) | (surface == 0))).numpy()[mesh.faces].all(axis=1)
        rays = rendered.camera.position - mesh.triangles_center
        squares = np.square(rays).sum(axis=1) + 1e-24
        facing = (rays * normals).sum(axis=1) / np.sqrt(squares)
        scores = (is_seen * facing.clip(min=0.05) * rendered.camera.fx**2 / squares).astype(np.float32)
        for _ in range(SMOOTHING_ROUNDS):
            scores = averaging @ scores
        views[is_seen & (scores > best)] = index
        best = np.maximum(best, scores * is_seen)
    return views


def _packed(crops: list[Image.Image]) -> tuple[Image.Image, np.ndarray, np.ndarray]:
    """On shelves, tallest first. Returns the image, and [C, 2] offsets and scales. The first crop keeps its size."""
    full = np.array([crop.size for crop in crops])
    scale = min(1, MOST_SIDE / np.sqrt(1.1 * full.prod(axis=1).sum()), MOST_SIDE / full.max())
    while True:
        sizes = np.vstack([full[:1], (scale * full[1:]).clip(min=1).astype(int)])
        width = min(MOST_SIDE, max(sizes[:, 0].max(), int(np.sqrt(1.1 * sizes.prod(axis=1).sum()))))
        offsets = np.zeros_like(sizes)
        x, top, bottom = width, 0, 0
        for index in np.argsort(-sizes[:, 1], kind="stable"):
            if x + sizes[index, 0] > width:
                x, top, bottom = 0, bottom, bottom + sizes[index, 1]
            offsets[index] = x, top
            x += sizes[index, 0]
        if bottom <= MOST_SIDE:
            break
        scale *= 0.95
    atlas = Image.new("RGB", (width, bottom), "grey")
    for crop, size, offset in zip(crops, sizes.tolist(), offsets.tolist(), strict=True):
        atlas.paste(crop.resize(size, Image.Resampling.LANCZOS), offset)
    return atlas, offsets, sizes / full
