"""Camera files of Blender, instant-ngp and nerfstudio: `frames`, each with a file and a matrix."""

import json
import math
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import numpy as np

from common.errors import reading, some
from common.files import write_json
from recipes.data.photos.camera_models import keys_of, lens_of
from recipes.data.photos.placement import origin_of
from recipes.data.photos.points import read_points, write_points
from recipes.data.photos.views import (
    MAX_CAMERA_BYTES,
    Capture,
    Finder,
    View,
    describing,
    report_missing,
    without_suffix,
)
from recipes.io.images import image_size
from recipes.models.cameras import OPENCV_AXES, Camera
from recipes.models.lenses import Lens

SPLITS = ("train", "val", "test")
LISTED_COEFFICIENTS = {
    6: ("k1", "k2", "k3", "k4", "p1", "p2"),
    12: ("k1", "k2", "k3", "k4", "k5", "k6", "p1", "p2", "s1", "s2", "s3", "s4"),
}
"""What nerfstudio's `distortion_params` are, by their number."""
FOCAL_KEYS = ("x_fov", "y_fov", "fl_x", "fl_y", "camera_angle_x", "camera_angle_y")
BLENDER_BOUNDS = (2.0, 6.0)

Frame = dict[str, Any]


def read_blender(files: dict[str, Path], test_every: int) -> Capture:
    """From a file for each split. Of `val` and `test`, every `test_every`-th view is kept."""
    splits = {}
    tops = {}
    for split, file in files.items():
        tops[split], frames = _read(file)
        frames = frames[:: 1 if split == "train" else test_every]
        splits[split] = _views(file, frames, file.parent, 1, tolerated="sharpness" in frames[0])
    positions = np.stack([view.camera.position for view in splits["train"]])
    radii = np.linalg.norm(positions - origin_of(splits["train"]), axis=1)
    # Blender's near and far hold for its own rig, not for every capture that is saved in its layout.
    on_its_rig = bool(((radii > 3) & (radii < 5)).all()) and not frames[0].keys() & {"fl_x", "aabb_scale"}
    bounds = BLENDER_BOUNDS if on_its_rig else None
    points = read_points(files["train"], tops["train"], splits["train"])
    train, val, test = (splits.get(split, []) for split in SPLITS)
    return Capture(train, val, test, bounds, points=points, camera_axes=_axes_of(tops["train"]))


def read_transforms(file: Path, downscale: int, root: Path | None = None, only: set[str] | None = None) -> Capture:
    """From one file, whose paths start at `root` or else at its own folder. `only` names the frames to take."""
    top, frames = _read(file)
    root = root or file.parent
    frames = [frame for frame in frames if only is None or _name(frame.get("file_path")) in only]
    views = sorted(_views(file, frames, root, downscale, tolerated=True), key=lambda view: view.name)
    splits = {}
    known = {_name(frame["file_path"]) for frame in frames}
    with reading(file, "a camera file"):
        bounds = (float(top["near"]), float(top["far"])) if {"near", "far"} <= top.keys() else None
        for split in SPLITS:
            names = {_name(listed) for listed in top.get(f"{split}_filenames") or []}
            if names - known:
                raise ValueError(f"{split}_filenames names {some(sorted(names - known))}, which no frame has")
            splits[split] = [view for view in views if view.name in names]
    held_out = {view.name for view in splits["val"] + splits["test"]}
    train = splits["train"] or [view for view in views if view.name not in held_out]
    points = read_points(file, top, views)
    return Capture(train, splits["val"], splits["test"], bounds, points=points, camera_axes=_axes_of(top))


def _axes_of(top: dict[str, Any]) -> Literal["opengl"] | None:
    """A file that says which it has is read into ours."""
    return "opengl" if top.get("camera_axes") else None


def listed_images(file: Path) -> list[str]:
    """The path in each frame, with forward slashes."""
    return [_name(frame.get("file_path")) for frame in _read(file)[1]]


def photos_named_in(files: list[Path]) -> Iterator[Path]:
    """Those that are there, and the depth maps beside them."""
    for file in files:
        yield from file.parent.glob("depth/*")
        finder = Finder(file.parent)
        names = (_name(frame["file_path"]) for frame in _read(file)[1] if "file_path" in frame)
        yield from filter(None, map(finder.find, names))


def read_cameras(file: Path, size: tuple[int, int], axes: str | None = None) -> list[tuple[str, Camera]]:
    """Each frame's name and camera, which need no image. `size` and `axes` are for frames that do not give theirs."""
    cameras = []
    finder = Finder(file.parent)

    def size_of(frame: Frame, name: str) -> tuple[int, int]:
        if not frame.keys() & {"fl_x", "fl_y", "cx", "cy"}:
            return size
        if image := finder.find(name):
            return image_size(image)
        raise KeyError("w and h, which intrinsics in pixels need")

    for number, frame in enumerate(_read(file)[1]):
        name = _name(frame.get("file_path", f"{number:04}"))
        with describing(file, name):
            camera = _camera({"camera_axes": axes} | frame, partial(size_of, frame, name))
        parts = [part for part in without_suffix(name).split("/") if part.strip(".")]
        cameras.append(("/".join(parts) or f"{number:04}", camera))
    return cameras


