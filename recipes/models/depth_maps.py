"""Each view's depths, from stereo among the views that see the same things, and from COLMAP's points."""

# Axes: P points, h rows and w columns of a small image.

from collections.abc import Sequence

import numpy as np
import torch
from joblib import Parallel, delayed
from torch import Tensor

from common.console import progress
from recipes.models import stereo
from recipes.models.cameras import spread

SWEPT_VIEWS = 48
LEAST_POINTS = 10
"""That a view must see to be swept."""
MOST_POINTS = 2000
"""By which its neighbours are chosen."""
GUESSED = (0.4, 0.7, 1.2)
"""Without points, they are chosen as if things were at these multiples of the guessed depth."""
MOST_THREADS = 8


def find_depths(
    pictures: list[stereo.Picture], positions: Tensor, observed: Sequence[np.ndarray | None], threads: int
) -> list[Tensor]:
    """An [h, w] map for each picture, which is 0 where nothing is known.

    Views that are not swept have their points alone.

    Args:
        positions: [P, 3] points.
        observed: for each picture the indices of those that it observed, if that is known.
    """
    maps = []
    seen = []
    for indices, (camera, _) in zip(observed, pictures, strict=True):
        own = positions if indices is None else positions[torch.from_numpy(indices)]
        shown, depths = camera.project(own)
        seen.append(own[shown >= 0][:: 1 + int((shown >= 0).sum()) // MOST_POINTS].clone())
        maps.append(torch.zeros(camera.height, camera.width))
        if indices is not None:  # Otherwise they may be hidden.
            maps[-1].view(-1).scatter_reduce_(0, shown[shown >= 0], depths[shown >= 0], "amin", include_self=False)

    return _swept(pictures, maps, seen, SWEPT_VIEWS, threads)


def depths_from_poses(pictures: list[stereo.Picture], guesses: list[float], threads: int) -> list[Tensor]:
    """The same without points, from a rough guess of each picture's typical depth."""
    factors = torch.tensor(GUESSED)
    seen = [
        x.camera.rays().at(guess * factors[None])[::37].flatten(0, 1)
        for x, guess in zip(pictures, guesses, strict=True)
    ]
    maps = [torch.zeros(x.camera.height, x.camera.width) for x in pictures]
    return _swept(pictures, maps, seen, 2 * SWEPT_VIEWS, threads)


def _swept(
    pictures: list[stereo.Picture], maps: list[Tensor], seen: list[Tensor], most: int, threads: int
) -> list[Tensor]:
    """The `maps` with the swept depths at which the photos match and a neighbour agrees. `seen` are [P, 3] points."""
    chosen = [index for index in spread(len(pictures), most) if len(seen[index]) >= LEAST_POINTS]
    partners = {}
    for index in chosen:
        others = [k for k in chosen if k != index]
        if found := stereo.neighbours(pictures[index].camera, [pictures[k].camera for k in others], seen[index]):
            partners[index] = [others[k] for k in found]

    def sweep(index: int) -> tuple[Tensor, Tensor]:
        nearest = float(pictures[index].camera.project(seen[index])[1].quantile(0.05))
        return stereo.sweep(pictures[index], [pictures[k] for k in partners[index]], nearest / 4)

    swept = {}
    with progress("Finding depths", len(partners)) as advance:
        results = Parallel(min(threads, MOST_THREADS), backend="threading", return_as="generator")(
            map(delayed(sweep), partners)
        )
        for index, result in zip(partners, results, strict=True):
            swept[index] = result
            advance()
    for index, (depths, matched) in swept.items():
        camera = pictures[index].camera
        agreed = torch.zeros_like(matched)
        for k in swept.keys() & partners[index]:
            agreed |= stereo.agrees(camera, depths, pictures[k].camera, swept[k][0])
        maps[index] = torch.where(stereo.without_specks(depths * (matched & agreed)), depths, maps[index])
    return [depths * (rgba[3] > 0.5) for depths, (_, rgba) in zip(maps, pictures, strict=True)]
