"""A smooth path through chosen views, and its file."""

from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np

from common.files import write_json
from recipes.models.cameras import Camera


def path_through(views: list[Camera], frames_between: int, side: int) -> list[Camera]:
    """Every `frames_between`-th camera is one of the `views`, which are pinholes. All have the first one's lens.

    The longer side has about `side` pixels. Both are even, as H.264 needs.
    """
    from scipy.interpolate import CubicSpline
    from scipy.spatial.transform import Rotation, RotationSpline

    first = views[0]
    scale = side / max(first.width, first.height)
    width, height = (2 * max(1, round(scale * x / 2)) for x in (first.width, first.height))
    lens = Camera(first.camera_to_world, width, height, scale * first.fx, scale * first.fy, width / 2, height / 2)
    if len(views) == 1:
        return [lens]
    poses = np.stack([view.camera_to_world for view in views])
    keys = np.arange(len(views))
    times = np.arange(keys[-1] * frames_between + 1) / frames_between
    positions = CubicSpline(keys, poses[..., 3], bc_type="natural")(times)
    rotations = RotationSpline(keys, Rotation.from_matrix(poses[..., :3]))(times).as_matrix()
    return [replace(lens, camera_to_world=pose) for pose in np.dstack([rotations, positions])]


def write_path(output: Path, cameras: list[Camera]) -> Path:
    """In `transforms.json` form, to `output` if that names a JSON file, and else to a new file in that folder."""
    if output.suffix.lower() != ".json":
        output = next(file for number in count(1) if not (file := output / f"path-{number}.json").exists())
    lens = cameras[0]
    frames = [
        {"file_path": f"{number:05}", "transform_matrix": [*camera.camera_to_world.tolist(), [0, 0, 0, 1]]}
        for number, camera in enumerate(cameras)
    ]
    intrinsics = {"w": lens.width, "h": lens.height, "fl_x": lens.fx, "fl_y": lens.fy, "cx": lens.cx, "cy": lens.cy}
    write_json(output, intrinsics | {"camera_axes": "opengl", "frames": frames})
    return output
