"""The pose from which a scene best matches a photo, for held-out views whose given pose is not exact."""

# Axes: H rows and W columns of an image, P of its pixels.

import numpy as np
import torch

from recipes.models.cameras import Camera
from recipes.models.refinement import POSE, SIZE, corrected

NUM_PIXELS, LEAST_PIXELS = 6000, 100
BLURS = (1 / 50, 1 / 150, 1 / 500)
"""From coarse to fine, as shares of the width. What four times the blur leaves is taken off, and with it the light."""
MARGIN = 0.015
NOISE = 0.015
"""In a brightness. Larger errors count for less."""
STIFFNESS = np.repeat([0.4, 1.6], 3)
"""A turn by a pixel, and a move that shifts as much, cost what this error in one pixel does. Without that, the model's
own faults in one half would be taken for a pose, at the cost of the other half. Past a pixel the cost levels off."""


def aligned(camera: Camera, image: np.ndarray, depth: np.ndarray, photo: np.ndarray, mask: np.ndarray) -> Camera:
    """The `camera` of a render's [H, W, 3] `image` and [H, W] `depth`, with the pose that fits the photo.

    The render's pixels are put in space by their depths, and the pose is sought at which the photo shows their
    brightness, up to a gain. Only the pixels of the photo that the [H, W] `mask` marks have any effect.
    """
    from scipy.ndimage import gaussian_filter, map_coordinates, minimum_filter
    from scipy.optimize import least_squares

    inner = minimum_filter(mask, 1 + 2 * round(MARGIN * camera.width), mode="constant")
    pixels = np.random.default_rng(0).permutation(np.flatnonzero(inner & (depth > 0)))[:NUM_PIXELS]
    if len(pixels) < LEAST_PIXELS:
        return camera
    centred = camera.relative_to(camera.position.tolist())
    depths = torch.from_numpy(depth.ravel()[pixels])
    points = centred.rays()[torch.from_numpy(pixels)].at(depths[:, None])[:, 0].double()  # [P, 3]
    units = np.repeat([1, float(depths.median())], 3)

    def correction(pose: np.ndarray) -> np.ndarray:
        return np.pad(pose * units, (0, SIZE - POSE))

    def detail(colors: np.ndarray, blur: float) -> np.ndarray:
        weights = mask.astype(np.float32)
        fine, coarse = (
            gaussian_filter(colors.mean(axis=2) * weights, x) / gaussian_filter(weights, x).clip(min=1e-6)
            for x in max(0.7, blur * camera.width) * np.array([1, 4])
        )
        return (fine - coarse).astype(np.float64)

    def errors(pose: np.ndarray, own: np.ndarray, target: np.ndarray) -> np.ndarray:
        column, row = (x.numpy() - 0.5 for x in corrected(centred, correction(pose)).locate(points)[:2])
        there = map_coordinates(target, [row, column], order=1, mode="nearest")
        residuals = own * (own @ there) / (own @ own + 1e-12) - there
        shifts = pose * abs(camera.fx)
        prior = STIFFNESS * np.sqrt(len(pixels) / NUM_PIXELS) * shifts / (1 + np.abs(shifts))
        return np.concatenate([residuals / np.sqrt(1 + np.abs(residuals) / NOISE), prior])

    pose = np.zeros(POSE)
    for blur in BLURS:
        images = detail(image, blur).ravel()[pixels], detail(photo, blur)
        pose = least_squares(errors, pose, args=images, x_scale=2 / abs(camera.fx), max_nfev=15, ftol=1e-4).x
    return corrected(camera, correction(pose))
