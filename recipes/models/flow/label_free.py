"""Flow without labels: the sensor's own motion, then a motion over the ground for each thing that does not fit it."""

# Axes: N source points, M target points.

import numpy as np
import torch
from torch import Tensor

from recipes.models.flow.alignment import Registration
from recipes.models.flow.clusters import SQUASH, Groups
from recipes.models.flow.fitting import Cloud
from recipes.models.flow.rigid import thin
from recipes.models.flow.things import LabelFreeSpec, own_motions

SLIDING = 0.15
"""What a gap along a surface counts, where one across it counts 1."""
CELL = 0.08
"""The solver works on the mean point of each cube of this side."""


def chamfer_costs(moved: Tensor, target: Tensor, reach: float, normals: Tensor | None = None) -> Tensor:
    """[N] costs whose sum is the label-free loss: a robust Chamfer distance, both ways, in metres.

    A source point bears its gap to the nearest target point, and the gaps of the target points that it is nearest to.
    Given the target's [M, 3] normals, a gap along its surface counts for little. Otherwise the rings that a LiDAR
    draws on a bonnet are matched with each other, although they slide over it.
    """
    from scipy.spatial import cKDTree

    here, there = (cloud.detach().nan_to_num(0, 0, 0).cpu().numpy() * SQUASH for cloud in (moved, target))
    forward, backward = (
        torch.from_numpy(cKDTree(b).query(a)[1]).to(moved.device) for a, b in ((here, there), (there, here))
    )

    def cost(points: Tensor, rows: Tensor | slice) -> Tensor:
        gaps = points - target[rows]
        squares = (gaps * gaps.new_tensor(SQUASH)).square().sum(dim=1)
        if normals is not None:
            squares = SLIDING**2 * squares + (gaps * normals[rows]).sum(dim=1).square()
        return reach * torch.tanh((squares + 0.02**2).sqrt() / reach)

    return cost(moved, forward).index_add(0, backward, cost(moved.index_select(0, backward), slice(None)))


def roughness(points: Tensor, flow: Tensor, neighbours: int = 8) -> Tensor:
    """[N] mean differences between each point's flow and its neighbours'. It holds a network's things together."""
    from scipy.spatial import cKDTree

    cloud = points.cpu().numpy()
    around = torch.from_numpy(cKDTree(cloud).query(cloud, np.arange(1, 1 + min(len(cloud), 1 + neighbours)))[1])
    return (
        (flow.index_select(0, around.flatten().to(flow.device)).view(len(flow), -1, 3) - flow[:, None])
        .abs()
        .mean(dim=(1, 2))
    )


def solve(
    source: np.ndarray,
    target: np.ndarray,
    spec: LabelFreeSpec,
    has_ground: bool = True,
    registration: Registration | None = None,
    guess: np.ndarray | None = None,
) -> np.ndarray:
    """[N, 3] flow of each source point.

    Args:
        registration: of this pair. One is made if none is given. Its `ego_motion` is improved on the way.
        guess: [N, 3] flow to start from. Nothing is then searched for: it is made rigid in each cluster, and fitted to
            the target.
    """
    aligned = registration or Registration.between(source, target, has_ground, None)
    (upright, other), residual = aligned.standing, np.zeros_like(aligned.rigid)
    if upright.any() and other.any():
        points, rows = thin((source + aligned.rigid)[upright].astype(float), CELL)
        others, cells, origins = (
            thin(target[other].astype(float), CELL)[0],
            Groups(rows, len(points)),
            aligned.viewpoints,
        )
        first, second = Cloud(points, spec.reach, origins[0]), Cloud(others, spec.reach, origins[1])
        guess = None if guess is None else cells.mean(aligned.residual_of(guess)[upright])
        residual[upright] = own_motions(first, cells.least(aligned.source_heights[upright]), second, spec, guess)[rows]
    aligned.leave_out(residual)
    return aligned.whole_flow(residual)
