"""Why a capture will give a poor scene, in plain words, with what to do about it."""

import numpy as np

from common.errors import some
from recipes.data.photos.views import Capture, View
from recipes.io.images import read_preview

MOST_UNPLACED = 0.2
FEW_PHOTOS = 12
FEW_POINTS = 100
"""A photo that observes fewer is loosely tied to the others."""
LITTLE_PARALLAX = 3.0
"""In degrees, between the cameras that are farthest apart, as the scene sees them."""
BLUR_SIDES = (128, 480)
"""Blur is judged at no more than the second size, and not in photos that are smaller than the first."""
BLURRED = 0.52
"""On the scale of Crete et al. 2007, from 0 to 1. Sharp photos have 0.25 to 0.4; a Gaussian of 2 pixels gives 0.6."""
MAX_JUDGED = 24


def capture_problems(capture: Capture) -> list[str]:
    """A message for each thing that is wrong; none for a good capture."""
    views = sorted(capture.train + capture.val + capture.test, key=lambda view: view.name)
    found = (check(capture, views) for check in (_unplaced, _few, _overlap, _parallax, _blur))
    return [message for message in found if message]


def capture_faults(capture: Capture) -> dict[str, str]:
    """For `Run.failed`: what is so wrong that no scene made of this capture can be trusted."""
    views = capture.train + capture.val + capture.test
    faults = {"the depths": _parallax(capture, views) if capture.points else None}
    if capture.poses_are_found and len(capture.unplaced) > MOST_UNPLACED * (len(capture.unplaced) + len(views)):
        faults["the poses"] = _unplaced(capture, views)
    return {name: cause for name, cause in faults.items() if cause}


def _unplaced(capture: Capture, views: list[View]) -> str | None:
    if not (count := len(capture.unplaced)):
        return None
    return (
        f"{count} of {count + len(views)} photos have no pose ({some(capture.unplaced)}), so what only they show is "
        "missing. They may be blurred, show little texture, or share too little with the rest: add photos in between."
    )


def _few(capture: Capture, views: list[View]) -> str | None:
    if len(views) >= FEW_PHOTOS:
        return None
    return (
        f"There {'is only 1 photo' if len(views) == 1 else f'are only {len(views)} photos'}, so views from other "
        "places will have fog or holes. Take 30 or more, from several heights."
    )


def _overlap(capture: Capture, views: list[View]) -> str | None:
    seen_in = capture.points.seen_in if capture.points else {}
    counts = {view.name: len(seen_in[view.name]) for view in views if view.name in seen_in}
    loose = [name for name, count in counts.items() if count < FEW_POINTS]
    if len(loose) <= len(counts) / 5 or not any(counts.values()):
        return None
    return (
        f"The photos overlap too little, or show too little texture: {len(loose)} of {len(counts)} share fewer than "
        f"{FEW_POINTS} points with the others ({some(loose)}), so their poses may be off. Move in smaller steps."
    )


def _parallax(capture: Capture, views: list[View]) -> str | None:
    positions = np.stack([view.camera.position for view in views])
    span = float(np.linalg.norm(np.ptp(positions, axis=0)))
    # Without points, the distance to the scene is a guess, which is made from this very span.
    distance = np.median(np.linalg.norm(capture.points.positions - positions[0], axis=1)) if capture.points else 0
    degrees = np.degrees(np.arctan2(span, distance))
    if len(views) == 1 or degrees >= LITTLE_PARALLAX:
        return None
    return (
        f"The camera hardly moved: the scene is seen from directions only {degrees:.1f}° apart, so its depth cannot be "
        "told. Walk sideways or around it; turning on the spot does not help."
    )


def _blur(capture: Capture, views: list[View]) -> str | None:
    large = [view for view in views if max(view.camera.width, view.camera.height) >= BLUR_SIDES[0]]
    judged = large[:: -(-len(large) // MAX_JUDGED) or 1]
    if not (blurred := [view.name for view in judged if _is_blurred(view)]):
        return None
    sample = "" if len(judged) == len(views) else " that were looked at"
    return (
        f"{len(blurred)} of {len(judged)} photos{sample} seem blurred ({some(blurred)}), and will blur the scene. "
        "Move more slowly, or in more light."
    )


def _is_blurred(view: View) -> bool:
    from skimage.measure import blur_effect

    grey = np.asarray(read_preview(view.image, BLUR_SIDES[1]))
    return bool(min(grey.shape) > 16 and grey.std() > 1 and blur_effect(grey) > BLURRED)
