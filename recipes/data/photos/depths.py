"""What COLMAP's points, and stereo among the views that share them, tell of each training view's depths.

A few photos can be explained by fog in front of each camera. These depths hold a model to the surfaces instead.
"""

# Axes: P points, R rays, H rows and W columns of an image, h and w of a small one.

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from common import draws
from common.console import progress
from common.errors import reading
from common.files import write_bytes
from common.serialization import to_safetensors
from common.state import TrainState
from recipes.data.photos.pixels import Pixels
from recipes.data.photos.views import Points
from recipes.models import stereo
from recipes.models.cameras import spread
from recipes.models.radiance.rendering import Rendering

Result = TypeVar("Result")

SIDE = 120
"""Of a map, about."""
SWEPT_VIEWS = 48
USEFUL_POINTS = 100
"""A capture with fewer is treated as one with none."""
LEAST_POINTS = 10
"""That a view must see to be swept."""
MOST_POINTS = 2000
"""By which its neighbours are chosen."""
MARGIN = 0.1
"""A sample of a ray is on the surface within this share of its depth."""


class DepthMaps:
    """Each view's [h, w] `maps`, which are 0 where nothing is known, and the losses that use them."""

    def __init__(self, pixels: Pixels, maps: list[Tensor], first_weight: float) -> None:
        self.pixels, self.maps, self.first_weight = pixels, maps, first_weight
        squares = [F.interpolate(x[None, None], (SIDE, SIDE), mode="nearest-exact") for x in maps]
        self._squares = torch.cat(squares).flatten().to(pixels.device)
        self._nearness = []
        for camera, depths in zip(pixels.cameras, maps, strict=True):
            lengths = camera.resized(*depths.shape[::-1]).rays().directions.norm(dim=1).view_as(depths)
            nearness = torch.where(depths > 0, 1 / (depths * lengths), 0)
            self._nearness.append((nearness.to(pixels.device), float(nearness[depths > 0].median().nan_to_num(1))))

    def weight(self, state: TrainState) -> float:
        """It falls to a tenth over the run, as the maps are coarser than what a model learns in the end."""
        return self.first_weight * 0.1 ** (state.step / state.last_step)

    def error_of_rays(self, ids: Tensor, rendering: Rendering) -> Tensor:
        """[R] shares of these pixels' light that do not come from the surface."""
        known = self._squares[self.pixels.cell_of(ids, SIDE), None]
        on_it = (rendering.weights * ((rendering.depths - known).abs() < MARGIN * known)).sum(dim=1)
        return (1 - on_it) * (known[:, 0] > 0)

    def error_of_image(self, view: int, nearness: Tensor) -> Tensor:
        """The mean error of a [1, H, W] image of 1 / distance, in shares of the view's usual value."""
        known, usual = self._nearness[view]
        known = F.interpolate(known[None, None], nearness.shape[1:], mode="nearest-exact")[0]
        return ((nearness - known) * known.sign()).abs().mean() / usual


def kept_depths(
    pixels: Pixels, points: Points, origin: list[float], weight: float, made_once: Callable[..., Path]
) -> DepthMaps | None:
    """On all processes. `made_once` is the run's, so that the maps are made only when the cameras are new."""
    if len(points.positions) < USEFUL_POINTS:
        return None
    key = draws.key(repr([(x.camera_to_world.tolist(), x.intrinsics) for x in pixels.cameras]), len(points.positions))

    def make(file: Path) -> None:
        maps = on_one_thread(lambda: find_depths(pixels.on_cpu(), points, origin))
        write_bytes(file, to_safetensors({str(index): x for index, x in enumerate(maps)}))

    with reading(file := made_once(f"depths/{key:x}.safetensors", make), "depth maps, which may be deleted"):
        stored = safetensors.torch.load(file.read_bytes())
        return DepthMaps(pixels, [stored[str(index)] for index in range(len(pixels.views))], weight)


def on_one_thread(work: Callable[[], Result]) -> Result:
    """For work that picks and counts, where a rounding that depends on the number of cores would change much."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return work()
    finally:
        torch.set_num_threads(threads)


def small_picture(pixels: Pixels, index: int, origin: list[float]) -> stereo.Picture:
    """Its camera counts from `origin`."""
    full = pixels.cameras[index]
    camera, rgba, counted = pixels.reduced(index, max(1, round(max(full.width, full.height) / SIDE)))
    return stereo.Picture(camera.relative_to(origin), torch.cat([rgba[:3], rgba[3:] * counted]))


def find_depths(pixels: Pixels, points: Points, origin: list[float]) -> list[Tensor]:
    """A swept depth counts if the photos match there and a neighbour agrees. Other views have their points alone."""
    pictures = [small_picture(pixels, index, origin) for index in range(len(pixels.views))]
    positions, maps, seen = torch.from_numpy(points.positions - origin).float(), [], []
    for view, (camera, _) in zip(pixels.views, pictures, strict=True):
        own = positions[torch.from_numpy(points.seen_in[view.name])] if view.name in points.seen_in else positions
        shown, depths = camera.project(own)
        seen.append(own[shown >= 0][:: 1 + int((shown >= 0).sum()) // MOST_POINTS].clone())
        maps.append(torch.zeros(camera.height, camera.width))
        if view.name in points.seen_in:  # Otherwise they may be hidden.
            maps[-1].view(-1).scatter_reduce_(0, shown[shown >= 0], depths[shown >= 0], "amin", include_self=False)

    chosen = [index for index in spread(len(pictures), SWEPT_VIEWS) if len(seen[index]) >= LEAST_POINTS]
    swept, partners = {}, {}
    with progress("Finding depths", len(chosen)) as advance:
        for index in chosen:
            others = [k for k in chosen if k != index]
            if found := stereo.neighbours(pictures[index].camera, [pictures[k].camera for k in others], seen[index]):
                partners[index] = [others[k] for k in found]
                nearest = float(pictures[index].camera.project(seen[index])[1].quantile(0.05))
                swept[index] = stereo.sweep(pictures[index], [pictures[k] for k in partners[index]], nearest / 4)
            advance()
    for index, (depths, matched) in swept.items():
        camera, agreed = pictures[index].camera, torch.zeros_like(matched)
        for k in swept.keys() & partners[index]:
            agreed |= stereo.agrees(camera, depths, pictures[k].camera, swept[k][0])
        maps[index] = torch.where(stereo.without_specks(depths * (matched & agreed)), depths, maps[index])
    return [depths * (rgba[3] > 0.5) for depths, (_, rgba) in zip(maps, pictures, strict=True)]
