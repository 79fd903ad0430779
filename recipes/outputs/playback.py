"""A drive from above for the report to play: its map, its trajectory, and each sweep's moving points and tracks."""

# Axes: T sweeps, M points of the map, K objects of a sweep. All are in a level frame, with y up.

from pathlib import Path

import numpy as np
from markupsafe import Markup

from common.report.pictures import png_text
from recipes.models.flow.ground import GROUND_THICKNESS

MAX_PIXELS, FINEST = 2400, 0.25
"""Along a side of the map's picture, and the least metres that one covers."""
MAX_FRAMES = 1000
MAX_DOTS = 300
VIEW = np.array([100.0, 62.5])
"""Metres around the sensor, unless the map's pixels are so large that they need more."""
SHADES = np.array([(255, 255, 255), (226, 229, 234), (128, 136, 150)], np.uint8)
"""Nothing, the ground, and what stands still."""


def playback(
    points: np.ndarray,
    heights: np.ndarray,
    sensors: np.ndarray,
    names: list[str],
    boxes: list[np.ndarray],
    dots: list[np.ndarray],
) -> Markup:
    """Of the map's [M, 3] points and [M] heights, the sensor's [T, 3] places, and each sweep's boxes and dots."""
    import jinja2

    plan = _from_above(points)
    path = _from_above(sensors)
    low, high = (f(np.vstack([plan, path]), axis=0) for f in (np.min, np.max))
    pixel = max(FINEST, (high - low).max() / MAX_PIXELS)
    shades = np.zeros(((high - low) / pixel).astype(int)[::-1] + 1, np.uint8)
    for shade, shown in enumerate((heights <= GROUND_THICKNESS, heights > GROUND_THICKNESS), 1):
        shades[tuple(((plan[shown] - low) / pixel).astype(int).T[::-1])] = shade
    view = VIEW * max(1, pixel / 0.5)
    stride = -(-len(names) // MAX_FRAMES)
    frames = [
        {"name": names[k], "sensor": path[k], "view": [*path[k] - view / 2, *view]}
        | {
            "dots": "".join(f"M{x:.2f} {y:.2f}h0" for x, y in _from_above(dots[k]).tolist()),
            "boxes": [_outline(box) for box in boxes[k]],
        }
        for k in range(0, len(names), stride)
    ]
    template = jinja2.Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"), autoescape=True)
    picture = {"png": png_text(SHADES[shades]), "corner": low, "size": np.array(shades.shape[::-1]) * pixel}
    return Markup(template.render(map=picture, path=path[::stride], frames=frames, width=view[0], text=_text))


def _from_above(points: np.ndarray) -> np.ndarray:
    """With the way ahead to the right."""
    return np.column_stack([points[:, 2], -points[:, 0]])


def _outline(box: np.ndarray) -> dict[str, object]:
    centre, ahead, velocity = _from_above(box[5:].reshape(3, 3))
    corners = np.array([(1, 1), (1, -1), (-1, -1), (-1, 1)]) * (box[2:4] / 2 + 0.2) @ [ahead, [-ahead[1], ahead[0]]]
    label = centre - [0, np.abs(corners[:, 1]).max() + 0.4]
    shape = {"corners": centre + corners, "arrow": np.stack([centre, centre + velocity]), "label": label}
    return shape | {"track": int(box[0]), "speed": np.linalg.norm(velocity)}


def _text(numbers: np.ndarray) -> str:
    return " ".join(f"{x:.2f}" for x in np.ravel(numbers).tolist())
