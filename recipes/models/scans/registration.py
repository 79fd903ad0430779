"""Where a cloud, whole or partial, lies on any of several shapes: thousands of starts of ICP in one batch.

Axes: K poses, N points, T templates. All is in the unit sphere, and on the CPU.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from recipes.io.records import Surface

GRID_NODES = 64
GRID_BOUND = 1.2
SCALES = (0.3, 1.2)
"""A cloud that fills the unit sphere is taken to show at least a third of its shape's width."""
SEEN_WITHIN = 0.15
ROUNDS = ((48, 7, 0.08, 8), (128, 8, 0.05, 4), (384, 10, 0.03, 1))
"""Points, steps, the distance at which a point counts half, and by what factor the poses are then thinned."""


@dataclass
class Poses:
    """placed = scale · rotation @ point + shift"""

    rotation: Tensor  # [K, 3, 3]
    shift: Tensor  # [K, 3]
    scale: Tensor  # [K]

    def __len__(self) -> int:
        return len(self.scale)

    def __getitem__(self, index: Tensor | slice | list[int]) -> "Poses":
        return Poses(self.rotation[index], self.shift[index], self.scale[index])

    def place(self, points: Tensor) -> Tensor:
        """[K, N, 3] from [N, 3] or [K, N, 3]."""
        return points @ (self.scale[:, None, None] * self.rotation).mT + self.shift[:, None]

    def taken_back(self, placed: Tensor) -> Tensor:
        return (placed - self.shift[:, None]) @ (self.rotation / self.scale[:, None, None])

    def jacobian(self, placed: Tensor, distances: Tensor, normals: Tensor) -> Tensor:
        """[K, N, 7]: how distances change with `moved`. They count at the cloud's scale, or shrinking would pay."""
        arms = placed - self.shift[:, None]
        growth = (arms * normals).sum(dim=-1) - distances
        return torch.cat([torch.linalg.cross(arms, normals), normals, growth[..., None]], dim=-1)

    def moved(self, steps: Tensor) -> "Poses":
        """By [K, 7] steps: a rotation vector, a shift and the logarithm of a factor."""
        from scipy.spatial.transform import Rotation

        turns = torch.from_numpy(Rotation.from_rotvec(steps[:, :3].numpy()).as_matrix()).to(steps)
        return Poses(turns @ self.rotation, self.shift + steps[:, 3:6], (self.scale * steps[:, 6].exp()).clamp(*SCALES))


