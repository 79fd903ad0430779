"""Each view's depths, from COLMAP's points and from stereo among the views that share them."""

# Axes: P points, h rows and w columns of a small image.

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from common.console import progress
from recipes.models import stereo
from recipes.models.cameras import spread

SWEPT_VIEWS = 48
LEAST_POINTS = 10
"""That a view must see to be swept."""
MOST_POINTS = 2000
"""By which its neighbours are chosen."""


def find_depths(
    pictures: list[stereo.Picture], positions: Tensor, observed: Sequence[np.ndarray | None]
) -> list[Tensor]:
    """An [h, w] map for each picture, which is 0 where nothing is known.

    A swept depth counts if the photos match there and a neighbour agrees. Other views have their points alone.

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

    chosen = [index for index in spread(len(pictures), SWEPT_VIEWS) if len(seen[index]) >= LEAST_POINTS]
    swept = {}
    partners = {}
    with progress("Finding depths", len(chosen)) as advance:
        for index in chosen:
            others = [k for k in chosen if k != index]
            if found := stereo.neighbours(pictures[index].camera, [pictures[k].camera for k in others], seen[index]):
                partners[index] = [others[k] for k in found]
                nearest = float(pictures[index].camera.project(seen[index])[1].quantile(0.05))
                swept[index] = stereo.sweep(pictures[index], [pictures[k] for k in partners[index]], nearest / 4)
            advance()
    for index, (depths, matched) in swept.items():
        camera = pictures[index].camera
        agreed = torch.zeros_like(matched)
        for k in swept.keys() & partners[index]:
            agreed |= stereo.agrees(camera, depths, pictures[k].camera, swept[k][0])
        maps[index] = torch.where(stereo.without_specks(depths * (matched & agreed)), depths, maps[index])
    return [depths * (rgba[3] > 0.5) for depths, (_, rgba) in zip(maps, pictures, strict=True)]
