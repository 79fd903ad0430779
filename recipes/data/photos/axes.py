"""Whether a camera file's poses have OpenGL's axes or OpenCV's. Both are common, and few files say which.

The poses alone cannot tell: cameras that look at an object with the one look out into a room with the other. So a few
photos are matched with their neighbours both ways.
"""

from dataclasses import replace
from typing import Literal

import numpy as np
import torch

from common.console import log
from recipes.data.photos.images import Fitted
from recipes.data.photos.views import Capture, View
from recipes.models import stereo

Axes = Literal["opengl", "opencv"]

NUM_VIEWS = 5
NEIGHBOURS = 2
SIDE = 48
CLEARLY_BETTER = 0.9
"""OpenCV's axes are taken if the photos differ by at most this share of what they do with OpenGL's."""
TEXTURED = 0.03
"""The least deviation of a window that is compared."""


def with_axes(capture: Capture, axes: Axes | None) -> Capture:
    """A capture whose poses stand as in its file, with ours. If `axes` are not given, the photos tell."""
    if axes is None:
        as_opengl, as_opencv = mismatches(capture.train)
        axes = "opencv" if as_opencv < CLEARLY_BETTER * as_opengl else "opengl"
    if axes == "opengl":
        return replace(capture, camera_axes=axes)
    log.info("The poses have OpenCV's axes: y is down, and the cameras look along +z.")
    train, val, test = (list(map(_from_opencv, views)) for views in (capture.train, capture.val, capture.test))
    return replace(capture, train=train, val=val, test=test, camera_axes=axes)


def _from_opencv(view: View) -> View:
    return replace(view, camera=view.camera.from_opencv())


def mismatches(views: list[View]) -> tuple[float, float]:
    """How much neighbouring photos differ at the depths at which they agree best, with either axes."""
    positions = np.stack([view.camera.position for view in views])
    axes = np.stack([view.camera.camera_to_world[:, :3] for view in views])
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    totals = np.zeros(2)
    for index in np.unique(np.linspace(0, len(views) - 1, 2 * NUM_VIEWS + 1)[1::2].astype(int)):
        baselines = np.linalg.norm(positions - positions[index], axis=1)
        # Both axes explain a turn about x alike, and one that is too small. Too large a turn leaves nothing in common.
        turns = np.linalg.norm(axes - axes[index], axis=(1, 2)) / 2**0.5
        unfit = np.abs(turns - 0.2) + 0.2 * baselines / (baselines.max() or 1)
        others = [k for k in unfit.argsort(kind="stable") if k != index][:NEIGHBOURS]
        if not others:
            continue
        chosen = [views[k] for k in (index, *others)]
        fitted = [Fitted.of(view, 1, SIDE) for view in chosen]
        images = [torch.from_numpy(x.pixels() * x.mask()[..., None]).permute(2, 0, 1) / 255 for x in fitted]
        flipped = [Fitted.of(_from_opencv(view), 1, SIDE) for view in chosen]
        for way, seen in enumerate((fitted, flipped)):
            own, *neighbours = (
                stereo.Picture(x.camera.relative_to(positions[index]), rgba * rgba[3])
                for x, rgba in zip(seen, images, strict=True)
            )
            costs = stereo.sweep_costs(own, neighbours, float(baselines[others].min() or 1) / 2)
            costs = stereo.window(costs).amin(dim=0)
            totals[way] += costs[stereo.deviations(own) > TEXTURED].sum()
    return totals[0], totals[1]
