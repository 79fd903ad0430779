"""The sky of a render. It looks alike from everywhere, so a model may put it at any depth, and a mesh must not."""

from dataclasses import replace

import numpy as np
import torch

from recipes.outputs.images import Render

SMOOTH = 0.04
"""The most by which its colour differs among neighbouring pixels."""
LEAST_SHARE = 0.01


def without_sky(rendered: Render, up: np.ndarray) -> Render:
    """With no depth in smooth, blue or glaring patches that lie above the horizon and reach the image's edge."""
    from scipy import ndimage

    color = rendered.color.numpy()
    shape = rendered.depth.shape
    red, green, blue = color.transpose(2, 0, 1)
    bright = (color.min(axis=2) > 0.9) | ((blue > 0.6) & (blue > red + 0.05) & (blue >= green))
    smooth = ndimage.morphological_gradient(color, size=(3, 3, 1)).max(axis=2) < SMOOTH
    above = (rendered.camera.rays().directions.numpy() @ up > 0).reshape(shape)
    patches, _ = ndimage.label(bright & smooth & above)
    rim = np.concatenate([patches[[0, -1]].ravel(), patches[:, [0, -1]].ravel()])
    large = np.bincount(patches.ravel())[rim] > LEAST_SHARE * patches.size
    sky = ndimage.binary_dilation(np.isin(patches, rim[large & (rim > 0)]), iterations=4, mask=bright)
    return replace(rendered, depth=rendered.depth * torch.from_numpy(~sky))
