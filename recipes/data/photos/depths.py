"""Known depths of the training views, for a loss.

A few photos can be explained by fog in front of each camera. These depths hold a model to the surfaces instead.
"""

# Axes: R rays, H rows and W columns of an image, h and w of a small one.

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from recipes.data.photos.measured import read_map
from recipes.data.photos.pixels import Pixels
from recipes.data.photos.placement import view_depths
from recipes.data.photos.views import Points
from recipes.models.depth_maps import depths_from_poses, find_depths
from recipes.models.stereo import Picture

SIDE = 120
"""Of a map, about."""


class DepthMaps:
    """Each view's [h, w] `maps` of depths along the camera's axis. They are 0 where nothing is known."""

    def __init__(self, pixels: Pixels, maps: list[Tensor]) -> None:
        self.pixels = pixels
        self.maps = maps
        self._on_device = [x.to(pixels.device) for x in maps]
        squares = [F.interpolate(x[None, None], (SIDE, SIDE), mode="nearest-exact") for x in maps]
        self._squares = torch.cat(squares).flatten().to(pixels.device)

    def of_pixels(self, ids: Tensor) -> Tensor:
        """[R] depths."""
        return self._squares[self.pixels.cell_of(ids, SIDE)]

    def depth(self, view: int, size: Sequence[int]) -> Tensor:
        """A view's [H, W] depths, for that height and width."""
        return F.interpolate(self._on_device[view][None, None], size, mode="nearest-exact")[0, 0]


def small_picture(pixels: Pixels, index: int, origin: list[float]) -> Picture:
    """Its camera counts from `origin`."""
    full = pixels.cameras[index]
    camera, rgba, mask = pixels.reduced(index, max(1, round(max(full.width, full.height) / SIDE)))
    return Picture(camera.relative_to(origin), torch.cat([rgba[:3], rgba[3:] * mask]))


def depths_of_views(pixels: Pixels, points: Points | None, origin: list[float], threads: int) -> list[Tensor]:
    """The `maps`, for pixels on the CPU."""
    pictures = [small_picture(pixels, index, origin) for index in range(len(pixels.views))]
    if points is None:
        return depths_from_poses(pictures, view_depths(pixels.views)[:, 1].tolist(), threads)
    positions = torch.from_numpy(points.positions - origin).float()
    return find_depths(pictures, positions, [points.seen_in.get(view.name) for view in pixels.views], threads)


def measured_maps(pixels: Pixels) -> list[Tensor]:
    """The `maps` from the views' files of depths, for pixels on the CPU."""
    pictures = (small_picture(pixels, index, [0.0] * 3) for index in range(len(pixels.views)))
    return [read_map(view, x.camera) * (x.rgba[3] > 0.5) for view, x in zip(pixels.views, pictures, strict=True)]
