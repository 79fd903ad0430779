"""Photos of a slanted wall with a random pattern, and points on it: an open scene whose depths are known."""

import json
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import map_coordinates

from recipes.io.ply import write_ply

WIDTH, HEIGHT, FOCAL = 64, 48, 70.0
NORMAL = np.array([-0.3, 0.1, 1.0])
PATTERN = np.random.default_rng(0).uniform(0.15, 0.6, (3, 64, 64))


def pose(index):
    position = np.array([np.cos(2.4 * index), 0.6 * np.sin(2.4 * index), 4 + 0.3 * np.sin(index)])
    back = position / np.linalg.norm(position)
    right = np.cross([0, 1, 0], back) / np.hypot(back[0], back[2])
    return np.vstack([np.column_stack([right, np.cross(back, right), back, position]), [0, 0, 0, 1]])


def seen(camera_to_world):
    """[H, W] depths and [H, W, 3] colours."""
    x, y = np.meshgrid(np.arange(WIDTH) + 0.5 - WIDTH / 2, HEIGHT / 2 - 0.5 - np.arange(HEIGHT))
    directions = np.stack([x / FOCAL, y / FOCAL, 0 * x - 1], axis=-1) @ camera_to_world[:3, :3].T
    depths = -(camera_to_world[:3, 3] @ NORMAL) / (directions @ NORMAL)
    return depths, color_at(camera_to_world[:3, 3] + depths[..., None] * directions)


def color_at(points):
    places = np.moveaxis(32 + 6 * points[..., :2], -1, 0)
    return np.stack([map_coordinates(channel, places, order=3) for channel in PATTERN], axis=-1).clip(0, 1)


def write_wall(folder, count=9, gains=None, outliers=0, shift=0.0):
    """The first and the ninth view are held out. `gains` scale each photo's channels; `shift` moves the frame."""
    (folder := Path(folder)).mkdir()
    random, frames = np.random.default_rng(1), []
    for index in range(count):
        image = seen(pose(index))[1] * (1 if gains is None else gains[index])
        Image.fromarray((255 * image.clip(0, 1)).round().astype(np.uint8)).save(folder / f"{index}.png")
        moved = pose(index) + np.outer([shift, shift, shift, 0], [0, 0, 0, 1])
        frames.append({"file_path": f"{index}.png", "transform_matrix": moved.tolist()})
    flat = random.uniform(-1.5, 1.5, (200, 2))
    points = np.column_stack([flat, -flat @ NORMAL[:2]])
    colors = np.vstack([255 * color_at(points), np.zeros((outliers, 3))]).astype(np.uint8)
    points = np.vstack([points, random.normal(size=(outliers, 3)) * np.geomspace(1, 1e5, outliers)[:, None]])
    write_ply(folder / "points.ply", points + shift, colors=colors)
    (folder / "transforms.json").write_text(
        json.dumps({"fl_x": FOCAL, "frames": frames, "ply_file_path": "points.ply"})
    )
    return folder
