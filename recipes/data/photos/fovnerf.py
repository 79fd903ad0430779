"""FoV-NeRF's data: a JSON file with one `cam`, and `centers` and `rots` for its views."""

import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import reading
from recipes.data.photos.views import MAX_CAMERA_BYTES, Capture, Finder, View, describing, report_missing
from recipes.models.cameras import Camera

MIRROR = np.diag([1.0, 1.0, -1.0])


def read_fovnerf(file: Path) -> Capture:
    """All of the file's views as training views."""
    with reading(file, "a data set of FoV-NeRF", MAX_CAMERA_BYTES):
        content = json.loads(file.read_bytes())
        if absent := [key for key in ("color_file", "res", "cam", "centers", "rots") if key not in content]:
            raise ValueError(f"it has no {', '.join(absent)}")
        width, height = map(int, re.split("[x×]", content["res"].lower()))
        lens = _lens(content["cam"], width, height)
        numbers = content.get("views", range(len(content["centers"])))
        if not len(numbers) == len(content["centers"]) == len(content["rots"]):
            raise ValueError("views, centers and rots differ in length")
        pattern = content["color_file"].replace("\\", "/")
        if re.search(r"%[-+ #.\d]*\d{3}", pattern):
            raise ValueError("color_file pads its numbers to 100 digits or more")
        names = [(pattern if "/" in pattern else f"{file.stem}/{pattern}") % number for number in numbers]
        near, far = map(float, content.get("depth_range", (1, 10)))
        depths = (near, 2 / (1 / near + 1 / far), far)

    finder = Finder(file.parent)
    views = []
    missing = []
    for name, center, rotation in zip(names, content["centers"], content["rots"], strict=True):
        with describing(file, name):
            pose = _pose(np.array(center, float), np.array(rotation, float).ravel(), bool(content.get("gl_coord")))
            if image := finder.find(name):
                views.append(View(name, Camera(pose, width, height, *lens), image, depths=depths, stretch=True))
            else:
                missing.append(name)
    report_missing(file, missing, len(names), tolerated=False)
    return Capture(views, bounds=(near, far))


def _lens(cam: dict[str, Any], width: int, height: int) -> tuple[float, float, float, float]:
    """Focal lengths and centre. Their fy is negative for an upright image, and ours is positive."""
    scale = np.array([width, height]) if cam.get("normalized") else np.ones(2)
    if "fov" in cam:
        fx = fy = height / 2 / math.tan(math.radians(float(cam["fov"])) / 2)
    else:
        fx, fy = scale * (np.array(cam["f"]) * [1, -1] if np.ndim(cam["f"]) else cam["f"])
    cx, cy = scale * cam["c"] if "c" in cam else (width / 2, height / 2)
    return float(fx), float(fy), float(cx), float(cy)


def _pose(center: np.ndarray, rotation: np.ndarray, right_handed: bool) -> np.ndarray:
    from scipy.spatial.transform import Rotation

    if len(rotation) == 2:
        angles = rotation * [1, 1 if right_handed else -1]
        matrix = Rotation.from_euler("YX", angles, degrees=True).as_matrix()
    else:
        matrix = rotation.reshape(3, 3)
    return np.column_stack([matrix, center] if right_handed else [MIRROR @ matrix @ MIRROR, MIRROR @ center])
