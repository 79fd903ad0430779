"""COLMAP, through pycolmap: reading its models, and finding the poses of bare photos."""

import tempfile
from collections import Counter
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from common.console import log
from common.errors import UserError, needing, reading, some
from common.files import visible_files
from recipes.data.photos.cameras import OPENCV_AXES, Camera
from recipes.data.photos.colmap_files import read_model
from recipes.data.photos.images import image_size, read_image
from recipes.data.photos.views import IMAGE_SUFFIXES, Capture, Finder, View, describing, report_missing

PINHOLES = ("SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV", "FULL_OPENCV")
FISHEYES = ("SIMPLE_FISHEYE", "FISHEYE", "SIMPLE_RADIAL_FISHEYE", "RADIAL_FISHEYE", "OPENCV_FISHEYE")
MIN_PHOTOS = 3
MAX_EXHAUSTIVE = 200
"""More photos than this are taken for a video, and each is matched only with its neighbours by name."""
MATCHING_SIDE = 1600


def read_colmap(listing: Path, images: Path) -> Capture:
    """`listing` is a model's `cameras.bin` or `cameras.txt`, and `images` the folder of its photos."""
    pycolmap = _pycolmap(f"Reading {listing.parent}")
    with reading(listing, "a COLMAP model, with `images` and `points3D` beside it"):
        model = read_model(pycolmap, listing)
        capture = _capture(model, listing.parent, images)  # Only this finds out if points3D is cut short.
    if unplaced := sorted(set(visible_files(images, IMAGE_SUFFIXES)) - {view.image for view in capture.train}):
        log.warning(f"{listing.parent} has no pose for {some(path.name for path in unplaced)}, which are left out.")
    return capture


def find_poses(folder: Path, photos: list[Path], scratch: Path, threads: int) -> Capture:
    """Structure from motion. The same photos give the same poses, whatever the number of threads."""
    pycolmap = _pycolmap(f"{folder} has photos and no cameras. Finding them")
    if len(photos) < MIN_PHOTOS:
        raise UserError(f"{folder} has {len(photos)} photos and no cameras. Finding those takes {MIN_PHOTOS} or more.")
    for photo in photos:  # COLMAP would pass over a damaged one.
        read_image(photo)
    names = [photo.relative_to(folder).as_posix() for photo in photos]
    sizes = Counter(map(image_size, photos))
    log.info(f"Finding the poses of {len(photos)} photos with COLMAP.")
    with tempfile.TemporaryDirectory(prefix=".colmap", dir=scratch) as work:
        database, limits = Path(work, "features.db"), {"num_threads": threads}
        mode = pycolmap.CameraMode.SINGLE if len(sizes) == 1 else pycolmap.CameraMode.AUTO
        pycolmap.set_random_seed(0)
        pycolmap.Database.open(database).close()
        pycolmap.import_images(database, folder, mode, names)  # Numbers them in order, which threads would not.
        pycolmap.extract_features(
            database, folder, names, mode, extraction_options=limits | {"max_image_size": MATCHING_SIDE}
        )
        match = pycolmap.match_exhaustive if len(photos) <= MAX_EXHAUSTIVE else pycolmap.match_sequential
        match(database, limits, verification_options={"ransac": {"random_seed": 0}})
        options = {"num_threads": 1, "random_seed": 0, "min_model_size": MIN_PHOTOS, "extract_colors": False}
        models = pycolmap.incremental_mapping(database, folder, work, options).values()
    model = max(models, key=lambda model: model.num_reg_images(), default=None)
    placed = {image.name for image in model.images.values() if image.has_pose} if model else set()
    lost = [name for name in names if name not in placed]
    message = f"{folder}: {len(lost)} of {len(names)} photos could not be placed: {some(lost, 50)}."
    if len(placed) < MIN_PHOTOS:
        raise UserError(f"{message} Take sharp photos of a still, textured scene, overlapping widely as you walk.")
    if lost:
        log.warning(f"{message} They are left out.")
    return _capture(model, folder, folder)


def _pycolmap(job: str) -> ModuleType:
    with needing("colmap", job):
        import pycolmap
    pycolmap.logging.minloglevel = int(pycolmap.logging.FATAL)
    return pycolmap


def _capture(model: Any, source: Path, images: Path) -> Capture:
    finder, views, missing = Finder(images), [], []
    posed = sorted((image for image in model.images.values() if image.has_pose), key=lambda image: image.name)
    for image in posed:
        with describing(source, image.name):
            world_to_camera = np.vstack([image.cam_from_world().matrix(), [0, 0, 0, 1]])
            camera = _camera(image.camera, (np.linalg.inv(world_to_camera) @ OPENCV_AXES)[:3])
        points = np.array([model.point3D(seen.point3D_id).xyz for seen in image.get_observation_points2D()])
        depths = (points.reshape(-1, 3) - camera.position) @ camera.forward
        spread = tuple(np.percentile(depths[depths > 0], [1, 50, 99]).tolist()) if (depths > 0).any() else None
        if path := finder.find(image.name):
            views.append(View(image.name.replace("\\", "/"), camera, path, depths=spread))
        else:
            missing.append(str(images / image.name))
    report_missing(source, missing, len(posed), tolerated=True)
    return Capture(views)


def _camera(camera: Any, camera_to_world: np.ndarray) -> Camera:
    name = camera.model.name
    values: Any = dict(zip(camera.params_info.split(", "), camera.params.tolist(), strict=False))
    if name not in PINHOLES + FISHEYES or (name == "FULL_OPENCV" and any(values[k] for k in ("k4", "k5", "k6"))):
        raise ValueError(f"its camera model, {name}, is not supported (`colmap image_undistorter` makes it PINHOLE)")
    fx, fy = (values.get(key, values.get("f", 0.0)) for key in ("fx", "fy"))
    radial = (values.get("k", values.get("k1", 0.0)), *(values.get(key, 0.0) for key in ("k2", "k3", "k4")))
    lens = fx, fy, values["cx"], values["cy"], radial, (values.get("p1", 0.0), values.get("p2", 0.0))
    return Camera(camera_to_world, camera.width, camera.height, *lens, fisheye=name in FISHEYES)
