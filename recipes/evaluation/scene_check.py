"""Whether a trained scene explains its photos. With wrong poses or lenses it cannot.

The yardstick is the mean training photo, which knows no pose. A model that was given wrong ones is little better than
that: it may learn its training photos in part, as fog in front of each camera, but then fails on the held-out ones.
"""

# Axes: V views, S pixels along a side of a thumbnail.

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from recipes.data.photos.pixels import Pixels
from recipes.models.cameras import Camera, spread
from recipes.models.radiance.rendering import blend

NUM_VIEWS = 16
SIDE = 64
MOST_LEFT = 0.7
"""The share of the mean photo's error that a scene may leave in its typical view. After 100 steps, five real captures
left 0.07 to 0.51 on held-out views; with shuffled, inverted or shaken poses, two captures left 0.81 or more."""
LEAST_ERROR = 0.15
"""A view is explained if no more than this share of its variance is left, however good the mean photo is."""

Colors = Callable[[Camera], Tensor]
"""Gives [H, W, 3] colours."""


def unexplained(render: Colors, train: Pixels, held_out: Pixels | None, background: float) -> str | None:
    """Why the scene cannot be used, if so."""
    for part, (errors, blind_errors) in view_errors(render, train, held_out, background).items():
        left = (errors / blind_errors * (errors > LEAST_ERROR)).median()
        if left > MOST_LEFT:
            return (
                f"it does not explain its own {part} photos: its renders have {left:.0%} of the error that their plain "
                "mean has. Check the poses, camera_axes and the lens, and that nothing moved; or train longer."
            )
    return None


def view_errors(render: Colors, train: Pixels, held_out: Pixels | None, background: float) -> dict[str, list[Tensor]]:
    """For the training and the held-out views: [V] errors of their renders, and those of the mean training photo."""
    parts = {"training": train} | ({"held-out": held_out} if held_out else {})
    thumbnails = {part: _thumbnails(render, pixels, background) for part, pixels in parts.items()}
    photos, _, masks = thumbnails["training"]
    mean = (photos * masks).sum(dim=0) / masks.sum(dim=0).clamp(min=1e-6)
    return {
        part: [_errors(images, photos, masks) for images in (renders, mean.expand_as(photos))]
        for part, (photos, renders, masks) in thumbnails.items()
    }


def _thumbnails(render: Colors, pixels: Pixels, background: float) -> tuple[Tensor, ...]:
    """Of a few views: [V, 3, S, S] photos and renders, and [V, 1, S, S] shares of each pixel that count."""
    views = []
    for index in spread(len(pixels.views), NUM_VIEWS):
        full = pixels.cameras[index]
        camera, rgba, mask = pixels.reduced(index, max(1, max(full.width, full.height) // SIDE))
        colors = torch.cat([blend(rgba.permute(1, 2, 0).cpu(), background), render(camera)], dim=2).permute(2, 0, 1)
        views.append(F.adaptive_avg_pool2d(torch.cat([colors, mask.cpu()]), SIDE))
    photos, renders, masks = torch.stack(views).split(3, dim=1)
    return photos, renders, masks.floor()


def _errors(images: Tensor, photos: Tensor, masks: Tensor) -> Tensor:
    """[V] shares of the photos' variance that the images leave at their best exposure. A blank photo has none."""
    counts = masks.sum(dim=(2, 3), keepdim=True).clamp(min=1)
    images, photos = (
        ((x - (x * masks).sum(dim=(2, 3), keepdim=True) / counts) * masks).flatten(1) for x in (images, photos)
    )
    return (1 - F.cosine_similarity(images, photos).relu().square()).clamp(min=1e-6) * (photos.std(dim=1) > 0.01) + 1e-9
