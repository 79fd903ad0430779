"""What the cameras alone tell of a scene: how far away it is, where its zero belongs, and which way is up."""

# Axes: V views.

from collections.abc import Sequence

import numpy as np

from recipes.data.photos.llff import nearest_to_axes
from recipes.data.photos.views import View
from recipes.models.cameras import Camera

FAR = 10
"""A capture that lies more than this many times its own size from zero gets an origin of its own."""


def view_depths(views: list[View]) -> np.ndarray:
    """[V, 3] nearest, typical and farthest depths: as the data tells, or else guessed from where the axes meet."""
    if known := [view.depths for view in views if view.depths]:
        return np.array([view.depths or np.median(known, axis=0) for view in views])
    positions, forwards = _axes(views)
    if (subject := _subject(positions, forwards)) is None:
        # Cameras that look outward, or all one way: the farther they moved, the farther away things will be.
        depths = np.full(len(positions), (4 if _are_parallel(forwards) else 1) * _spread(positions))
    else:
        depths = ((subject - positions) * forwards).sum(axis=1)
    return depths.clip(min=np.median(depths) / 4)[:, None] * [0.4, 1, 2.5]


def origin_of(views: list[View]) -> list[float]:
    """Zero, unless the views are far from it. Then it is where the published data sets have theirs.

    That is at the subject for cameras that go round one, and among the cameras if they look outward or one way. The
    networks that take positions as they are, and FoV-NeRF's spheres, depend on it.
    """
    positions, forwards = _axes(views)
    size = max(_spread(positions), float(np.median(view_depths(views)[:, 1])), 1.0)
    if np.linalg.norm(middle := positions.mean(axis=0)) <= FAR * size:
        return [0.0, 0.0, 0.0]
    subject = None if _are_parallel(forwards) else _subject(positions, forwards)
    return (middle if subject is None else subject).tolist()


def most_central(cameras: Sequence[Camera]) -> int:
    positions = np.stack([camera.position for camera in cameras])
    return int(np.linalg.norm(positions - positions.mean(axis=0), axis=1).argmin())


def up_direction(cameras: Sequence[Camera]) -> np.ndarray:
    """The [3] unit vector that points up, from cameras of upright photos.

    People tilt a camera up and down, and keep its horizon level. So up is square to the cameras' x axes, and where
    those leave it open, as when all look one way, it is the mean of their y axes.
    """
    axes = np.stack([camera.camera_to_world[:, :3] for camera in cameras])
    rights, ups, backs = (axes / np.linalg.norm(axes, axis=1, keepdims=True)).transpose(2, 0, 1)
    guesses = ups.mean(axis=0), backs.mean(axis=0), ups[0]  # Cameras that look straight down have no common y axis.
    up = guess = next(x / np.linalg.norm(x) for x in guesses if np.linalg.norm(x) > 0.1)
    for _ in range(5):
        weights = 1 / (1 + np.square(rights @ up / 0.2))  # A photo that lies on its side counts for little.
        up = np.linalg.solve((rights.T * weights) @ rights / weights.sum() + 0.01 * np.eye(3), guess)
        up /= np.linalg.norm(up)
    nearest_axis = np.round(up)
    return nearest_axis if np.linalg.norm(up - nearest_axis) < 0.02 else up


def _axes(views: list[View]) -> tuple[np.ndarray, np.ndarray]:
    """[V, 3] positions, and [V, 3] directions whose product with an offset is its depth."""
    positions, forwards = (np.stack([getattr(x.camera, name) for x in views]) for name in ("position", "forward"))
    return positions, forwards / np.square(forwards).sum(axis=1, keepdims=True)


def _subject(positions: np.ndarray, forwards: np.ndarray) -> np.ndarray | None:
    """Where the axes meet, if that is in front of the cameras and not out of all proportion."""
    point = nearest_to_axes(positions, forwards)
    spread = _spread(positions)
    depths = ((point - positions) * forwards).sum(axis=1)
    return None if (depths > spread / 10).mean() < 0.9 or np.median(depths) > 20 * spread else point


def _spread(positions: np.ndarray) -> float:
    """How far the cameras are from their mean; 1 for a panorama, whose cameras are all in one place."""
    if (positions == positions[0]).all():
        return 1.0
    return float(np.linalg.norm(positions - positions.mean(axis=0), axis=1).max())


def _are_parallel(forwards: np.ndarray) -> bool:
    return bool(np.linalg.norm(forwards.mean(axis=0)) / np.linalg.norm(forwards, axis=1).mean() > 0.9)
