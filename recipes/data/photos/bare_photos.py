"""A folder of photos without cameras. Poses are found once and kept, since a model means nothing in another frame."""

import json
from dataclasses import replace
from pathlib import Path

from common.console import log
from common.errors import UserError, reading, some
from common.files import write_json
from common.fingerprints import fingerprint
from recipes.data.photos import colmap, transforms
from recipes.data.photos.masks import Masks
from recipes.data.photos.views import Capture
from recipes.io.photo_folders import IMAGE_SUFFIXES, photos_in


def read_bare_photos(
    folder: Path, kept: Path, keep_poses: bool, threads: int, in_order: bool = False, masks: Masks | None = None
) -> Capture:
    """Poses in the folder `kept` are found anew for other photos, unless `keep_poses`.

    Args:
        in_order: whether the photos are frames of a video.
        masks: what they hide plays no part in finding poses.
    """
    photos = photos_in(folder)
    photos = [path for path in photos if path.parent == folder] or photos
    if not photos:
        raise UserError(
            f"{folder} has no photos ({' '.join(IMAGE_SUFFIXES)}), video, transforms.json, poses_bounds.npy or "
            "sparse/0. Check `data`."
        )
    poses = kept / "transforms.json"
    record = kept / "photos.json"
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in photos}
    hiding = {photo: masks.of(photo) if masks else (None, None) for photo in photos}
    stamp = fingerprint([mask for pair in hiding.values() for mask in pair if mask])

    if not (poses.exists() and (keep_poses or (_recorded(record) == sizes and _were_found_with(poses, stamp)))):
        poses.unlink(missing_ok=True)
        write_json(record, sizes)
        found = colmap.find_poses(folder, hiding, kept, threads, in_order)
        transforms.write_transforms(poses, found, folder, found_with_masks=stamp)
        colmap.forget_stages(kept)
    recorded = _recorded(record)
    differences = {
        "deleted": sorted(recorded.keys() - sizes.keys()),
        "added": sorted(sizes.keys() - recorded.keys()),
        "changed": sorted(name for name in sizes if recorded.get(name, sizes[name]) != sizes[name]),
    }
    told = "; ".join(f"{how}: {some(names)}" for how, names in differences.items() if names)
    unchanged = {name for name in sizes if recorded.get(name) == sizes[name]}
    placed = set(transforms.listed_images(poses))
    if not unchanged & placed:
        raise UserError(f"{kept.parent} was trained on other photos than {folder} has ({told}). Start another --run.")
    if told:
        log.info(
            f"Photos in {folder} differ from those whose poses were found ({told}). They are left out; "
            "to use them, start another --run."
        )
    capture = transforms.read_transforms(poses, 1, root=folder, only=unchanged)
    return replace(capture, unplaced=sorted(unchanged - placed), poses_are_found=True, camera_axes="opengl")


def _were_found_with(poses: Path, masks: str) -> bool:
    """Poses that do not say are kept: they may have come with weights that need them."""
    with reading(poses, "the poses that were found"):
        return json.loads(poses.read_bytes()).get("found_with_masks", masks) == masks


def _recorded(record: Path) -> dict[str, int]:
    """The size in bytes of each photo, when the poses were found."""
    with reading(record, "the list of photos that have poses"):
        return dict(json.loads(record.read_bytes()).items())
