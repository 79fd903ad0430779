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
from recipes.data.photos.views import Points
from recipes.models.depth_maps import find_depths
from recipes.models.stereo import Picture

SIDE = 120
"""Of a map, about."""


class DepthMaps:
    """Each view's [h, w] `maps` of depths along the camera's axis. They are 0 where nothing is known."""

    def __init__(self, pixels: Pixels, maps: list[Tensor]) -> None:
        self.pixels = pixels
        self.maps = maps
        squares = [F.interpolate(x[None, None], (SIDE, SIDE), mode="nearest-exact") for x in maps]
        self._squares = torch.cat(squares).flatten().to(pixels.device)
        self._inverses = []
        for camera, depths in zip(pixels.cameras, maps, strict=True):
            lengths = camera.resized(*depths.shape[::-1]).rays().directions.norm(dim=1).view_as(depths)
            inverse = torch.where(depths > 0, 1 / (depths * lengths), 0)
            self._inverses.append((inverse.to(pixels.device), float(inverse[depths > 0].median().nan_to_num(1))))

    def of_pixels(self, ids: Tensor) -> Tensor:
        """[R] depths."""
        return self._squares[self.pixels.cell_of(ids, SIDE)]

    def depth(self, view: int, size: Sequence[int]) -> Tensor:
        """A view's [H, W] depths, for that height and width."""
        depths = self.maps[view].to(self.pixels.device)
        return F.interpolate(depths[None, None], size, mode="nearest-exact")[0, 0]

    def inverse_distance(self, view: int, size: Sequence[int]) -> tuple[Tensor, float]:
        """A view's [1, H, W] values of 1 / distance from the camera, and the median of those that are known."""
        inverse, median = self._inverses[view]
        return F.interpolate(inverse[None, None], size, mode="nearest-exact")[0], median


def small_picture(pixels: Pixels, index: int, origin: list[float]) -> Picture:
    """Its camera counts from `origin`."""
    full = pixels.cameras[index]
    camera, rgba, mask = pixels.reduced(index, max(1, round(max(full.width, full.height) / SIDE)))
    return Picture(camera.relative_to(origin), torch.cat([rgba[:3], rgba[3:] * mask]))


def depths_of_views(pixels: Pixels, points: Points, origin: list[float]) -> list[Tensor]:
    """The `maps`, for pixels on the CPU."""
    pictures = [small_picture(pixels, index, origin) for index in range(len(pixels.views))]
    positions = torch.from_numpy(points.positions - origin).float()
    return find_depths(pictures, positions, [points.seen_in.get(view.name) for view in pixels.views])


def measured_maps(pixels: Pixels) -> list[Tensor]:
    """The `maps` from the views' files of depths, for pixels on the CPU."""
    pictures = (small_picture(pixels, index, [0.0] * 3) for index in range(len(pixels.views)))
    return [read_map(view, x.camera) * (x.rgba[3] > 0.5) for view, x in zip(pixels.views, pictures, strict=True)]