def write_transforms(file: Path, capture: Capture, root: Path, **notes: Any) -> None:
    """Write any capture as one such file, with photos' paths that start at `root`. Its points go beside it."""
    frames = {}
    content = {}
    new_names = {}
    for split in SPLITS:
        names = []
        for view in getattr(capture, split):
            camera = view.camera
            files = view.image, view.mask, view.depth_file
            name, mask, depth_file = (x and Path(os.path.relpath(x, root)).as_posix() for x in files)
            pinhole = {"fl_x": camera.fx, "fl_y": camera.fy, "cx": camera.cx, "cy": camera.cy}
            frames[name] = {"file_path": name, "w": camera.width, "h": camera.height, **pinhole, **keys_of(camera.lens)}
            frames[name] |= {"transform_matrix": [*camera.camera_to_world.tolist(), [0, 0, 0, 1]]}
            optional = {"mask_path": mask, "depth_file_path": depth_file, "depths": view.depths}
            frames[name] |= {key: value for key, value in optional.items() if value}
            names.append(name)
            new_names[view.name] = name
        if names and (capture.val or capture.test):
            content[f"{split}_filenames"] = names
    bounds = dict(zip(("near", "far"), capture.bounds or (), strict=False))
    cloud = write_points(file, capture.points, new_names) if capture.points else {}
    write_json(file, {"camera_axes": "opengl", **notes, **bounds, **cloud, **content, "frames": list(frames.values())})


def _read(file: Path) -> tuple[dict[str, Any], list[Frame]]:
    """What stands at the top, and the frames with that filled in. A frame's own value wins."""
    with reading(file, "a camera file with `frames`", MAX_CAMERA_BYTES):
        top = json.loads(file.read_bytes())
        frames = top.pop("frames", None)
        if not frames:
            raise ValueError("it has no frames")
        shared = {key: value for key, value in top.items() if key not in FOCAL_KEYS}
        return top, [(shared if frame.keys() & FOCAL_KEYS else top) | frame for frame in frames]


def _name(listed: object) -> str:
    return str(PurePosixPath(str(listed).replace("\\", "/")))


def _views(file: Path, frames: list[Frame], root: Path, downscale: int, tolerated: bool) -> list[View]:
    finder = Finder(root)
    views = {}
    missing = []
    for number, frame in enumerate(frames):
        with describing(file, frame.get("file_path", f"at place {number}")):
            name = _name(frame["file_path"])
            if name in views:
                raise ValueError("it is listed twice")
            has_size = downscale > 1 and "w" in frame and name.startswith("images/")
            reduced = finder.find(name.replace("images/", f"images_{downscale}/", 1)) if has_size else None
            if not (image := reduced or finder.find(name)):
                missing.append(name)
                continue
            mask = frame.get("mask_path") and (finder.find(frame["mask_path"]) or root / frame["mask_path"])
            depths = tuple(map(float, frame["depths"])) if "depths" in frame else None
            listed = frame.get("depth_file_path")
            depth_file = (finder.find(listed) or root / listed) if listed else None
            camera = _camera(frame, partial(image_size, image))
            views[name] = View(name, camera, image, mask or None, depths, depth_file=depth_file)
    report_missing(file, missing, len(frames), tolerated)
    return list(views.values())


def _camera(frame: Frame, size: Callable[[], tuple[int, int]]) -> Camera:
    matrix = np.array(frame["transform_matrix"], dtype=float)
    if matrix.shape not in ((3, 4), (4, 4)):
        raise ValueError(f"its transform_matrix has shape {list(matrix.shape)}, not [4, 4]")
    if len(matrix) == 4 and np.abs(matrix[3, :3]).max() > 1e-4:
        raise ValueError("the last row of its transform_matrix is not 0, 0, 0, 1, so it may be transposed")
    if (axes := str(frame.get("camera_axes") or "opengl").strip().lower()) not in ("opengl", "opencv"):
        raise ValueError(f"its camera_axes is {axes}, not opengl or opencv")
    pose = matrix[:3] @ OPENCV_AXES if axes == "opencv" else matrix[:3]
    width, height = (round(float(frame[key])) for key in "wh") if {"w", "h"} <= frame.keys() else size()
    if (lens := _lens(frame)).projection == "equirectangular":
        return Camera.all_around(pose, width, height)
    fx, fy = _focal(frame, "x", width), _focal(frame, "y", height)
    if fx is None and fy is None:
        raise KeyError("fl_x or camera_angle_x")
    cx = float(frame.get("cx", width / 2))
    cy = float(frame.get("cy", height / 2))
    focals = [focal for focal in (fx, fy) if focal is not None]
    return Camera(pose, width, height, focals[0], focals[-1], cx, cy, lens)


def _lens(frame: Frame) -> Lens:
    model = str(frame.get("camera_model") or "OPENCV").strip().upper()
    keys = dict(frame)
    if frame.get("is_fisheye") and "FISHEYE" not in model:  # instant-ngp has flags for names.
        model = "OPENCV_FISHEYE"
    if frame.get("latlong"):
        model = "EQUIRECTANGULAR"
    if other := [key for key in ("equirectangular", "orthographic") if frame.get(key)]:
        raise ValueError(f"its camera model, {other[0]}, is not known")
    if listed := keys.pop("distortion_params", None):
        if len(listed) not in LISTED_COEFFICIENTS:
            raise ValueError(f"the order of its {len(listed)} distortion_params is not known; name them k1, p1, …")
        keys |= zip(LISTED_COEFFICIENTS[len(listed)], listed, strict=True)
    return lens_of(model, keys)


def _focal(frame: Frame, axis: str, side: int) -> float | None:
    if f"{axis}_fov" in frame:
        return side / 2 / math.tan(math.radians(float(frame[f"{axis}_fov"])) / 2)
    if f"fl_{axis}" in frame:
        return float(frame[f"fl_{axis}"])
    if f"camera_angle_{axis}" not in frame:
        return None
    if (angle := float(frame[f"camera_angle_{axis}"])) >= math.pi:
        raise ValueError(f"its camera_angle_{axis} is {angle:g}, and must be in radians, below π")
    return side / 2 / math.tan(angle / 2)
