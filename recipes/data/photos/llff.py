"""LLFF's layout: `poses_bounds.npy` beside `images`. Poses are moved and scaled as the original NeRF does it."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from common.console import log
from common.errors import UserError, reading, some
from common.files import plain_name
from recipes.data.photos.colmap import read_models
from recipes.data.photos.colmap_folders import find_models
from recipes.data.photos.points import renamed
from recipes.data.photos.views import MAX_CAMERA_BYTES, Capture, Points, View, describing, report_missing
from recipes.io.arrays import read_array
from recipes.io.images import image_size
from recipes.io.paths import any_case
from recipes.io.photo_folders import photos_in
from recipes.models.cameras import Camera


@dataclass(frozen=True)
class Source:
    """The COLMAP model that the poses were copied from."""

    folder: Path
    names: list[str]
    """Its name for the photo of each row."""
    points: Points | None


def read_llff(file: Path, downscale: int, spherify: bool) -> Capture:
    with reading(file, "LLFF's poses"):
        rows = read_array(file, max_bytes=MAX_CAMERA_BYTES).astype(float)
        if rows.ndim != 2 or rows.shape[1] != 17:
            raise ValueError(f"it has shape {list(rows.shape)}, not [N, 17]")
    reduced = any_case(file.parent, f"images_{downscale}")
    folder = reduced if reduced.is_dir() else any_case(file.parent, "images")
    photos = [path for path in photos_in(folder) if path.parent == folder]
    source = _source(file, rows, required=len(photos) != len(rows))
    images = photos if len(photos) == len(rows) else _images_by_colmap(file, rows, source, folder, photos)

    cameras = []
    for image, row in zip(images, rows, strict=True):
        down, right, back, position, (height, width, focal) = row[:15].reshape(3, 5).T
        with describing(file, image.name):
            if not 0 < row[15] < row[16] < np.inf:
                raise ValueError(f"its bounds are {row[15]} and {row[16]}")
            pose = np.stack([right, -down, back, position], axis=1)
            camera = Camera(pose, round(width), round(height), focal, focal, width / 2, height / 2)
            size = np.array(image_size(image) if image in photos else (0, 0))
            if folder == reduced and np.abs(size - np.array([width, height]) / downscale).max() <= 1:
                # The original divides the focal length by the factor, however the sides were rounded.
                width, height = (size * downscale).tolist()
                camera = replace(camera, width=width, height=height, cx=width / 2, cy=height / 2)
            cameras.append(camera)

    poses = np.stack([camera.camera_to_world for camera in cameras])
    scale = 1 / (0.75 * rows[:, 15].min())
    poses[..., 3] *= scale
    poses = _seen_from(poses, poses[..., 3].mean(axis=0), poses[..., 2].sum(axis=0), poses[..., 1].sum(axis=0))
    if spherify:
        center = nearest_to_axes(poses[..., 3], poses[..., 2])
        poses = _seen_from(poses, center, (poses[..., 3] - center).mean(axis=0), np.array([0.1, 0.2, 0.3]))
        radius = np.sqrt(np.square(poses[..., 3]).sum(axis=1).mean())
        poses[..., 3] = poses[..., 3] / radius
        scale = scale / radius
    bounds = rows[:, 15:] * scale
    views = []
    for image, camera, pose, (near, far) in zip(images, cameras, poses, bounds.tolist(), strict=True):
        with describing(file, image.name):
            depths = (near, 1 / (0.25 / near + 0.75 / far), far)
            views.append(View(image.name, replace(camera, camera_to_world=pose), image, depths=depths))
    kept = sorted((x for x in views if x.image in photos), key=lambda x: x.image)
    points = None
    if source and source.points:
        before = cameras[0].camera_to_world
        rotation = poses[0, :, :3] @ np.linalg.inv(before[:, :3])
        positions = scale * (source.points.positions - before[:, 3]) @ rotation.T + poses[0, :, 3]
        names = {name: image.name for name, image in zip(source.names, images, strict=True)}
        points = renamed(replace(source.points, positions=positions), names, kept)
    return Capture(kept, bounds=(0.9 * float(bounds.min()), float(bounds.max())), points=points)


def _source(file: Path, rows: np.ndarray, required: bool) -> Source | None:
    """Unless it is `required`, a model that cannot be read costs only its points."""
    if not (listings := find_models(file.parent)):
        return None
    try:
        models = read_models(listings)
    except UserError as error:
        if required:
            raise
        log.info(f"{error} Going on without that model's points.")
        return None
    matrices = rows[:, :15].reshape(-1, 3, 5)
    for listing, model in models.items():
        if 0 < len(rows) <= len(model.photos):
            theirs = np.array([photo["camera_to_world"] for photo in model.photos])[:, :3]
            if order := _matching(matrices[..., 3], -matrices[..., 2], theirs[..., 3], theirs[..., 2]):
                return Source(listing.parent, [model.photos[index]["name"] for index in order], model.points)
    return None


def _images_by_colmap(
    file: Path, rows: np.ndarray, source: Source | None, folder: Path, photos: list[Path]
) -> list[Path]:
    """The photo of each row, which may be gone. Rows have no names, but the model that they were copied from has."""
    counts = f"{file} has {len(rows)} poses, and {folder} has {len(photos)} images."
    if not (listings := find_models(file.parent)):
        raise UserError(
            f"{counts} They must match: take out the photos without a pose, or put COLMAP's sparse/0 beside the file."
        )
    if source is None:
        raise UserError(
            f"{counts} {listings[0].parent} has other poses, so cannot tell whose they are. Set `data` to that folder."
        )
    # A copy in images_N may have another suffix than COLMAP saw.
    by_stem = {plain_name(photo.stem): photo for photo in photos}
    names = [Path(name.replace("\\", "/")) for name in source.names]
    images = [by_stem.get(plain_name(name.stem), folder / name) for name in names]
    report_missing(file, [str(image) for image in images if image not in photos], len(images), tolerated=True)
    if unplaced := [photo.name for photo in photos if photo not in images]:
        log.info(f"{counts} By {source.folder}, there is no pose for {some(unplaced)}, which are left out.")
    return images


def _matching(positions: np.ndarray, axes: np.ndarray, others: np.ndarray, other_axes: np.ndarray) -> list[int] | None:
    """For each camera, which of the others it is, all given by [·, 3] positions and axes. None if one is not there."""
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    size = np.ptp(others, axis=0).max() or 1.0
    gaps = np.nan_to_num(cdist(positions, others) / size + cdist(axes, other_axes), nan=1.0, posinf=1.0)
    ours, theirs = linear_sum_assignment(gaps)
    return theirs.tolist() if (gaps[ours, theirs] < 1e-3).all() else None


def nearest_to_axes(positions: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """The point with the least sum of squared distances to lines through [V, 3] positions along [V, 3] directions."""
    units = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    across = np.eye(3) - units[:, :, None] * units[:, None]  # [V, 3, 3]
    return np.linalg.lstsq(across.sum(axis=0), np.einsum("vij,vj->i", across, positions), rcond=None)[0]


def _seen_from(poses: np.ndarray, origin: np.ndarray, z: np.ndarray, towards_y: np.ndarray) -> np.ndarray:
    """[V, 3, 4] poses in the frame with this origin and z axis."""
    x = np.cross(towards_y, z)
    axes = np.stack([x, np.cross(z, x), z])
    return (axes / np.linalg.norm(axes, axis=1, keepdims=True)) @ (poses - np.outer(origin, [0, 0, 0, 1]))
