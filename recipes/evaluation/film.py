"""A drive from above, a frame for each sweep, for the report to play."""

# Axes: N source points, T frames.

import numpy as np

from recipes.models.flow.scene import Scene

SIDE = 420
REACH = 42.0
"""Metres from the sensor to the frame's edge."""
MAX_FRAMES = 240
FAST = 1.5
"""Metres a sweep at which the colour of motion is darkest."""
SHADES = 16
CAPTION = f"The drive from above, {2 * REACH:.0f} m wide. What moves is orange, and darker if it is faster."
_PLAIN = [(255, 255, 255), (226, 229, 234), (128, 136, 150), (42, 111, 184)]
"""Nothing, the ground, what stands still, and the sensor."""
PALETTE = np.vstack([_PLAIN, np.linspace((255, 160, 20), (150, 0, 60), SHADES)]).astype(np.uint8)


def shows(index: int, count: int) -> bool:
    """A single pair is no drive, and of a long one only every so many sweeps are shown."""
    return count > 1 and index % -(-count // MAX_FRAMES) == 0


def frame_of(points: np.ndarray, scene: Scene) -> np.ndarray:
    """[SIDE, SIDE] rows of `PALETTE`, with the way ahead to the right."""
    speeds = np.linalg.norm(scene.residual_flow, axis=1)
    shades = len(_PLAIN) + (speeds / FAST * SHADES).clip(max=SHADES - 1)
    colours = np.where(scene.moving, shades, 2 - scene.ground).astype(np.uint8)
    seen = (np.abs(points[:, ::2]) < REACH - 0.5).all(axis=1)
    rows, columns = ((REACH + points[seen][:, ::2] * [-1, 1]) * (SIDE / 2 / REACH)).astype(int).T
    frame, moving = np.zeros((SIDE, SIDE), np.uint8), scene.moving[seen]
    np.maximum.at(frame, (rows, columns), colours[seen])
    for down, right in ((0, 1), (1, 0), (1, 1)):  # Larger dots, or a person would be a speck.
        np.maximum.at(frame, (rows[moving] + down, columns[moving] + right), colours[seen][moving])
    frame[SIDE // 2 - 3 : SIDE // 2 + 3, SIDE // 2 - 3 : SIDE // 2 + 3] = len(_PLAIN) - 1
    return frame


def film_of(frames: list[np.ndarray]) -> dict[str, np.ndarray]:
    """By its caption, [T, SIDE, SIDE, 3] with a bar that shows how far the drive has come; or nothing."""
    if len(frames) < 2:
        return {}
    film = np.stack(frames)
    for index, frame in enumerate(film):
        frame[-4:, : SIDE * (index + 1) // len(film)] = len(_PLAIN) - 1
    return {CAPTION: PALETTE[film]}
