"""Image files to 8-bit pixels that fit their cameras."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from common.errors import UserError
from recipes.data.photos.cameras import Camera
from recipes.data.photos.image_files import Orientation, image_size, read_header, read_image, read_zeros
from recipes.data.photos.views import View


@dataclass(frozen=True)
class Fitted:
    """A view with the camera of its pixels as they are used: upright and reduced."""

    view: View
    camera: Camera
    turns: int
    factor: int
    mirrored: bool = False

    @classmethod
    def of(cls, view: View, downscale: int, max_side: int | None) -> "Fitted":
        """Reads no more than the image's header."""
        header, camera = read_header(view.image), view.camera
        size, orientation = header.size, header.orientation
        if view.stretch:
            orientation = Orientation()
        elif _same_shape(size, camera):  # As COLMAP has it: the camera is that of the pixels as they are stored.
            camera = orientation.of_camera(camera.resized(*size))
        elif (orientation.turns + header.applied.turns) % 2 and _same_shape(size[::-1], camera):
            camera = header.applied.of_camera(camera.resized(*size[::-1]))
        else:
            raise UserError(
                f"{view.image} is {size[0]}×{size[1]}, and its intrinsics are for {camera.width}×{camera.height}, "
                "which is another shape. Use images that are not cropped or turned, or mend the intrinsics."
            )
        # The file may be a reduced copy already, and `downscale` counts from the size that the intrinsics are for.
        longest, stated = max(camera.width, camera.height), max(view.camera.width, view.camera.height)
        factor = max(1, round(downscale * min(1, longest / stated)), math.ceil(longest / (max_side or longest)))
        return cls(view, camera.reduced(factor), orientation.turns, factor, orientation.mirrored)

    def pixels(self) -> np.ndarray:
        """[H, W, 4] RGBA, with straight alpha."""
        return self._fit(read_image(self.view.image))

    def counted(self) -> np.ndarray:
        """[H, W] whether each pixel is learnt from and scored."""
        counted = np.ones((self.camera.height, self.camera.width), bool)
        for path, read in ((self.view.mask, read_image), (self.view.dynamic_mask, read_zeros)):
            if path:
                counted &= self._white(path, read(path))
        return counted

    def _white(self, path: Path, mask: Image.Image) -> np.ndarray:
        """[H, W] where a mask is white. It may be of any size, and lie as the photo is stored or be upright."""
        size, own = image_size(self.view.image), read_header(path).orientation
        stored = replace(self.camera, width=size[0], height=size[1])
        if own != Orientation() or not _same_shape(mask.size, stored):
            mask = Orientation(self.mirrored, self.turns).inverse.of_image(own.of_image(mask))
        if not _same_shape(mask.size, stored):
            raise UserError(f"{path} has another shape than {self.view.image}. Make the mask again.")
        pixels = self._fit(mask.resize(size, Image.Resampling.NEAREST))
        threshold = 0 if np.asarray(mask)[..., :3].max() <= 1 else 127
        return np.minimum(pixels[..., :3].max(axis=-1), pixels[..., 3]) > threshold

    def _fit(self, image: Image.Image) -> np.ndarray:
        if self.view.stretch:  # The pixel before, not the nearest, as in the original.
            height, width = self.view.camera.height, self.view.camera.width
            rows, columns = np.arange(height) * image.height // height, np.arange(width) * image.width // width
            image = Image.fromarray(np.asarray(image)[rows][:, columns])
        image = Orientation(self.mirrored, self.turns).of_image(image)
        # Each channel by itself, as the papers do; Pillow would weight the colours by alpha.
        channels = [np.asarray(channel.reduce(self.factor)) for channel in image.split()]
        return np.stack(channels, axis=-1)[: self.camera.height, : self.camera.width]


def _same_shape(size: tuple[int, int], camera: Camera) -> bool:
    """Whether one size is the other scaled, up to the rounding of both sides."""
    return abs(size[0] * camera.height - size[1] * camera.width) <= max(sum(size), camera.width + camera.height)
