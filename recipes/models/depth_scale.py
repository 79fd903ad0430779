"""The unit of measured depths, from how well the maps of neighbouring views agree.

Files count in millimetres, metres or steps of their own, and poses from COLMAP have no unit at all.
"""

# Axes: V views, K scales that are tried, P points, h rows and w columns of a small map.

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from recipes.models.cameras import Camera, spread

NUM_PAIRS = 16
NUM_POINTS = 300
NUM_SCALES = 350
TOLERANCE = 0.02
"""Two depths agree to about this share."""
BASELINES = 0.3, 300
"""The typical depth is sought between these multiples of the distance from one view to the next."""


def find_scale(cameras: Sequence[Camera], maps: Sequence[Tensor]) -> tuple[float, float]:
    """The factor that takes [h, w] maps of depths to the cameras' unit, and the share of depths that then agree.

    A map is 0 where nothing was measured. A factor near a power of ten is taken to be that.
    """
    pairs = [(index, _neighbour(cameras, index)) for index in spread(len(cameras), NUM_PAIRS)]
    baseline = np.median([np.linalg.norm(cameras[a].position - cameras[b].position) for a, b in pairs])
    if not baseline:
        return 1.0, 0.0
    typical = float(torch.cat([x[x > 0] for x in maps]).median())
    scales = np.geomspace(*BASELINES, NUM_SCALES) * baseline / typical
    counts = sum(_agreement(cameras[a], maps[a], cameras[b], maps[b], scales) for a, b in pairs)
    assert isinstance(counts, np.ndarray)
    agreeing, compared = counts
    shares = agreeing / (compared + 0.05 * compared.max() + 1)  # A few points may agree by chance.
    best = float(scales[shares.argmax()])
    rounded = 10.0 ** round(np.log10(best))
    return rounded if abs(best / rounded - 1) < 0.06 else best, float(shares.max())


def _neighbour(cameras: Sequence[Camera], index: int) -> int:
    """The farthest of the few nearest cameras that look much the same way, since parallax tells the scale."""
    own = cameras[index]
    others = sorted(range(len(cameras)), key=lambda k: (k == index, -cameras[k].forward @ own.forward))[:6]
    distances = np.array([np.linalg.norm(cameras[k].position - own.position) for k in others])
    return others[distances.argsort()[min(2, len(others) - 1)]]


def _agreement(camera: Camera, depths: Tensor, other: Camera, others: Tensor, scales: np.ndarray) -> np.ndarray:
    """[2, K]: for each scale, how many of one view's depths agree with the other's, and how many that one measured."""
    ids = depths.flatten().nonzero()[:, 0]
    ids = ids[:: 1 + len(ids) // NUM_POINTS]
    factors = torch.from_numpy(scales).float()
    origin = camera.position.tolist()
    points = camera.relative_to(origin).rays()[ids].at(depths.flatten()[ids, None] * factors)  # [P, K, 3]
    pixels, expected = (x.view(len(ids), len(scales)) for x in other.relative_to(origin).project(points.flatten(0, 1)))
    measured = others.flatten()[pixels] * factors * (pixels >= 0)
    agreement = torch.exp(-0.5 * ((measured - expected) / (TOLERANCE * expected)).square()).where(measured > 0, 0)
    return torch.stack([agreement.sum(dim=0), (measured > 0).sum(dim=0)]).numpy()
