"""A smooth path through a capture, and the video along it."""

# Axes: V views, F frames.

import tempfile
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from common.errors import UserError
from common.files import write_bytes
from recipes.data.photos.cameras import Camera

FRAMES_PER_SECOND = 30
SHARPNESS = 6.0
"""The larger, the more closely the path keeps to single cameras."""


def fly_through(cameras: list[Camera], depths: np.ndarray, num_frames: int) -> list[Camera]:
    """A closed loop at an even pace among cameras that look at things [V] depths away.

    The cameras are ordered by their angle in the plane in which they vary most, and averaged along that order. An
    orbit thus gives an orbit, and a capture from one side gives an oval; neither leaves what the photos cover.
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
    eyes, backs = weights @ positions, weights @ (positions - targets)
    rights = np.cross(weights @ ups + 3 * ups.mean(axis=0), backs)  # Mostly the common up, so the horizon stays level.
    axes = np.stack([rights, np.cross(backs, rights), backs], axis=2)
    poses = np.dstack([axes / np.linalg.norm(axes, axis=1, keepdims=True), eyes])
    first = cameras[0]
    even = replace(first, width=first.width + first.width % 2, height=first.height + first.height % 2)  # For H.264.
    return [replace(even, camera_to_world=pose) for pose in poses]


def write_video(path: Path | None, frames: Iterable[np.ndarray], width: int, height: int) -> None:
    """An H.264 MP4 of [H, W, 3] 8-bit frames with even sides. Without a path, the frames are only used up."""
    import imageio_ffmpeg

    if path is None:
        deque(frames, maxlen=0)
        return
    with tempfile.TemporaryDirectory() as folder:  # ffmpeg reads a meaning into some names, so it never sees `path`.
        video = Path(folder, "video.mp4")
        writer = imageio_ffmpeg.write_frames(
            str(video), (width, height), fps=FRAMES_PER_SECOND, quality=7, macro_block_size=2
        )
        writer.send(None)
        for frame in frames:
            writer.send(np.ascontiguousarray(frame))
        writer.close()
        if not video.is_file():
            raise UserError(f"{path}: ffmpeg wrote no video. Set IMAGEIO_FFMPEG_EXE to an ffmpeg that has libx264.")
        write_bytes(path, video.read_bytes())
