"""Pictures for a camera that may move at any moment: a small one at once, then ever larger ones."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from recipes.models.cameras import Camera
from recipes.outputs.images import Render

SECONDS = 0.1
"""For the first picture, and for each strip of the later ones."""
LEAST_SIDE = 32


class Refiner:
    def __init__(self) -> None:
        self.pixels_per_second = 20_000.0

    def pictures(
        self, render: Callable[[Camera], Render], camera: Camera, in_strips: bool
    ) -> Iterator[np.ndarray | None]:
        """[H, W, 3] pictures, of which the last has the camera's size.

        All but the first are rendered `in_strips`, if so asked. Between two strips it gives None, so that the caller
        can give up.
        """
        affordable = (self.pixels_per_second * SECONDS / (camera.width * camera.height)) ** 0.5
        share = min(1.0, max(affordable, LEAST_SIDE / max(camera.width, camera.height)))
        yield self._timed(render, _scaled(camera, share))
        while share < 1:
            share = 1.0 if share > 0.25 else 3 * share
            whole = _scaled(camera, share)
            strips = list[np.ndarray]()
            top = 0
            while top < whole.height:
                if strips:
                    yield None
                rows = max(1, int(self.pixels_per_second * SECONDS / whole.width)) if in_strips else whole.height
                strip = replace(whole, height=min(rows, whole.height - top), cy=whole.cy - top)
                strips.append(self._timed(render, strip))
                top += strip.height
            yield np.vstack(strips)

    def _timed(self, render: Callable[[Camera], Render], camera: Camera) -> np.ndarray:
        began = time.perf_counter()
        image = render(camera).image
        now = camera.width * camera.height / max(time.perf_counter() - began, 1e-6)
        self.pixels_per_second = (self.pixels_per_second * now) ** 0.5  # Empty space is quick, and says little.
        return image


def _scaled(camera: Camera, share: float) -> Camera:
    return camera.resized(max(1, round(share * camera.width)), max(1, round(share * camera.height)))
