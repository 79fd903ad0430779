"""Image files to 8-bit pixels that fit their cameras."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops

from common.errors import UserError
from recipes.data.photos.views import View, describing
from recipes.io.images import Orientation, read_header, read_image, read_zeros
from recipes.models.cameras import Camera

Size = tuple[int, int]


@dataclass(frozen=True)
class Fitted:
    """A view with the camera of its pixels as they are used: upright and reduced."""

    view: View
    camera: Camera
    turns: int
    factor: float
    """By which its sides are reduced. A whole one averages blocks of pixels, as the papers do."""
    mirrored: bool = False

    @classmethod
    def of(cls, view: View, downscale: int, max_side: int | None, whole_factor: bool = False) -> "Fitted":
        """Reads no more than the image's header."""
        header = read_header(view.image)
        camera = view.camera
        size = header.size
        orientation = header.orientation
        stated = (camera.width, camera.height)
        with describing(view.image, view.name):
            if view.stretch:
                orientation = Orientation()
            elif same_shape(size, stated):  # As COLMAP has it: the camera is that of the pixels as they are stored.
                camera = camera.resized(*size).oriented(orientation)
            elif (orientation.turns + header.applied.turns) % 2 and same_shape(size[::-1], stated):
                camera = camera.resized(*size[::-1]).oriented(header.applied)
            else:
                raise UserError(
                    f"{view.image} is {size[0]}×{size[1]}, and its intrinsics are for {camera.width}×{camera.height}, "
                    "which is another shape. Use images that are not cropped or turned, or mend the intrinsics."
                )
        # The file may be a reduced copy already, and `downscale` counts from the size that the intrinsics are for.
        longest = max(camera.width, camera.height)
        factor = max(1, round(downscale * min(1, longest / max(stated))), longest / (max_side or longest))
        if whole_factor or factor % 1 == 0:
            camera = camera.reduced(factor := math.ceil(factor))
        else:
            camera = camera.resized(max(1, round(camera.width / factor)), max(1, round(camera.height / factor)))
        return cls(view, camera, orientation.turns, factor, orientation.mirrored)

    def pixels(self) -> np.ndarray:
        """[H, W, 4] RGBA, with straight alpha."""
        return self._fit(read_image(self.view.image))

    def mask(self) -> np.ndarray:
        """[H, W] whether each pixel is learnt from and scored."""
        orientation = Orientation(self.mirrored, self.turns)
        if mask := read_mask(self.view.image, orientation, self.view.mask, self.view.dynamic_mask):
            return self._fit(mask)[..., 0] > 127
        return np.ones((self.camera.height, self.camera.width), bool)

    def _fit(self, image: Image.Image) -> np.ndarray:
        if self.view.stretch:  # The pixel before, not the nearest, as in the original.
            height, width = self.view.camera.height, self.view.camera.width
            rows = np.arange(height) * image.height // height
            columns = np.arange(width) * image.width // width
            image = Image.fromarray(np.asarray(image)[rows][:, columns])
        # Each channel by itself, as the papers do; Pillow would weight the colours by alpha.
        channels = Orientation(self.mirrored, self.turns).of_image(image).split()
        size = self.camera.width, self.camera.height
        reduced = (
            x.resize(size, Image.Resampling.HAMMING) if self.factor % 1 else x.reduce(int(self.factor))
            for x in channels
        )
        return np.dstack(list(map(np.asarray, reduced)))[: size[1], : size[0]]


def read_mask(photo: Path, orientation: Orientation, black: Path | None, white: Path | None) -> Image.Image | None:
    """A grey image that lies as the photo is stored, and is black where that is to be ignored.

    Args:
        orientation: the photo's.
        black: a mask that is black there. Like `white`, it may be of any size, and lie as stored or be upright.
        white: a mask that is anything but black there.
    """
    size = read_header(photo).size
    both = None
    for path, read in ((black, read_image), (white, read_zeros)):
        if path is None:
            continue
        values = np.asarray(read(path))
        own = read_header(path).orientation
        brightness = np.minimum(values[..., :3].max(axis=-1), values[..., 3])
        mask = Image.fromarray(brightness * 255 if values[..., :3].max() <= 1 else brightness)
        if own != Orientation() or not same_shape(mask.size, size):
            mask = orientation.inverse.of_image(own.of_image(mask))
        if not same_shape(mask.size, size):
            raise UserError(f"{path} has another shape than {photo}. Make the mask again.")
        mask = mask.resize(size, Image.Resampling.NEAREST)
        both = mask if both is None else ImageChops.darker(both, mask)
    return both


def same_shape(first: Size, second: Size) -> bool:
    """Whether one size is the other scaled, up to the rounding of both sides."""
    return abs(first[0] * second[1] - first[1] * second[0]) <= max(sum(first), sum(second))
