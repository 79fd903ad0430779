"""The pixels of many views, held in 8 bits. Their rays are made when they are asked for."""

# Axes: V views, R rays.

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import draws
from common.errors import UserError
from recipes.data.photos.captures import PhotoSpec
from recipes.data.photos.images import Fitted
from recipes.data.photos.views import View
from recipes.models.cameras import Camera, Cameras
from recipes.models.radiance.rendering import Rays

MAX_SHARED_PIXELS = 1 << 22


class Pixels:
    """Pixels are numbered view after view, row by row. Making it reads and checks every image."""

    def __init__(self, views: list[View], spec: PhotoSpec, device: torch.device | str) -> None:
        fitted = [Fitted.of(view, *spec.reduction) for view in views]
        self.views = views
        self.cameras = [x.camera for x in fitted]
        self.device = device
        self._spec = spec
        self._cameras = Cameras(self.cameras, spec.pixel_center, device)
        self._starts = np.cumsum([0] + [camera.width * camera.height for camera in self.cameras]).tolist()
        self._firsts, self._ends = (torch.tensor(x, device=device) for x in (self._starts[:-1], self._starts[1:]))
        sizes = {camera.width * camera.height for camera in self.cameras}
        self._view_size = sizes.pop() if len(sizes) == 1 else None
        self._rgba = torch.empty(len(self), 4, dtype=torch.uint8, device=device)
        masks = [mask for view in views for mask in (view.mask, view.dynamic_mask) if mask]
        self._mask = torch.empty(len(self), dtype=torch.bool, device=device) if masks else None

        def load(index: int) -> None:
            self._rgba[self._span(index)] = torch.from_numpy(fitted[index].pixels()).flatten(0, 1)
            if self._mask is not None:
                self._mask[self._span(index)] = torch.from_numpy(fitted[index].mask()).flatten()

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(load, range(len(views))))
        if self._mask is not None and not self._mask.any():
            if any(view.dynamic_mask for view in views):
                raise UserError(f"{masks[0]} and the other masks hide every pixel. In a dynamic_mask, black is kept.")
            raise UserError(f"{masks[0]} and the other masks are black all over. Black marks what to ignore.")
        if spec.alpha == "drop":
            self._rgba[:, 3] = 255

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, ids: Tensor) -> tuple[Rays, Tensor, Tensor]:
        """Rays, [R, 4] RGBA in [0, 1], and [R] ones, or zeros where a mask says to ignore the pixel."""
        views = self.view_of(ids)
        rgba = self._rgba.index_select(0, ids) / 255
        within = ids - self._firsts.index_select(0, views)
        mask = rgba.new_ones(len(ids)) if self._mask is None else self._mask.index_select(0, ids).float()
        if (directions := self._shared_directions) is None:
            return self._cameras.rays(views, within), rgba, mask
        return self._cameras.turned(views, directions.index_select(0, within)), rgba, mask

    @cached_property
    def _shared_directions(self) -> Tensor | None:
        """[H · W, 3] if all views have one lens. Looking a ray up is far quicker than undoing its distortion."""
        if not self._view_size or self._view_size > MAX_SHARED_PIXELS:
            return None
        if len({camera.intrinsics for camera in self.cameras}) > 1:
            return None
        pixels = torch.arange(self._view_size, device=self.device).split(1 << 16)
        return torch.cat([self._cameras.own_directions(torch.zeros_like(part), part) for part in pixels])

    @property
    def longest_focal(self) -> float:
        return max(abs(float(camera.fx)) for camera in self.cameras)

    def on_cpu(self) -> "Pixels":
        return self if self._rgba.is_cpu else Pixels(self.views, self._spec, "cpu")

    def cell_of(self, ids: Tensor, side: int) -> Tensor:
        """[R] numbers of the cells that pixels lie in, if each view is cut into side² of them."""
        views = self.view_of(ids)
        widths = self._cameras.widths[views]
        heights = self._cameras.heights[views]
        within = ids - self._firsts[views]
        return (views * side + within // widths * side // heights) * side + within % widths * side // widths

    def view_of(self, ids: Tensor) -> Tensor:
        return ids // self._view_size if self._view_size else torch.searchsorted(self._ends, ids, right=True)

    def reduced(self, index: int, factor: int) -> tuple[Camera, Tensor, Tensor]:
        """A view with blocks of factor² pixels averaged: its camera, [4, H, W] RGBA and [1, H, W] ones or zeros."""
        camera = self.cameras[index]
        span = self._span(index)
        shape = (camera.height, camera.width)
        factor = min(factor, camera.height, camera.width)
        rgba = self._rgba[span].view(*shape, 4).permute(2, 0, 1).contiguous() / 255
        rgba = F.avg_pool2d(rgba, factor) if factor > 1 else rgba
        if self._mask is None:
            return camera.reduced(factor), rgba, torch.ones_like(rgba[:1])
        return camera.reduced(factor), rgba, 1 - F.max_pool2d(1 - self._mask[span].view(1, *shape).float(), factor)

    def image(self, index: int) -> tuple[Tensor, Tensor]:
        """A view's [H, W, 4] RGBA in [0, 1], and [H, W] flags of the pixels that count."""
        shape = (self.cameras[index].height, self.cameras[index].width)
        span = self._span(index)
        rgba = self._rgba[span].view(*shape, 4) / 255
        mask = rgba.new_ones(shape, dtype=torch.bool) if self._mask is None else self._mask[span].view(shape)
        return rgba, mask

    def from_one_view(self, count: int, share: float, *labels: int | str) -> Tensor:
        """Random pixels of a random view, within the middle `share` of each side. None repeats if there are enough."""
        index = int(draws.generator(*labels).integers(len(self.cameras)))
        sides = np.array([self.cameras[index].height, self.cameras[index].width])
        crop = sides if share == 1 else (2 * (sides // 2 * share).astype(int)).clip(min=1)
        rows, columns = np.divmod(draws.shuffled(np.arange(count) % crop.prod(), int(crop.prod()), *labels), crop[1])
        top, left = sides // 2 - crop // 2
        return torch.from_numpy(self._starts[index] + (top + rows) * sides[1] + left + columns)

    def _span(self, index: int) -> slice:
        return slice(self._starts[index], self._starts[index + 1])
