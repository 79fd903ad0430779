"""A smooth path through a capture."""

# Axes: V views, F frames.

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from recipes.models.cameras import Camera
from recipes.models.lenses import COEFFICIENTS, Lens

SHARPNESS = 6.0
"""The larger, the more closely the path keeps to single cameras."""
TOUR_VIEWS = 48
"""A checkpoint keeps so many cameras."""


def tour_note(cameras: list[Camera], depths: np.ndarray) -> list[dict[str, Any]]:
    """For a checkpoint: cameras and their [V] depths, with which a shared model is filmed without its photos."""
    return [
        asdict(camera) | {"camera_to_world": camera.camera_to_world.tolist(), "depth": float(depth)}
        for camera, depth in zip(cameras, depths, strict=True)
    ]


def read_tour(note: list[dict[str, Any]]) -> tuple[list[Camera], np.ndarray]:
    """The reverse."""
    cameras = []
    for view in note:
        # A note without a `lens` has its coefficients among the camera's own entries.
        lens = view.get("lens") or {"projection": "fisheye" if view["fisheye"] else "perspective", **view}
        coefficients = {part: tuple(lens[part]) for part in COEFFICIENTS if any(lens.get(part, ()))}
        pinhole = {key: view[key] for key in ("width", "height", "fx", "fy", "cx", "cy")}
        cameras.append(
            Camera(np.array(view["camera_to_world"]), **pinhole, lens=Lens(lens["projection"], **coefficients))
        )
    return cameras, np.array([view["depth"] for view in note])


def fly_through(
    cameras: list[Camera], depths: np.ndarray, num_frames: int, size: tuple[int, int] | None = None
) -> list[Camera]:
    """A closed loop at an even pace among cameras that look at what is [V] depths away.

    The cameras are ordered by their angle in the plane in which they vary most, and averaged along that order. An
    orbit thus gives an orbit, and a capture from one side gives an oval; neither leaves what the photos cover. Frames
    of another `size` than the photos show the middle of what those do.
    """
    positions = np.stack([camera.position for camera in cameras])
    targets = positions + depths[:, None] * np.stack([camera.forward for camera in cameras])
    places = np.hstack([positions, targets])  # [V, 6]
    plane = np.linalg.svd(places - places.mean(axis=0), full_matrices=False)[0]
    angles = np.arctan2(plane[:, min(1, len(cameras) - 1)], plane[:, 0])

    def averaging(turns: np.ndarray) -> np.ndarray:
        weights = np.exp(SHARPNESS * np.cos(turns[:, None] - angles))
        return weights / weights.sum(axis=1, keepdims=True)  # [F, V]

    turns = np.linspace(0, 2 * np.pi, 721)
    travelled = np.cumsum([0, *np.linalg.norm(np.diff(averaging(turns) @ places, axis=0), axis=1) + 1e-12])
    weights = averaging(np.interp(np.arange(num_frames) / num_frames * travelled[-1], travelled, turns))
    ups = np.stack([camera.camera_to_world[:, 1] for camera in cameras])
    eyes = weights @ positions
    backs = weights @ (positions - targets)
    rights = np.cross(weights @ ups + 3 * ups.mean(axis=0), backs)  # Mostly the common up, so the horizon stays level.
    axes = np.stack([rights, np.cross(backs, rights), backs], axis=2)
    poses = np.dstack([axes / np.linalg.norm(axes, axis=1, keepdims=True), eyes])
    first = cameras[0]
    lens = replace(first, width=first.width + first.width % 2, height=first.height + first.height % 2)  # For H.264.
    if size:
        width, height = size
        zoom = max(width / first.width, height / first.height)
        cx, cy = width / 2 + zoom * (first.cx - first.width / 2), height / 2 + zoom * (first.cy - first.height / 2)
        lens = replace(first, width=width, height=height, fx=zoom * first.fx, fy=zoom * first.fy, cx=cx, cy=cy)
    return [replace(lens, camera_to_world=pose) for pose in poses]
