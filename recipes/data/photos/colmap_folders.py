"""Where COLMAP's models and their photos are, and which model to take when it has made several."""

import json
from pathlib import Path

from common.console import log
from common.errors import reading, some
from common.files import plain_name, write_json
from recipes.data.photos import colmap
from recipes.data.photos.views import Capture, Finder
from recipes.io.colmap.files import PARTS
from recipes.io.paths import any_case

MODEL_HOMES = ("sparse", "colmap/sparse", ".")
MODEL_FILES = {f"{part.lower()}.{kind}" for part in PARTS for kind in ("bin", "txt")}


def find_models(folder: Path) -> list[Path]:
    """The `cameras.bin` or `cameras.txt` of each model in the first home that has any: numbered ones, then its own."""
    for home in (any_case(folder, name) for name in MODEL_HOMES):
        inside = sorted(path for path in home.iterdir() if path.is_dir()) if home.is_dir() else []
        numbered = sorted((path for path in inside if path.name.isdecimal()), key=lambda path: int(path.name))
        named = inside if plain_name(home.resolve().name) == "sparse" else []
        for folders in ([*numbered, home], named):
            if listings := [listing for model in folders if (listing := _listing(model))]:
                return listings
    return []


def read_largest(folder: Path, listings: list[Path], downscale: int, record: Path, keep_poses: bool) -> Capture:
    """The model that places most photos. Each has a frame of its own, so they cannot be joined.

    The choice is noted in `record`, and stands if `keep_poses`. A run without that note learnt from the first model.
    """
    models = colmap.read_models(listings)
    chosen = max(models, key=lambda listing: len(models[listing].photos))
    if len(listings) > 1:
        if keep_poses:
            name = _recorded(record)
            chosen = next((listing for listing in models if listing.parent.name == name), listings[0])
        else:
            write_json(record, {"model": chosen.parent.name})
        sizes = some(f"{listing.parent} places {len(model.photos)} photos" for listing, model in models.items())
        log.info(
            f"COLMAP made several models: {sizes}. {chosen.parent} is used"
            f"{', as the run began with it' * keep_poses}. For another, set `data` to its folder in a new run."
        )
    return colmap.capture_of(models[chosen], chosen.parent, _photo_folder(folder, chosen, models[chosen], downscale))


def _listing(model: Path) -> Path | None:
    return next((file for kind in ("bin", "txt") if (file := any_case(model, f"cameras.{kind}")).is_file()), None)


def _recorded(record: Path) -> str | None:
    if not record.exists():
        return None
    with reading(record, "the name of the COLMAP model that the run learnt from"):
        return json.loads(record.read_bytes())["model"]


def _photo_folder(folder: Path, listing: Path, model: colmap.Model, downscale: int) -> Path:
    """The nearest that has any of the model's photos: in `folder`, or above it as in `colmap/sparse/1`."""
    above = [*folder.absolute().parents[:3], *folder.resolve().parents[:3]]
    # Gaussian splatting's tools keep the model of the photos in `input` under `distorted`, and undistort into `images`.
    names = ["input"] * ("distorted" in listing.absolute().parts[-4:]) + [f"images_{downscale}", "images", "."]
    inside_a_model = listing.parent == folder or plain_name(folder.resolve().name) in ("sparse", "colmap", "distorted")
    roots = [folder, *above] if inside_a_model else [folder]
    for candidate in (any_case(root, name) for root in roots for name in names):
        finder = Finder(candidate)
        if candidate.is_dir() and any(finder.find(photo["name"]) for photo in model.photos):
            return candidate
    return next((path for root in roots if (path := any_case(root, "images")).is_dir()), folder)
