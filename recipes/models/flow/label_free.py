"""Flow without labels: the sensor's own motion, then a motion over the ground for each thing that does not fit it."""

# Axes: N source points, M target points, C clusters.

from dataclasses import dataclass

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from common.spec import Settings
from recipes.models.flow.rigid import GROUND_THICKNESS, heights_above_ground, icp_flow, local_planes, thin

SQUASH = np.array([1.0, 0.5, 1.0], np.float32)
"""Heights count for less in a gap, as two sweeps cut a thing at different heights."""
SLIDING = 0.15
"""What a gap along a surface counts, where one across it counts 1."""
CELL = 0.08
NORMALS_CELL = 0.25
MIN_POINTS = 10
PROBES = 48
SEARCH_STEP = 0.25


class LabelFreeSpec(Settings):
    reach: PositiveFloat = 0.4
    """Metres of gap beyond which a point is taken to have no counterpart, and hardly pulls."""
    max_motion: float = Field(default=3.5, gt=0, le=10)
    """The farthest that a thing moves between two sweeps, in metres, the sensor's own motion apart."""
    link: PositiveFloat = 0.4
    """Points this close belong to one thing. A further 1 % of their distance from the sensor is allowed."""
    max_size: PositiveFloat = 20.0
    """Nothing longer than this moves."""
    min_gain: float = Field(default=0.15, ge=0, lt=1)
    """A thing moves only if that takes this share off its loss."""
    steps: int = Field(default=40, ge=0, le=10_000)
    """Gradient steps on the things' motions."""


@dataclass
class Aligned:
    """A pair with the sensor's motion taken out."""

    rigid: np.ndarray
    """[N, 3] flow of that motion."""
    source_heights: np.ndarray
    """[N] above the ground."""
    target_heights: np.ndarray

    @classmethod
    def of(cls, source: np.ndarray, target: np.ndarray, has_ground: bool) -> "Aligned":
        rigid = icp_flow(source, target)
        both = np.vstack([source + rigid, target])
        heights = heights_above_ground(both) if has_ground else np.full(len(both), 2 * GROUND_THICKNESS)
        return cls(rigid, heights[: len(source)], heights[len(source) :])

    @property
    def standing(self) -> tuple[np.ndarray, np.ndarray]:
        """[N] and [M] flags of the points that are not ground."""
        return self.source_heights > GROUND_THICKNESS, self.target_heights > GROUND_THICKNESS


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


def normals_of(points: Tensor) -> Tensor:
    cloud = points.cpu().numpy()
    normals = torch.from_numpy(local_planes(cloud, thin(cloud, NORMALS_CELL)[0])[0])
    return normals.to(points.dtype).to(points.device)  # In that order, as MPS has no float64.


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


def solve(source: np.ndarray, target: np.ndarray, spec: LabelFreeSpec, has_ground: bool = True) -> np.ndarray:
    """[N, 3] flow of each source point."""
    from scipy.spatial import cKDTree

    aligned = Aligned.of(source, target, has_ground)
    flow, (upright, other), source = aligned.rigid.copy(), aligned.standing, source + aligned.rigid
    if not (upright.any() and other.any()):
        return flow
    (points, rows), (target, _) = thin(source[upright], CELL), thin(target[other], CELL)
    clusters = _cluster(points, spec.link)
    clearance = np.full(clusters.max() + 1, np.inf)
    np.minimum.at(clearance, clusters[rows], aligned.source_heights[upright])
    motions = _refine(points, clusters, target, _search(points, clusters, clearance, target, spec), spec)[clusters]
    flow[upright] += motions[rows]

    # Wheels and feet were taken for ground. They go with what is right above them.
    low, moving = np.flatnonzero(~upright & (aligned.source_heights > GROUND_THICKNESS / 3)), motions.any(axis=1)
    if moving.any():
        distances, nearest = cKDTree(points[moving] * SQUASH).query(source[low] * SQUASH)
        flow[low] += motions[moving][nearest] * (distances < GROUND_THICKNESS)[:, None]
    return flow


