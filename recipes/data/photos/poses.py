"""Attempts at the poses of bare photos: a quick one, and a thorough one if that leaves photos out."""

import json
import shutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageChops

from common.console import log, progress
from common.files import atomic, write_json
from common.fingerprints import fingerprint
from recipes.data.photos.images import read_mask
from recipes.io.colmap.process import ask_colmap
from recipes.io.colmap.worker import Described
from recipes.io.images import Header, Orientation, read_image, read_lens_tags
from recipes.models.matching import MAX_EXHAUSTIVE, NUM_SIMILAR, Pair, first_pairs, second_pairs

MaskPair = tuple[Path | None, Path | None]

TOLERATED_SHARE = 0.03
"""Up to this share of the photos may be left out without a second attempt, which takes several times as long."""
MAX_READERS = 4
"""Each holds a whole photo in memory."""


@dataclass(frozen=True)
class Effort:
    name: str
    side: int
    """COLMAP gets copies with no longer side. Its thresholds are in pixels, so they then suit photos of any size."""
    num_features: int
    doubled_below: int
    """Smaller photos are searched at twice their size."""


QUICK = Effort("quick", 960, 2500, 700)
THOROUGH = Effort("thorough", 1600, 8192, 1601)


def copy_name(place: int) -> str:
    """By number, since COLMAP cannot be given every name."""
    return f"{place:06}.jpg"


def best_model(
    folder: Path, headers: dict[Path, Header], masks: Mapping[Path, MaskPair], work: Path, threads: int, in_order: bool
) -> Described | None:
    """The model that places most of the photos in `folder`. `work` keeps what is done, for as long as they are alike.

    Its photos are copies named by `copy_name`. They may be smaller, and are never mirror images.
    """
    stamps = [[x.relative_to(folder).as_posix(), fingerprint([x, *filter(None, masks[x])])] for x in headers]
    _clear_if_of_other_photos(work, stamps, in_order)
    count = len(headers)
    quick = _attempt(folder, headers, masks, work, QUICK, first_pairs(count, in_order), threads)
    lost = {place for place in range(count) if copy_name(place) not in _placed(quick)}
    hopeful = {place for place in lost if not _is_blank(work / QUICK.name / "photos" / copy_name(place))}
    if len(hopeful) <= TOLERATED_SHARE * count:
        return quick["model"]
    log.info(f"{len(lost)} of {count} photos are not placed. Trying again, with more features.")
    pairs = second_pairs(count, in_order, hopeful, quick["inliers"])
    thorough = _attempt(folder, headers, masks, work, THOROUGH, pairs, threads)
    return max(thorough, quick, key=lambda answer: len(_placed(answer)))["model"]


def _clear_if_of_other_photos(work: Path, photos: list[list], in_order: bool) -> None:
    note = {"photos": photos, "in_order": in_order}
    with suppress(OSError, ValueError):
        if json.loads((work / "photos.json").read_bytes()) == note:
            return log.info("Going on from where that was stopped.")
    shutil.rmtree(work, ignore_errors=True)
    write_json(work / "photos.json", note)


def _attempt(
    folder: Path,
    headers: dict[Path, Header],
    masks: Mapping[Path, MaskPair],
    work: Path,
    effort: Effort,
    pairs: list[Pair],
    threads: int,
) -> dict[str, Any]:
    """The answer of `colmap_worker.reconstruct`."""
    work = work / effort.name
    with suppress(OSError, ValueError):
        return json.loads((work / "answer.json").read_bytes())
    _write_copies(headers, masks, work / "photos", effort.side, threads)
    lenses = {(header.size, _focal_length(photo)) for photo, header in headers.items()}
    one_camera = len({size for size, _ in lenses}) == 1 and len({focal for _, focal in lenses if focal}) <= 1
    doubled = min(effort.side, max(max(size) for size, _ in lenses)) < effort.doubled_below
    job = {"names": list(map(copy_name, range(len(headers)))), "pairs": pairs, "one_camera": one_camera}
    job["num_similar"] = NUM_SIMILAR * (len(headers) > MAX_EXHAUSTIVE)
    job |= {"sift": {"max_num_features": effort.num_features, "first_octave": -doubled}, "threads": threads}
    advice = "The same command goes on from there. Try it with fewer `threads`, or with fewer photos."
    return ask_colmap(job, work, f"Finding the poses of the photos in {folder}", advice)


def _placed(answer: dict[str, Any]) -> set[str]:
    return {photo["name"] for photo in answer["model"]["photos"]} if answer["model"] else set()


def _write_copies(
    headers: dict[Path, Header], masks: Mapping[Path, MaskPair], folder: Path, side: int, threads: int
) -> None:
    copies = {photo: folder / copy_name(place) for place, photo in enumerate(headers)}
    left = [photo for photo, copy in copies.items() if not copy.exists()]
    with (
        progress("Reading photos", len(copies), len(copies) - len(left)) as advance,
        ThreadPoolExecutor(min(threads, MAX_READERS)) as pool,
    ):
        try:
            for _ in pool.map(
                lambda photo: _write_copy(photo, headers[photo], masks[photo], copies[photo], side), left
            ):
                advance()
        finally:
            pool.shutdown(cancel_futures=True)


def _write_copy(photo: Path, header: Header, masks: MaskPair, copy: Path, side: int) -> None:
    """Its mask goes first, into `masks` beside its folder. That also hides what is clear in the photo."""
    image = read_image(photo)
    tags = read_lens_tags(photo)
    unmirrored = Orientation(header.orientation.mirrored)
    shown = image.getchannel("A")
    if mask := read_mask(photo, header.orientation, *masks):
        shown = ImageChops.darker(shown, mask)
    image = image.convert("RGB")
    image.thumbnail((side, side), Image.Resampling.LANCZOS)
    shown = shown.resize(image.size, Image.Resampling.BOX).point(lambda value: 255 * (value > 127))
    with atomic(copy.parent.with_name("masks") / f"{copy.name}.png") as file:
        unmirrored.of_image(shown).save(file, "png")
    details = dict(tags.get(ExifTags.IFD.Exif, {}))
    with suppress(KeyError, TypeError, ValueError):  # It counts pixels, which are now larger.
        key = ExifTags.Base.FocalPlaneXResolution
        tags[ExifTags.IFD.Exif] = details | {key: float(details[key]) * image.width / header.size[0]}
    with atomic(copy) as file:
        unmirrored.of_image(image).save(file, "jpeg", quality=97, exif=tags)


def _focal_length(photo: Path) -> str | None:
    """As text, since a damaged tag may hold anything."""
    focal = read_lens_tags(photo).get(ExifTags.IFD.Exif, {}).get(ExifTags.Base.FocalLength)
    return str(focal) if focal else None


def _is_blank(photo: Path) -> bool:
    return bool(np.asarray(read_image(photo).convert("L")).std() < 1)
