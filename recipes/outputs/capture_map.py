"""A capture's cameras and points, drawn for the report."""

import numpy as np
from PIL import Image, ImageDraw

from recipes.data.photos.images import Fitted
from recipes.data.photos.placement import up_direction, view_depths
from recipes.data.photos.quality import capture_problems
from recipes.data.photos.views import Capture, View
from recipes.models.cameras import Camera

SIDE = 540
OVERSAMPLING = 2
MAX_POINTS = 30_000
PAPER = (247, 248, 251)
TRAINING = (42, 111, 184)
HELD_OUT = (230, 120, 20)
OUTLINE = (0, 1, 2, 0, 3, 4, 0, 2, 3, 4, 1)
"""A path along all edges of a camera's pyramid, whose tip is corner 0."""


def describe_capture(capture: Capture, held_out: list[View]) -> tuple[dict[str, np.ndarray], list[str]]:
    """For `Run.show_data`: the pictures, and what is wrong with the capture."""
    return capture_pictures(capture, held_out), capture_problems(capture)


def capture_pictures(capture: Capture, held_out: list[View]) -> dict[str, np.ndarray]:
    """By caption, [H, W, 3] pictures of the cameras and the points, from above and from the side."""
    views = capture.train + capture.val + capture.test
    scored = {view.image for view in held_out}
    cameras = [Fitted.of(view, 1, None).camera for view in views]
    positions = np.stack([x.position for x in cameras])
    depth = float(np.median(view_depths(views)[:, 1]))
    points = np.empty((0, 3))
    colors = np.empty((0, 3), np.uint8)
    if capture.points:
        every = -(-len(capture.points.positions) // MAX_POINTS)
        points = capture.points.positions[::every]
        colors = capture.points.colors[::every]
    size = 0.04 * (depth + np.ptp(positions, axis=0).max())
    pyramids = np.stack([pyramid(camera, size) for camera in cameras])  # [V, 5, 3]

    up = up_direction(cameras)
    ahead = np.mean([x.forward for x in cameras], axis=0)
    across = next(x for x in np.cross([ahead, *np.eye(3)], up) if np.linalg.norm(x) > 0.1)
    across /= np.linalg.norm(across)
    ahead = np.cross(up, across)
    inks = [HELD_OUT if view.image in scored else TRAINING for view in views]
    legend = f"{len(views)} cameras" + f" ({len(scored)} scored, in orange)" * bool(scored)
    legend += f" and {len(capture.points.positions):,} points" if capture.points else ""
    pictures = {}
    for caption, right, top in ((f"From above: {legend}", across, ahead), ("The same from the side", ahead, up)):
        axes = np.column_stack([right, -top, np.cross(right, top)])
        pictures[caption] = _draw(pyramids @ axes, inks, points @ axes, colors)
    return pictures


def pyramid(camera: Camera, size: float) -> np.ndarray:
    """[5, 3] the camera's position, and the corners of its image at a distance of `size`."""
    corners = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * [camera.width / camera.fx, camera.height / camera.fy] / 2
    rays = np.column_stack([corners, -np.ones(4)]) @ camera.camera_to_world[:, :3].T
    return camera.position + size * np.vstack([np.zeros(3), rays / np.linalg.norm(rays, axis=1, keepdims=True)])


def _draw(pyramids: np.ndarray, inks: list[tuple[int, int, int]], points: np.ndarray, colors: np.ndarray) -> np.ndarray:
    """Coordinates are to the right, down and towards the viewer. A few outliers do not set the scale."""
    framed = np.vstack([pyramids.reshape(-1, 3), *([np.percentile(points, [3, 97], axis=0)] if len(points) else [])])
    low = framed[:, :2].min(axis=0)
    high = framed[:, :2].max(axis=0)
    side = SIDE * OVERSAMPLING

    def pixels(places: np.ndarray) -> np.ndarray:
        return (places[..., :2] - (low + high) / 2) * (0.9 * side / (high - low).max()) + side / 2

    canvas = np.empty((side, side, 3), np.uint8)
    order = points[:, 2].argsort()
    canvas[:] = PAPER
    order = order[((pixels(points[order]) >= 0) & (pixels(points[order]) < side - 4)).all(axis=1)]
    columns, rows = pixels(points[order]).astype(int).T
    for down, right in np.ndindex(4, 4):
        canvas[rows + down, columns + right] = colors[order] * 0.85  # Darker, so that white ones show.
    image = Image.fromarray(canvas)
    for corners, ink in zip(pixels(pyramids), inks, strict=True):
        ImageDraw.Draw(image).line(corners[list(OUTLINE)].ravel().tolist(), ink, OVERSAMPLING)
    return np.asarray(image.reduce(OVERSAMPLING))
