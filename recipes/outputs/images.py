"""Rendered views, and the files and pictures that are made of them."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from common.files import atomic, write_bytes
from recipes.data.photos.views import View, without_suffix
from recipes.io.naming import short_names
from recipes.models.cameras import Camera

PICTURE_SIDE = 320
SIGNATURE = "Neural 3D Recipes"


@dataclass
class Render:
    camera: Camera
    color: Tensor
    """[H, W, 3] in [0, 1]."""
    depth: Tensor
    """[H, W], 0 where nothing is met."""

    @property
    def image(self) -> np.ndarray:
        return to_bytes(self.color.numpy())

    @staticmethod
    def paths(folder: Path, stem: str) -> tuple[Path, Path, Path]:
        """Of the image, and of the depths as a picture and as numbers."""
        return folder / f"{stem}.png", folder / "depth" / f"{stem}.png", folder / "depth" / f"{stem}.npy"

    def write(self, folder: Path, stem: str) -> None:
        image, picture, numbers = self.paths(folder, stem)
        write_png(image, self.image)
        write_png(picture, self._depth_picture())
        with atomic(numbers) as file:
            np.save(file, self.depth.numpy())

    def beside(self, truth: Tensor) -> np.ndarray:
        """For the report: the [H, W, 3] truth, the render and its depths in a row."""
        row = Image.fromarray(np.hstack([to_bytes(truth.numpy()), self.image, self._depth_picture()]))
        row.thumbnail((3 * PICTURE_SIDE, PICTURE_SIDE))
        return np.asarray(row)

    def _depth_picture(self) -> np.ndarray:
        from matplotlib import colormaps

        met = self.depth.numpy() > 0
        picture = np.full((*met.shape, 3), 255, np.uint8)
        if met.any():
            nearness = 1 / self.depth.numpy()[met]
            low, high = np.percentile(nearness, [1, 99])
            picture[met] = colormaps["viridis"]((nearness - low) / max(high - low, 1e-12), bytes=True)[:, :3]
        return picture


def to_bytes(colors: np.ndarray) -> np.ndarray:
    return (255 * colors.clip(0, 1)).round().astype(np.uint8)


def write_png(path: Path, pixels: np.ndarray, signed: bool = True) -> None:
    notes = PngInfo()
    notes.add_text("Software", SIGNATURE * signed)
    Image.fromarray(pixels).save(content := io.BytesIO(), "png", pnginfo=notes)
    write_bytes(path, content.getvalue())


def to_jpeg(pixels: np.ndarray) -> np.ndarray:
    """The bytes of a JPEG whose loss cannot be seen. It is written ten times as quickly as a PNG."""
    Image.fromarray(pixels).save(content := io.BytesIO(), "jpeg", quality=99, subsampling=0)
    return np.frombuffer(content.getvalue(), np.uint8)


def from_jpeg(content: np.ndarray) -> Tensor:
    """[H, W, 3] colours in [0, 1]."""
    return torch.from_numpy(np.array(Image.open(io.BytesIO(content.tobytes())))) / 255


def render_paths(folder: Path, views: list[View]) -> list[Path]:
    return [folder / f"{stem}.png" for stem in short_names([without_suffix(view.name) for view in views])]
