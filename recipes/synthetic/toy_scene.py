"""A generated scene for the demo and the tests: chequered balls on a board, ray-traced, in Blender's layout."""

from pathlib import Path

import numpy as np
from PIL import Image

from common.files import atomic, atomic_folder, write_json

BALLS = np.array([[0.0, 0.1, 0.1, 0.5], [0.65, -0.45, -0.12, 0.28], [-0.6, -0.5, -0.18, 0.22], [-0.35, 0.7, -0.1, 0.3]])
"""x, y, z and radius."""
COLORS = np.array([[0.9, 0.3, 0.2], [0.2, 0.5, 0.9], [0.95, 0.8, 0.2], [0.3, 0.75, 0.4], [0.8, 0.72, 0.6]])
BOARD_HEIGHT = -0.4
BOARD_RADIUS = 1.1
LIGHT = np.array([0.48, -0.36, 0.8])
ANGLE = 0.65


def write_toy_scene(folder: Path, num_views: int, side: int = 96) -> None:
    """`num_views` to train on, and an eighth as many, but at least two, to test."""
    with atomic_folder(folder) as partial:
        for split, count, phase in (("train", num_views, 0.0), ("test", max(2, num_views // 8), 1.0)):
            frames = []
            for index in range(count):
                pose = _pose(phase + 2.39996 * index, 0.2 + 0.8 * (index + 0.5) / count)
                with atomic(partial / split / f"r_{index}.png") as file:
                    Image.fromarray(_photograph(pose, side)).save(file, "png")
                frames.append({"file_path": f"./{split}/r_{index}", "transform_matrix": pose.tolist()})
            write_json(partial / f"transforms_{split}.json", {"camera_angle_x": ANGLE, "frames": frames})


def trace(origins: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For [R, 3] rays of unit speed: [R] distances to what they meet, or infinity, and which object that is."""
    offsets = origins[:, None] - BALLS[:, :3]
    along = (offsets * directions[:, None]).sum(axis=2)
    with np.errstate(invalid="ignore", divide="ignore"):
        to_balls = -along - np.sqrt(along**2 - np.square(offsets).sum(axis=2) + BALLS[:, 3] ** 2)
        to_board = (BOARD_HEIGHT - origins[:, 2]) / directions[:, 2]
        on_board = np.hypot(*(origins + to_board[:, None] * directions)[:, :2].T) < BOARD_RADIUS
    distances = np.column_stack([to_balls, np.where(on_board, to_board, np.inf)])
    distances = np.where(distances > 1e-6, distances, np.inf)
    return distances.min(axis=1), distances.argmin(axis=1)


def _pose(longitude: float, latitude: float) -> np.ndarray:
    back = np.array([np.cos(longitude) * np.cos(latitude), np.sin(longitude) * np.cos(latitude), np.sin(latitude)])
    right = np.array([-np.sin(longitude), np.cos(longitude), 0])
    return np.vstack([np.column_stack([right, np.cross(back, right), back, 4 * back]), [0, 0, 0, 1]])


def _photograph(pose: np.ndarray, side: int) -> np.ndarray:
    """[side, side, 4] RGBA, from four rays for each pixel."""
    offsets = ((np.arange(2 * side) + 0.5) / side - 1) * np.tan(ANGLE / 2)
    directions = np.stack(np.broadcast_arrays(offsets, -offsets[:, None], -1), axis=-1).reshape(-1, 3) @ pose[:3, :3].T
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    distances, objects = trace(np.broadcast_to(pose[:3, 3], directions.shape), directions)
    hit = np.isfinite(distances)
    points = pose[:3, 3] + distances[hit, None] * directions[hit]
    objects = objects[hit]
    balls = BALLS[objects % len(BALLS)]
    normals = np.where(objects[:, None] < len(BALLS), (points - balls[:, :3]) / balls[:, 3:], [0, 0, 1])
    lit = np.isinf(trace(points, np.broadcast_to(LIGHT, points.shape))[0]) * (normals @ LIGHT).clip(min=0)
    pattern = 1 - 0.35 * (np.floor(4 * points + 0.1).sum(axis=1) % 2)
    rgba = np.zeros((len(hit), 4))
    rgba[hit] = np.column_stack([COLORS[objects] * (pattern * (0.45 + 0.55 * lit))[:, None], np.ones(len(points))])
    rgba = rgba.reshape(side, 2, side, 2, 4).mean(axis=(1, 3))
    straight = np.dstack([rgba[..., :3] / rgba[..., 3:].clip(min=1e-9), rgba[..., 3]])
    return (255 * straight.clip(0, 1)).round().astype(np.uint8)