class Templates:
    """Surfaces with normals, each as a grid that holds the tangent plane nearest to every node."""

    def __init__(self, surfaces: list[Surface]) -> None:
        self.surfaces = surfaces
        self._planes = torch.cat([_nearest_planes(surface) for surface in surfaces])
        marks = [np.random.default_rng(0).choice(surface.points, 256) for surface in surfaces]
        self.marks = torch.from_numpy(np.stack(marks)).float()

    def distances(self, which: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """[K, N] signed distances and [K, N, 3] normals of [K, N, 3] points, from the [K] templates `which`."""
        x, y, z = _nodes(points).unbind(dim=-1)
        index = ((which[:, None] * GRID_NODES + x) * GRID_NODES + y) * GRID_NODES + z
        planes = self._planes.index_select(0, index.flatten()).view(*index.shape, 4)
        return (planes[..., :3] * points).sum(dim=-1) + planes[..., 3], planes[..., :3]

    def seen_shares(self, which: Tensor, poses: Poses, points: Tensor) -> Tensor:
        """[K] how much of each template has one of the [N, 3] points near it."""
        from scipy.spatial import cKDTree

        places = poses.taken_back(self.marks[which]).numpy()
        tree = cKDTree(points[:1000].numpy())
        gaps = torch.from_numpy(tree.query(places, distance_upper_bound=0.4)[0]).float() * poses.scale[:, None]
        return (-((gaps / SEEN_WITHIN) ** 2)).exp().mean(dim=1).clamp(min=0.01)


def _nodes(points: Tensor) -> Tensor:
    return ((points + GRID_BOUND) * (GRID_NODES / (2 * GRID_BOUND))).clamp(0, GRID_NODES - 1).long()


def _nearest_planes(surface: Surface) -> Tensor:
    from scipy.ndimage import distance_transform_edt

    assert surface.normals is not None
    owners = np.full((GRID_NODES,) * 3, -1)
    owners[*_nodes(torch.from_numpy(surface.points)).numpy().T] = np.arange(len(surface.points))
    cells, nearest = distance_transform_edt(owners < 0, return_indices=True)
    points, normals = (x[owners[*nearest].ravel()] for x in (surface.points, surface.normals))
    # Past an edge the tangent plane runs on through empty space, so far nodes face their nearest point instead.
    away = (np.indices(owners.shape).reshape(3, -1).T + 0.5) * (2 * GRID_BOUND / GRID_NODES) - GRID_BOUND - points
    away *= np.where((away * normals).sum(axis=1) < 0, -1, 1)[:, None] / np.linalg.norm(away, axis=1, keepdims=True)
    normals = np.where(cells.reshape(-1, 1) > 1.5, away, normals)
    return torch.from_numpy(np.column_stack([normals, -(points * normals).sum(axis=1)])).float()


def free_axes(rotation: bool, position: bool, scale: bool) -> Tensor:
    """[7] ones for the parts of a step that may change."""
    return torch.tensor([rotation] * 3 + [position] * 3 + [scale]).float()


def random_starts(count: int, free: Tensor, whole_share: float, random: np.random.Generator) -> Poses:
    """A tenth are not turned, and `whole_share` take the cloud for a whole shape."""
    from scipy.spatial.transform import Rotation

    rotations = Rotation.from_quat(random.normal(size=(count, 4))).as_matrix()
    rotations[(random.random(count) < 0.1) | (not free[0])] = np.eye(3)
    scales = np.where(random.random(count) < whole_share, 1, random.uniform(0.45, 1, count))
    shifts = random.normal(size=(count, 3)) * (0.03 + 0.5 * (1 - scales[:, None]))
    rotation, shift, scale = (torch.from_numpy(x).float() for x in (rotations, shifts, scales))
    return Poses(rotation, shift * free[3], scale ** free[6])


def icp(
    templates: Templates, which: Tensor, poses: Poses, points: Tensor, free: Tensor, num_steps: int, reach: float
) -> tuple[Poses, Tensor]:
    """Robust point-to-plane steps. Returns the poses and their [K] costs."""
    for step in range(num_steps + 1):
        placed = poses.place(points)
        distances, normals = templates.distances(which, placed)
        squares = (distances / (reach * poses.scale[:, None])).square()
        if step < num_steps:
            jacobian = poses.jacobian(placed, distances, normals) * free
            weighted = (jacobian / (1 + squares[..., None])).mT
            damped = weighted @ jacobian + 0.003 * len(points) * torch.eye(7)
            poses = poses.moved(-1.5 * torch.linalg.solve(damped, weighted @ distances[..., None])[..., 0])
    return poses, squares.log1p().mean(dim=1)


def search(templates: Templates, starts: Poses, points: Tensor, free: Tensor, count: int) -> tuple[Poses, Tensor]:
    """Up to `count` distinct poses of [N, 3] points in random order, best first, and the template of each."""
    poses = starts
    which = torch.arange(len(starts)) % len(templates.surfaces)
    for num_points, num_steps, reach, factor in ROUNDS:
        poses, costs = icp(templates, which, poses, points[:num_points], free, num_steps, reach)
        costs -= 0.15 * poses.scale.log().clamp(max=0)  # A small cloud finds some place on any shape.
        kept = costs.argsort(stable=True)[: max(count, len(costs) // factor)]
        poses = poses[kept]
        which = which[kept]
    kept_apart = distinct(poses, points, count, 0.15)
    return poses[kept_apart], which[kept_apart]


def distinct(poses: Poses, points: Tensor, count: int, apart: float) -> list[int]:
    """The first `count` poses that do not put the points within `apart` of where an earlier one does."""
    placed = poses.place(points[:64]).flatten(1)
    gaps = torch.cdist(placed, placed) / len(points[:64]) ** 0.5
    kept = list[int]()
    for index in range(len(poses)):
        if len(kept) < count and bool((gaps[index, kept] > apart).all()):
            kept.append(index)
    return kept
