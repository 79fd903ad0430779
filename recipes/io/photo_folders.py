"""Which files of a folder are photos. COLMAP's process imports this, so it must not import torch."""

import re
from pathlib import Path

from common.files import plain_name, visible_files

PHONE_SUFFIXES = (".heic", ".heif", ".hif", ".avif")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", *PHONE_SUFFIXES)
MASK_FOLDER = re.compile(r"(mask|(\w+_)?masks)(_\d+)?")
MASK_STEM = re.compile(r"masks?[-_. ](.+)|(.+)[-_. ](?:masks?|alpha)")
"""A mask's stem has the stem or the name of its photo in it."""


def photos_in(folder: Path) -> list[Path]:
    """The images under `folder`, sorted, less masks, and less a phone's files beside their converted copies."""
    images = visible_files(folder, IMAGE_SUFFIXES)
    names = {(path.parent, plain_name(name)) for path in images for name in (path.name, path.stem)}
    converted = {path.with_suffix("") for path in images if path.suffix.lower() not in PHONE_SUFFIXES}

    def is_mask(path: Path) -> bool:
        return (
            plain_name(path.name).startswith("dynamic_mask_")
            or any(MASK_FOLDER.fullmatch(plain_name(part)) for part in path.relative_to(folder).parent.parts)
            or (path.parent, photo_named_by(path)) in names
        )

    twins = {path for path in images if path.suffix.lower() in PHONE_SUFFIXES and path.with_suffix("") in converted}
    return [path for path in images if path not in twins and not is_mask(path)]


def photo_named_by(path: Path) -> str | None:
    """The plain stem or name of the photo whose mask this would be, as `a` for `a_mask.png` or `a.jpg.png`."""
    stem = plain_name(path.stem)
    if match := MASK_STEM.fullmatch(stem):
        return match[1] or match[2]
    return stem if stem.endswith(IMAGE_SUFFIXES) and path.suffix.lower() == ".png" else None