def _cluster(points: np.ndarray, link: float) -> np.ndarray:
    """[N] numbers of the connected pieces."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import cKDTree

    cells, rows = thin(points * SQUASH, link / 2)
    distances, around = cKDTree(cells).query(cells, np.arange(1, 25))
    first, rank = np.nonzero(distances < link + 0.01 * np.linalg.norm(cells, axis=1, keepdims=True).clip(max=100))
    graph = coo_array((np.ones(len(first), bool), (first, around[first, rank])), shape=(len(cells),) * 2)
    return connected_components(graph, directed=False)[1][rows]


def _search(
    points: np.ndarray, clusters: np.ndarray, clearance: np.ndarray, target: np.ndarray, spec: LabelFreeSpec
) -> np.ndarray:
    """[C, 3] first motions, from a grid of them; NaN for a cluster that cannot move."""
    from scipy.spatial import cKDTree

    steps = SEARCH_STEP * np.arange(-(count := int(spec.max_motion / SEARCH_STEP)), count + 1)
    shifts = np.stack(np.broadcast_arrays(steps[:, None], 0, steps), axis=-1).reshape(-1, 3)
    shifts = shifts[np.linalg.norm(shifts, axis=1) <= spec.max_motion]
    # What another cluster explains by standing still is not there to be moved onto.
    distances, nearest = cKDTree(points * SQUASH).query(target * SQUASH)
    owners, tree = np.where(distances < spec.reach / 2, clusters[nearest], -1), cKDTree(target * SQUASH)
    motions, order = np.full((len(clearance), 3), np.nan), np.argsort(clusters, kind="stable")
    for cluster, members in enumerate(np.split(points[order], np.bincount(clusters).cumsum()[:-1])):
        width, height, length = np.ptp(members, axis=0)
        if (
            len(members) < MIN_POINTS
            or np.hypot(width, length) > spec.max_size
            or height > 4.5
            or clearance[cluster] > 1.2
        ):
            continue
        probes, motions[cluster] = members[:: -(-len(members) // PROBES)] * SQUASH, 0
        near = np.array(tree.query_ball_point(probes.mean(axis=0), np.hypot(width, length) + spec.max_motion), int)
        free = target[near[(owners[near] == cluster) | (owners[near] < 0)]]
        if len(free):
            gaps = cKDTree(free * SQUASH).query(probes + shifts[:, None], distance_upper_bound=spec.reach)[0]
            costs = gaps.clip(max=spec.reach).mean(axis=1) + 0.01 * np.linalg.norm(shifts, axis=1)
            motions[cluster] = shifts[costs.argmin()] if costs.min() < 0.7 * spec.reach else np.nan
    return motions


def _refine(
    points: np.ndarray, clusters: np.ndarray, target: np.ndarray, first: np.ndarray, spec: LabelFreeSpec
) -> np.ndarray:
    """[C, 3] motions that lower the label-free loss, and zeros where they do not lower it enough."""
    from scipy.spatial import cKDTree

    free = np.isfinite(first).all(axis=1)
    if not free.any():
        return np.zeros_like(first)
    first = np.nan_to_num(first)
    # Only the surroundings of the free clusters matter, before and after their motion.
    ends = cKDTree(np.vstack([points[free[clusters]], (points + first[clusters])[free[clusters]]]) * SQUASH)
    near = [ends.query(x * SQUASH, distance_upper_bound=2 * spec.reach)[0] < np.inf for x in (points, target)]
    if not near[1].any():
        return np.zeros_like(first)
    source, goal, members = (torch.from_numpy(x) for x in (points[near[0]], target[near[1]], clusters[near[0]]))
    motions, axes = torch.tensor(first, requires_grad=True), torch.from_numpy(free[:, None] * [1.0, 0, 1])

    def costs(motions: Tensor, normals: Tensor | None = None) -> Tensor:
        each = chamfer_costs(source + (motions * axes).index_select(0, members), goal, spec.reach, normals)
        return each.new_zeros(len(first)).index_add(0, members, each)  # [C]

    def descend(normals: Tensor | None) -> None:
        optimizer = torch.optim.Adam([motions], betas=(0.6, 0.9))
        for step in range(spec.steps):
            optimizer.param_groups[0]["lr"] = 0.04 * (1 - step / spec.steps)
            optimizer.zero_grad()
            with torch.enable_grad():
                costs(motions, normals).sum().backward()
            optimizer.step()

    # Bare points tell what moves, since a wall may slide along itself at no cost. Surfaces then tell how far.
    descend(None)
    moves = costs(motions.detach()) < (1 - spec.min_gain) * costs(0 * motions.detach())
    descend(normals_of(goal))
    return (motions.detach() * moves[:, None]).numpy()
