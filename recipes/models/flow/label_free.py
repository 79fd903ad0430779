"""Flow without labels for one pair: the solver, a teacher's flow made rigid, and a loss."""

# Axes: N source points, M target points.

import numpy as np
import torch
from torch import Tensor

from recipes.models.flow.alignment import Registration
from recipes.models.flow.drive import Outcome, follow
from recipes.models.flow.levelling import Level
from recipes.models.flow.motions import transform
from recipes.models.flow.objects import LabelFreeSpec
from recipes.models.flow.placing import Scan
from recipes.models.flow.scene import segments_of
from recipes.models.flow.sweep import SQUASH, Sweep, clusters_of
from recipes.models.flow.window import Window

SLIDING = 0.15
"""What a gap along a surface counts, where one across it counts 1."""
PERIOD = 0.1
"""Seconds that a pair is taken to span. Nothing in one pair's flow depends on it."""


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
    """[N] mean differences between each point's flow and its neighbours'. It holds a network's objects together."""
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
    ego_motion: np.ndarray | None = None,
) -> np.ndarray:
    """[N, 3] flow of each source point, as in a drive of two sweeps. `ego_motion` is what poses give, if any do."""
    return outcome(source, target, spec, has_ground, ego_motion).flow


def outcome(
    source: np.ndarray, target: np.ndarray, spec: LabelFreeSpec, has_ground: bool, ego_motion: np.ndarray | None
) -> Outcome:
    """All that the solver finds of a pair."""
    poses = (None, None) if ego_motion is None else (ego_motion, np.eye(4))
    scans = [Scan(source, 0, pose=poses[0]), Scan(target, PERIOD, pose=poses[1])]
    return next(follow(lambda start: iter(scans[start:]), Level.of(source, has_ground), spec))


def pseudo_labels(
    registration: Registration, target: np.ndarray, has_ground: bool, flow: np.ndarray, spec: LabelFreeSpec
) -> np.ndarray:
    """A teacher's [N, 3] flow, made rigid in each cluster, fitted to the target, and dropped where it does not fit."""
    frame = Level.of(registration.source, has_ground).frame
    turn = registration.fitted[:3, :3]
    poses = registration.fitted @ np.linalg.inv(frame), np.linalg.inv(frame)
    first = Sweep(transform(registration.source, frame), poses[0], 0, has_ground, spec.reach)
    second = Sweep(transform(target, frame), poses[1], PERIOD, has_ground, spec.reach)
    guess = np.zeros_like(first.cells)
    guess[first.cell_of] = (flow - registration.rigid)[first.non_ground] @ turn @ frame[:3, :3].T
    segments = segments_of(Window(first, second, []), clusters_of(first.cells, spec.link), {}, spec, guess=guess)
    labels = registration.rigid.copy()
    labels[segments.rows] += segments.shifts @ frame[:3, :3] @ turn.T
    labels[segments.own_vehicle] = 0
    return labels
