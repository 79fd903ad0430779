"""Choosing a video's sharp frames, spaced by how far the picture has moved rather than by time.

Frames that look alike are one station, of which only the sharpest frame counts. So a pause is one station, however long
or shaky it is. Motion is measured as a share of the picture's longer side.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from PIL import Image

PREVIEW_SIDE = 640
"""Sharpness is judged at this size."""
THUMBNAIL_SIDE = 96
SIGMA = 2.0
"""Motion is judged on details of about this many pixels of a thumbnail, which neither blur nor noise changes."""
STEP = 0.012
"""A frame begins a station once it has moved so far from each of the recent ones."""
MAX_STEP = 0.08
"""More cannot be told from a cut."""
NUM_RECENT = 24
SPACING = 0.04
"""The motion between chosen frames, unless that would give too many, or fewer than `WANTED`."""
WANTED = 40
BLURRED = 0.5
"""A chosen frame with less than this share of the sharpness of those on both sides is dropped."""
MIN_CONTRAST = 0.25
"""In grey levels. A frame with less is blank."""


@dataclass
class Station:
    place: float
    """All motion up to here."""
    frame: int
    sharpness: float


def find_stations(previews: Iterable[np.ndarray]) -> list[Station]:
    """Of a video's [H, W] grey frames, in memory that does not grow with their number."""
    stations: list[Station] = []
    recent: deque[tuple[Station, np.ndarray]] = deque(maxlen=NUM_RECENT)
    for number, preview in enumerate(previews):
        details = _details(preview)
        if (contrast := float(details.std())) < MIN_CONTRAST:
            continue
        details = details / np.linalg.norm(details)
        score = sharpness(preview) / contrast  # Both free of exposure.
        likeness = [float(np.vdot(details, other)) for _, other in recent]
        if not recent or _motion(max(likeness)) >= STEP:
            place = stations[-1].place + _motion(max(likeness)) if recent else 0.0
            stations.append(Station(place, number, score))
            recent.append((stations[-1], details))
        elif score > (station := recent[int(np.argmax(likeness))][0]).sharpness:
            station.frame = number
            station.sharpness = score
    return stations


def choose_frames(stations: list[Station], most: int) -> list[int]:
    """The ascending numbers of at most `most` frames: the sharpest of each stretch, with a lean to its middle."""
    if not stations:
        return []
    places, scores = np.array([(x.place, x.sharpness) for x in stations]).T
    count = min(most, max(WANTED, round(places[-1] / SPACING)))
    along = places / (places[-1] or 1) * (count - 1)
    stretches = along.round()
    merits = scores * (1 - np.square(along - stretches))
    best = np.array([np.where(stretches == stretch, merits, -1).argmax() for stretch in np.unique(stretches)])
    around = np.pad(scores[best], 1, mode="reflect")
    sharp = scores[best] >= BLURRED * np.minimum(around[:-2], around[2:])
    return sorted(stations[index].frame for index in best[sharp])


def sharpness(grey: np.ndarray) -> float:
    """The strength of the finest details of an [H, W] image. It falls with blur along either axis."""
    across, down = (np.square(np.diff(grey.astype(np.float32), 2, axis)).mean() for axis in (0, 1))
    return float(across * down) ** 0.25


def _details(preview: np.ndarray) -> np.ndarray:
    """A band-passed thumbnail, with a mean of zero."""
    from scipy.ndimage import gaussian_filter

    image = Image.fromarray(preview)
    size = [max(1, round(THUMBNAIL_SIDE * side / max(image.size))) for side in image.size]
    thumbnail = np.asarray(image.resize((size[0], size[1]), Image.Resampling.BOX), np.float32)
    details = gaussian_filter(thumbnail, SIGMA) - gaussian_filter(thumbnail, 2 * SIGMA)
    return details - details.mean()


def _motion(correlation: float) -> float:
    """The shift that leaves so much correlation. For details of one size, that falls about as a Gaussian does."""
    return min(MAX_STEP, 2 * SIGMA * np.sqrt(-np.log(np.clip(correlation, 1e-9, 1))) / THUMBNAIL_SIDE)
