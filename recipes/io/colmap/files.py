"""A COLMAP model's files. pycolmap reads on past the end of binary ones, and text only as it writes it itself.

COLMAP's process imports this, so it must not import torch.
"""

import mmap
import re
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

from common.errors import require_at_most
from recipes.io.photo_folders import IMAGE_SUFFIXES
from recipes.io.text import text_of

MAX_MODEL_BYTES = 8 << 30
PARTS = ("cameras", "images", "points3D", "rigs", "frames")


def read_model(pycolmap: ModuleType, listing: Path) -> Any:
    """The model whose `cameras.bin` or `cameras.txt` is `listing`. Call it inside `reading`."""
    binary = all(listing.with_name(f"{part}.bin").is_file() for part in PARTS[:3])
    files = [file for part in PARTS if (file := listing.with_name(f"{part}.{'bin' if binary else 'txt'}")).is_file()]
    require_at_most(sum(file.stat().st_size for file in files), MAX_MODEL_BYTES, "bytes in all")
    if not binary:
        if not all(listing.with_name(f"{part}.txt") in files for part in PARTS[:3]):
            raise ValueError("one of those is not there")
        return _read_text(pycolmap, files)
    _require_whole(listing.with_stem("images"), fixed=64, named=True, entry=24)
    _require_whole(listing.with_stem("points3D"), fixed=43, named=False, entry=8)
    model = pycolmap.Reconstruction(listing.parent)
    if listing.stat().st_size < 8 + sum(24 + 8 * len(camera.params) for camera in model.cameras.values()):
        raise ValueError("it is cut short")
    return model


def _read_text(pycolmap: ModuleType, files: list[Path]) -> Any:
    """Through copies without a byte-order mark. pycolmap ends a name at its first space, so names are put back."""
    names = {}
    with tempfile.TemporaryDirectory() as folder:
        for file in files:
            with Path(folder, file.name).open("wb") as copy:
                for line in re.findall(r".*\n|.+", text_of(file.read_bytes())):
                    copy.write(line.encode())
                    if line[0].isdecimal() and line.rstrip().lower().endswith(IMAGE_SUFFIXES):
                        image_id, *_, name = line.rstrip().split(maxsplit=9)
                        names[int(image_id)] = name
                    if file.stem == "points3D" and line[-1] != "\n" and line[0].isdecimal() and not _is_a_point(line):
                        raise ValueError(f"{file.name} is cut short")
        model = pycolmap.Reconstruction(folder)
    for image_id, image in model.images.items():
        image.name = names.get(image_id, image.name)
    return model


def _is_a_point(line: str) -> bool:
    """It has eight values, and two for each observation."""
    return (count := len(line.split())) >= 8 and count % 2 == 0


def _require_whole(file: Path, fixed: int, named: bool, entry: int) -> None:
    """After a count, each record has `fixed` bytes, perhaps a name, and a counted list of `entry` bytes each."""
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        at = 8
        left = int.from_bytes(content[:8], "little")
        while left and at < len(content):
            at = (content.find(b"\0", at + fixed) + 1 or len(content)) if named else at + fixed
            at = at + 8 + entry * int.from_bytes(content[at : at + 8], "little")
            left = left - 1
        if left or at > len(content):
            raise ValueError(f"{file.name} is cut short")
