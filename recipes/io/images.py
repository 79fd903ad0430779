"""Image files of any format, as their pixels are stored, and how those are to be set upright."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from common.errors import OverLimit, UserError, needing, reading, require_at_most
from recipes.io.arrays import read_array

MAX_PIXELS = 1 << 27
QUARTER_TURNS = {8: 1, 3: 2, 6: 3, 5: 1, 4: 2, 7: 3}
"""By EXIF orientation, the anticlockwise turns that set a photo upright, after mirroring it if it is in MIRRORED."""
MIRRORED = (2, 4, 5, 7)


@dataclass(frozen=True)
class Orientation:
    """From stored pixels to upright ones: perhaps left and right are swapped, and then come anticlockwise turns."""

    mirrored: bool = False
    turns: int = 0

    @classmethod
    def of_tag(cls, tag: int | None) -> "Orientation":
        return cls(tag in MIRRORED, QUARTER_TURNS.get(tag or 1, 0))

    @property
    def inverse(self) -> "Orientation":
        return self if self.mirrored else Orientation(False, -self.turns % 4)

    def of_image(self, image: Image.Image) -> Image.Image:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.mirrored else image
        return image.rotate(90 * self.turns, expand=True) if self.turns else image


@dataclass(frozen=True)
class Header:
    format: str | None
    size: tuple[int, int]
    """Width and height of what `read_image` gives."""
    orientation: Orientation
    applied: Orientation
    """What decoding does by itself. HEIC's turn is part of its coding, so every program sees those photos upright."""


def read_header(path: Path) -> Header:
    with _opened(path) as image:
        size = image.size
        if tags := getattr(image, "tag_v2", None):  # For a TIFF, Pillow gives the upright size.
            size = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
        applied = Orientation.of_tag(image.info.get("original_orientation"))
        return Header(image.format, size, Orientation.of_tag(_exif(image).get(ExifTags.Base.Orientation)), applied)


def image_size(path: Path) -> tuple[int, int]:
    return read_header(path).size


def read_image(path: Path) -> Image.Image:
    """RGBA in 8 bits."""
    with _opened(path) as image:
        image = _as_stored(image)
        if image.mode.startswith(("I", "F")):  # Pillow would clip deep grey images rather than scale them.
            grey = np.asarray(image) / (1 if image.mode == "F" else 65535)
            image = Image.fromarray((255 * grey.clip(0, 1)).round().astype(np.uint8))
        return image.convert("RGBA")


def read_depths(path: Path) -> np.ndarray:
    """[H, W] float32 from a grey image of 16 or 32 bits, or from an NPY file. What is no depth becomes 0."""
    if path.suffix.lower() == ".npy":
        with reading(path, "an array of depths"):
            values = read_array(path).squeeze()
    else:
        with _opened(path) as image:
            values = np.asarray(_as_stored(image))
    if values.ndim != 2 or values.itemsize == 1:
        raise UserError(f"{path} is a picture, and not depths. Save them as a grey PNG of 16 bits, or as NPY.")
    is_saturated = values == 65535 if values.dtype == np.uint16 else False
    return np.where(np.isfinite(values) & (values > 0) & ~np.asarray(is_saturated), values, 0).astype(np.float32)


def read_preview(path: Path, side: int) -> Image.Image:
    """In grey, with no side longer than `side`. A large JPEG is not decoded in full."""
    with _opened(path) as image:
        if image.draft("L", (side, side)):
            image.load()
        else:
            image = read_image(path)
        image = image.convert("L")
    image.thumbnail((side, side), Image.Resampling.LANCZOS)
    return image


def read_zeros(path: Path) -> Image.Image:
    """RGBA that is white where the image's colour is exactly zero, at any depth, and black elsewhere."""
    with _opened(path) as image:
        image = _as_stored(image)
        values = np.asarray(image if image.mode.startswith(("I", "F")) else image.convert("RGBA"))
        return Image.fromarray(~np.atleast_3d(values)[..., :3].any(axis=2)).convert("RGBA")


def read_lens_tags(path: Path) -> Image.Exif:
    """The EXIF tags that tell the camera and its focal length."""
    names = ExifTags.Base
    kept = Image.Exif()
    lens = (names.FocalLength, names.FocalLengthIn35mmFilm, names.FocalPlaneXResolution, names.FocalPlaneResolutionUnit)
    with _opened(path) as image:
        exif = _exif(image)
        kept.update({tag: exif[tag] for tag in (names.Make, names.Model) if tag in exif})
        if details := {tag: value for tag, value in exif.get_ifd(ExifTags.IFD.Exif).items() if tag in lens}:
            kept[ExifTags.IFD.Exif] = details
    return kept


def _exif(image: Image.Image) -> Image.Exif:
    if image.format in ("TIFF", "AVIF"):  # For a PNG, `getexif` would decode all pixels.
        return image.getexif()
    exif = Image.Exif()
    exif.load(image.info.get("exif") or b"")
    return exif


def _as_stored(image: Image.Image) -> Image.Image:
    """Pillow sets a TIFF upright as it decodes it, and no other format."""
    tag = image.getexif().get(ExifTags.Base.Orientation) if image.format == "TIFF" else None
    image.load()
    return Orientation.of_tag(tag).inverse.of_image(image)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """An image of which only the header has been read. Our limit lies between Pillow's warning and its error."""
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    # Given a path, Pillow maps an uncompressed TIFF into memory, with the wrong sides if it is turned.
    with reading(path, "an image"), path.open("rb") as file:
        start = file.read(32)
        if start[4:8] == b"ftyp" and b"avif" not in start:  # By its content, since many a HEIC is named .jpg.
            with needing("heic", f"{path} is a HEIC photo. Reading it"):
                import pi_heif
            pi_heif.register_heif_opener()
        try:
            with Image.open(file) as image:
                require_at_most(image.width * image.height, MAX_PIXELS, "pixels")
                yield image
        except UnidentifiedImageError:
            raise ValueError("it is damaged, or of no known format") from None
        except Image.DecompressionBombError:
            raise OverLimit(f"it is over the limit of {MAX_PIXELS:,} pixels") from None
