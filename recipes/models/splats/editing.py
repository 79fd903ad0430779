"""What is done to trained splats before they are handed over: pruning by the photos, levelling and moving."""

# Axes: N splats, K coefficients of the harmonics for each colour, D directions.

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from recipes.models.cameras import Camera
from recipes.models.splats.formulas import FLAT, Gaussians, spherical_harmonics
from recipes.models.splats.model import Splats

LEAST_PIXELS = 0.05
"""A splat that gives a view less light than this share of a pixel's is not seen there."""
MOST_TILT = np.radians(12)
"""Of a floor, from the level that the cameras suggest."""
FLOOR_THICKNESS = 0.01
"""As a share of the subject's size."""
LEAST_FLOOR = 0.08
"""The share of the subject's splats that a floor must hold."""


@torch.enable_grad()
def seen_by(splats: Splats, cameras: Sequence[Camera]) -> Tensor:
    """[N] flags of the splats that any camera sees. A splat's blending weights sum to the gradient by its colour."""
    grey = splats.gaussians._replace(colors=torch.zeros_like(splats.colors), harmonics=splats.harmonics[:0])
    model = Splats(splats.scene, Gaussians(*(x.detach() for x in grey))).to(splats.positions.device)
    is_seen = torch.zeros(len(splats), dtype=torch.bool)
    for camera in cameras:
        (gradient,) = torch.autograd.grad(model(camera).color[0].sum(), model.colors)
        is_seen |= gradient[0].cpu() / FLAT > LEAST_PIXELS
    return is_seen


def level_up(points: np.ndarray, up: np.ndarray, size: float) -> np.ndarray:
    """The [3] normal of the floor among [N, 3] points of a subject of this `size`; without a floor, `up` itself."""
    from scipy.linalg import null_space

    points = points[:: 1 + len(points) // 10_000]
    thickness = FLOOR_THICKNESS * size
    slopes = np.linspace(-np.tan(MOST_TILT), np.tan(MOST_TILT), 41)
    normals = up + np.stack(np.meshgrid(slopes, slopes), axis=2).reshape(-1, 2) @ null_space(up[None]).T
    best = np.zeros(len(points), bool)
    for normal in normals if len(points) > 100 else []:
        heights = points @ normal
        layers = ((heights - heights.min()) / thickness).astype(int)
        counts = np.convolve(np.bincount(layers), [1, 1])  # Of two layers, as the floor may lie between them.
        if counts.max() > best.sum():
            best = np.isin(layers, [counts.argmax() - 1, counts.argmax()])
    if best.sum() < max(100, LEAST_FLOOR * len(points)):
        return up
    _, spreads, axes = np.linalg.svd(points[best] - points[best].mean(axis=0), full_matrices=False)
    normal = axes[2] * np.sign(axes[2] @ up)
    return normal if spreads[1] > 10 * spreads[2] and normal @ up > np.cos(MOST_TILT) else up


def moved(splats: Gaussians, center: np.ndarray, rotation: np.ndarray, scale: float) -> Gaussians:
    """With `center` at zero, then turned by a [3, 3] `rotation` and scaled. Their colours turn with them."""
    from scipy.spatial.transform import Rotation

    new = splats.positions.new_tensor
    x, y, z, w = Rotation.from_matrix(rotation).as_quat()
    left_product = new([[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]])
    count = len(splats.harmonics) // 3
    directions = Rotation.random(64, random_state=0).apply([0, 0, 1])  # [D, 3]
    before, after = (np.array(spherical_harmonics(*x.T))[:count].T for x in (directions, directions @ rotation.T))
    mixing = new(np.linalg.lstsq(after, before)[0] if count else np.empty((0, 0)))  # [K, K]
    return splats._replace(
        positions=new(scale * rotation) @ (splats.positions - new(center)[:, None]),
        scales=splats.scales + np.log(scale),
        rotations=left_product @ splats.rotations,
        harmonics=(mixing @ splats.harmonics.unflatten(0, (3, count))).flatten(0, 1),
    )
