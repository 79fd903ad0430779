"""Image files to 8-bit pixels that fit their cameras."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from common.errors import OverLimit, UserError, reading, require_at_most
from recipes.data.photos.cameras import MAX_PIXELS, Camera
from recipes.outputs.images import to_bytes
from recipes.data.photos.views import View

QUARTER_TURNS = {8: 1, 3: 2, 6: 3}
"""By EXIF orientation, the anticlockwise turns that set a photo upright."""


@dataclass(frozen=True)
class Fitted:
    """A view with the camera of its pixels as they are used: upright and reduced."""

    view: View
    camera: Camera
    turns: int
    factor: int

    @classmethod
    def of(cls, view: View, downscale: int, max_side: int | None) -> "Fitted":
        """Reads no more than the image's header."""
        with _opened(view.image) as image:
            size, exif = image.size, Image.Exif()
            exif.load(image.info.get("exif", b""))
        camera, turns = view.camera, QUARTER_TURNS.get(exif.get(ExifTags.Base.Orientation, 1), 0)
        if view.stretch:
            turns = 0
        elif _same_shape(size, camera):  # As COLMAP has it: the camera is that of the pixels as they are stored.
            camera = camera.resized(*size)
            for _ in range(turns):
                camera = camera.turned()
        elif turns % 2 and _same_shape(size[::-1], camera):
            camera = camera.resized(*size[::-1])
        else:
            raise UserError(
                f"{view.image} is {size[0]}×{size[1]}, and its intrinsics are for {camera.width}×{camera.height}, "
                "which is another shape. Use images that are not cropped or turned, or mend the intrinsics."
            )
        # The file may be a reduced copy already, and `downscale` counts from the size that the intrinsics are for.
        longest, stated = max(camera.width, camera.height), max(view.camera.width, view.camera.height)
        factor = max(1, round(downscale * min(1, longest / stated)), math.ceil(longest / (max_side or longest)))
        return cls(view, camera.reduced(factor), turns, factor)

    def pixels(self) -> np.ndarray:
        """[H, W, 4] RGBA, with straight alpha."""
        return self._fit(read_image(self.view.image))

    def counted(self) -> np.ndarray:
        """[H, W] whether each pixel is learnt from and scored."""
        if self.view.mask is None:
            return np.ones((self.camera.height, self.camera.width), bool)
        mask, size = read_image(self.view.mask), image_size(self.view.image)
        if not _same_shape(mask.size, replace(self.camera, width=size[0], height=size[1])):
            raise UserError(f"{self.view.mask} has another shape than {self.view.image}. Make the mask again.")
        pixels = self._fit(mask.resize(size, Image.Resampling.NEAREST))
        return np.minimum(pixels[..., :3].max(axis=-1), pixels[..., 3]) > (
            0 if np.asarray(mask)[..., :3].max() <= 1 else 127
        )

    def _fit(self, image: Image.Image) -> np.ndarray:
        if self.view.stretch:  # The pixel before, not the nearest, as in the original.
            height, width = self.view.camera.height, self.view.camera.width
            rows, columns = np.arange(height) * image.height // height, np.arange(width) * image.width // width
            image = Image.fromarray(np.asarray(image)[rows][:, columns])
        image = image.rotate(90 * self.turns, expand=True)
        # Each channel by itself, as the papers do; Pillow would weight the colours by alpha.
        channels = [np.asarray(channel.reduce(self.factor)) for channel in image.split()]
        return np.stack(channels, axis=-1)[: self.camera.height, : self.camera.width]


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """An image of which only the header has been read. Our limit lies between Pillow's warning and its error."""
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    with reading(path, "an image"):
        try:
            with Image.open(path) as image:
                require_at_most(image.width * image.height, MAX_PIXELS, "pixels")
                yield image
        except Image.DecompressionBombError:
            raise OverLimit(f"it is over the limit of {MAX_PIXELS:,} pixels") from None


def image_size(path: Path) -> tuple[int, int]:
    with _opened(path) as image:
        return image.size


def read_image(path: Path) -> Image.Image:
    with _opened(path) as image:
        if image.mode.startswith(("I", "F")):  # Pillow would clip deep grey images rather than scale them.
            return Image.fromarray(to_bytes(np.asarray(image) / (1 if image.mode == "F" else 65535))).convert("RGBA")
        return image.convert("RGBA")


def _same_shape(size: tuple[int, int], camera: Camera) -> bool:
    """Whether one size is the other scaled, up to the rounding of both sides."""
    return abs(size[0] * camera.height - size[1] * camera.width) <= max(sum(size), camera.width + camera.height)
