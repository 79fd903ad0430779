"""What is done to trained splats before they are handed over: pruning by the photos, and moving."""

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
LARGE, LEAST_SHARE = 0.02, 0.008
"""Nor is one with a deviation of so many radians that gives less than this share of all its light."""


@torch.enable_grad()
def seen_by(splats: Splats, cameras: Sequence[Camera]) -> Tensor:
    """[N] flags of the splats that any camera sees well.

    One that is nearly all hidden or beside the view has learnt only its fringe, and is a blob from anywhere else. A
    splat's blending weights sum to the gradient by its colour.
    """
    grey = splats.gaussians._replace(colors=torch.zeros_like(splats.colors), harmonics=splats.harmonics[:0])
    model = Splats(splats.scene, Gaussians(*(x.detach() for x in grey))).to(splats.positions.device)
    positions, scales, _, opacities, *_ = (x.detach() for x in model.gaussians)
    is_seen = torch.zeros_like(model.screen_gradients, dtype=torch.bool)
    for camera in cameras:
        (gradient,) = torch.autograd.grad(model(camera).color[0].sum(), model.colors)
        distances = (positions.T - positions.new_tensor(camera.position - splats.scene.origin)).norm(dim=1)
        sizes = scales.sort(dim=0).values[1:].exp() * abs(camera.fx) / distances  # [2, N] in pixels
        whole = 2 * np.pi * opacities[0].sigmoid() * sizes.prod(dim=0)
        is_large = sizes[1] > LARGE * abs(camera.fx)
        is_seen |= gradient[0] / FLAT > (LEAST_SHARE * whole * is_large).clamp(min=LEAST_PIXELS)
    return is_seen.cpu()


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
