"""Rendered views, and the files and pictures that are made of them."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from common.errors import UserError, some
from common.files import atomic, write_bytes
from recipes.data.photos.cameras import Camera

PICTURE_SIDE = 320
SIGNATURE = "Neural 3D Recipes"


@dataclass
class Shot:
    camera: Camera
    color: Tensor
    """[H, W, 3] in [0, 1]."""
    depth: Tensor
    """[H, W], 0 where nothing is met."""

    @property
    def image(self) -> np.ndarray:
        return to_bytes(self.color.numpy())

    def write(self, folder: Path, stem: str) -> None:
        """The image, and in `depth` the depths as numbers and as a picture."""
        write_png(folder / f"{stem}.png", self.image)
        write_png(folder / "depth" / f"{stem}.png", self._depth_picture())
        with atomic(folder / "depth" / f"{stem}.npy") as file:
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


def refuse_to_replace(folder: Path, stems: list[str]) -> None:
    """Renders are named like the photos that their cameras took, so a careless `--output` would destroy those."""

    def ours(picture: Path) -> bool:
        return picture.is_file() and SIGNATURE.encode() in picture.read_bytes()[:100]

    files = [folder / name for stem in stems for name in (f"{stem}.png", f"depth/{stem}.png", f"depth/{stem}.npy")]
    if others := [path for path in files if path.exists() and not ours(path.with_suffix(".png"))]:
        raise UserError(f"A render would replace {some(others, 3)}, which is not one. Choose another --output.")
