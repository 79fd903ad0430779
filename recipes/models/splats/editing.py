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
