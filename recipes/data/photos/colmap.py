"""COLMAP's models as captures, and the poses of bare photos. pycolmap itself runs in another process."""

import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from common.console import log
from common.errors import UserError, some
from common.files import natural_order
from recipes.data.photos.camera_models import lens_of
from recipes.data.photos.points import checked_points, renamed, split_by_view
from recipes.data.photos.poses import MaskPair, best_model, copy_name
from recipes.data.photos.views import Capture, Finder, Points, View, describing, report_missing
from recipes.io.colmap.process import ask_colmap, require_pycolmap
from recipes.io.colmap.stages import MIN_PHOTOS
from recipes.io.colmap.worker import Described, Posed
from recipes.io.images import Orientation, read_header
from recipes.io.photo_folders import photos_in
from recipes.models.cameras import OPENCV_AXES, Camera

STAGES = ".colmap"


@dataclass(frozen=True)
class Model:
    photos: list[Posed]
    points: Points | None
    """Its `seen_in` goes by COLMAP's names of the photos."""

    @classmethod
    def of(cls, described: Described, folder: Path) -> "Model":
        """`folder` holds that of the worker's job."""
        with np.load(folder / described["points"]) as arrays:
            seen_in = split_by_view([x["name"] for x in described["photos"]], arrays["counts"], arrays["seen"])
            return cls(described["photos"], checked_points(arrays["positions"], arrays["colors"], seen_in))


def read_models(listings: list[Path]) -> dict[Path, Model]:
    """The first model must be readable; another that is not is left out."""
    with tempfile.TemporaryDirectory() as work:
        job = {"listings": list(map(str, listings))}
        purpose = f"Reading {some(x.parent for x in listings)}"
        answers = ask_colmap(job, Path(work), purpose, "Check that the model is whole, or export it again.")
        models = {
            x: Model.of(y, Path(work).parent) for x, y in zip(listings, answers, strict=True) if not isinstance(y, str)
        }
    if isinstance(answers[0], str):
        raise UserError(answers[0])
    for problem in (answer for answer in answers if isinstance(answer, str)):
        log.info(f"{problem} That model is left out.")
    return models


def capture_of(model: Model, source: Path, images: Path) -> Capture:
    """The views of the model in the folder `source`, whose photos are in `images`."""
    if not model.photos:
        raise UserError(f"{source} places no photo. Run COLMAP again, or set `data` to the folder of the photos.")
    finder = Finder(images)
    views = []
    missing = []
    for photo in model.photos:
        if path := finder.find(photo["name"]):
            views.append(_view(photo, source, path))
        else:
            missing.append(str(images / photo["name"]))
    report_missing(source, missing, len(model.photos), tolerated=True)
    if unplaced := sorted(set(photos_in(images)) - {view.image for view in views}):
        log.info(f"{source} has no pose for {some(path.name for path in unplaced)}, which are left out.")
    names = {photo["name"]: photo["name"].replace("\\", "/") for photo in model.photos}
    return Capture(views, points=renamed(model.points, names, views), unplaced=[path.name for path in unplaced])


def find_poses(
    folder: Path, masks: Mapping[Path, MaskPair], scratch: Path, threads: int, in_order: bool = False
) -> Capture:
    """Structure from motion. The same photos give the same poses, whatever the number of threads, and however often
    it was stopped: what is done is kept in `scratch`, until `forget_stages`.

    Args:
        masks: by photo, the masks that hide what is black in them and what is white.
        in_order: whether the photos are frames of a video, so that each need only be matched with some of the others.
    """
    require_pycolmap(f"{folder} has photos and no cameras. Finding them")
    photos = sorted(masks, key=lambda photo: (photo.parent, natural_order(photo)))
    if len(photos) < MIN_PHOTOS:
        raise UserError(f"{folder} has {len(photos)} photos and no cameras. Finding those takes {MIN_PHOTOS} or more.")
    headers = {photo: read_header(photo) for photo in photos}
    log.info(f"Finding the poses of {len(photos)} photos with COLMAP.")
    found = best_model(folder, headers, masks, scratch / STAGES, threads, in_order)
    model = Model.of(found, scratch / STAGES) if found else Model([], None)
    sources = {copy_name(place): photo for place, photo in enumerate(photos)}
    views = []
    for posed in model.photos:
        header = headers[photo := sources[posed["name"]]]
        view = _view(posed | {"name": photo.relative_to(folder).as_posix()}, folder, photo)
        camera = view.camera.resized(*header.size).oriented(Orientation(header.orientation.mirrored))
        views.append(replace(view, camera=camera))
    placed = {view.image for view in views}
    lost = [photo.relative_to(folder).as_posix() for photo in photos if photo not in placed]
    message = f"{folder}: {len(lost)} of {len(photos)} photos could not be placed: {some(lost, 50)}."
    if len(placed) < MIN_PHOTOS:
        raise UserError(
            f"{message} Take sharp photos of a still, textured scene, overlapping widely as you walk. If the object "
            "turns and the camera stands, black out the backdrop in a mask for each photo, as masks/NAME.jpg.png."
        )
    if lost:
        log.info(f"{message} They are left out.")
    names = {name: photo.relative_to(folder).as_posix() for name, photo in sources.items()}
    return Capture(sorted(views, key=lambda view: view.name), points=renamed(model.points, names, views))


def forget_stages(scratch: Path) -> None:
    """Delete what `find_poses` kept."""
    shutil.rmtree(scratch / STAGES, ignore_errors=True)


def _view(photo: Posed, source: Path, image: Path) -> View:
    with describing(source, photo["name"]):
        return View(photo["name"].replace("\\", "/"), _camera(photo), image, depths=tuple(photo["depths"]) or None)


def _camera(photo: Posed) -> Camera:
    model = photo["model"]
    values = photo["params"]
    width, height = (photo["width"], photo["height"])
    pose = (np.array(photo["camera_to_world"]) @ OPENCV_AXES)[:3]
    lens = lens_of(model, values)
    if lens.projection == "equirectangular":
        return Camera.all_around(pose, width, height)
    fx, fy = (values.get(key, values.get("f", 0.0)) for key in ("fx", "fy"))
    return Camera(pose, width, height, fx, fy, values["cx"], values["cy"], lens)
