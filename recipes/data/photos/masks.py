"""Masks that no camera file lists, and that their makers find by name."""

import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Literal

from common.console import log
from common.errors import UserError, some
from common.files import plain_name
from recipes.data.photos.views import Capture, View
from recipes.io.photo_folders import IMAGE_SUFFIXES, MASK_FOLDER, photo_named_by

PHOTO_FOLDER = re.compile(r"images(_\d+)?|input")
Hidden = Literal["black", "white", "nothing"]


class Masks:
    def __init__(self, root: Path, of_colmap: bool, hidden: Hidden | None) -> None:
        """
        Args:
            root: the folder of the capture.
            of_colmap: whether the poses are COLMAP's, so that `masks` is the folder of its masks too.
            hidden: what the masks hide whose names do not tell.
        """
        self._search = _Search(root)
        self._of_colmap = of_colmap
        self._hidden = hidden

    def of(self, photo: Path, listed: Path | None = None) -> tuple[Path | None, Path | None]:
        """A photo's mask in which black hides, which a camera file may have `listed`; and that in which white does."""
        in_folder = self._search.in_mask_folder(photo)
        beside = self._search.beside(photo)
        # `a.jpg.png` is COLMAP's own spelling, and `a.jpg.mask.png` RealityCapture's. In both, black is ignored.
        name = plain_name(photo.name)
        known = [x for x in in_folder if plain_name(x.stem) == name or (self._of_colmap and _is_in_colmaps_folder(x))]
        known += [x for x in beside if plain_name(x.stem) == f"{name}.mask"]
        black = listed or next(iter(known), None)
        white = self._search.dynamic(photo)
        if black or white or not (unclear := in_folder + beside) or self._hidden == "nothing":
            return black, white
        if self._hidden is None:
            raise UserError(
                f"{unclear[0]} looks like the mask of {photo.name}, and its name does not tell which colour hides a "
                "pixel. Set masks_hide to black or white, or to nothing to do without such masks."
            )
        return (unclear[0], None) if self._hidden == "black" else (None, unclear[0])

    def added_to(self, capture: Capture) -> Capture:
        def masked(view: View) -> View:
            black, white = self.of(view.image, view.mask)
            return replace(view, mask=black, dynamic_mask=white)

        train, val, test = ([masked(view) for view in views] for views in (capture.train, capture.val, capture.test))
        if used := [mask for view in train + val + test for mask in (view.mask, view.dynamic_mask) if mask]:
            log.info(f"{len(used)} masks say which pixels to ignore: {some(used, 1)}.")
        return replace(capture, train=train, val=val, test=test)


class _Search:
    """Looks for the masks of photos, and lists each folder once."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._by_photo = cache(_images_by_photo)
        self._mask_folders = cache(_mask_folders)

    def dynamic(self, photo: Path) -> Path | None:
        """instant-ngp's mask lies beside the photo, or beside the full-sized one of which this is a copy."""
        top, within = self._place(photo)
        for folder in (photo.parent, top / "images" / within.parent):
            if found := self._by_photo(folder).get((f"dynamic_mask_{plain_name(photo.stem)}", False)):
                return found[0]
        return None

    def beside(self, photo: Path) -> list[Path]:
        return self._named_after(photo, photo.parent, alike=False)

    def in_mask_folder(self, photo: Path) -> list[Path]:
        top, within = self._place(photo)
        folders = [masks / part for masks in self._mask_folders(top) for part in dict.fromkeys([within.parent, Path()])]
        return [mask for folder in folders for mask in self._named_after(photo, folder, alike=True)]

    def _named_after(self, photo: Path, folder: Path, alike: bool) -> list[Path]:
        keys = [(plain_name(photo.name), True), (plain_name(photo.stem), True), (plain_name(photo.stem), False)]
        return [mask for key in keys[: 2 + alike] for mask in self._by_photo(folder).get(key, [])]

    def _place(self, photo: Path) -> tuple[Path, Path]:
        """The folder in which a folder of masks would be, and the photo's path among the photos."""
        for folder in photo.parents[:3]:
            if PHOTO_FOLDER.fullmatch(plain_name(folder.name)):
                return folder.parent, photo.relative_to(folder)
            if folder == self._root:
                return folder, photo.relative_to(folder)
        return self._root, Path(photo.name)


def _is_in_colmaps_folder(mask: Path) -> bool:
    return any(re.fullmatch(r"masks(_\d+)?", plain_name(folder.name)) for folder in mask.parents[:3])


def _images_by_photo(folder: Path) -> dict[tuple[str, bool], list[Path]]:
    """A folder's images by the photo that their name refers to and True, or else by their own stem and False."""
    images: dict[tuple[str, bool], list[Path]] = {}
    for path in sorted(folder.iterdir()) if folder.is_dir() else []:
        if path.name[0] != "." and path.suffix.lower() in IMAGE_SUFFIXES:
            photo = None if plain_name(path.name).startswith("dynamic_mask_") else photo_named_by(path)
            images.setdefault((photo or plain_name(path.stem), bool(photo)), []).append(path)
    return images


def _mask_folders(top: Path) -> list[Path]:
    return [path for path in sorted(top.iterdir()) if MASK_FOLDER.fullmatch(plain_name(path.name)) and path.is_dir()]
