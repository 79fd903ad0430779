"""From a signed distance field to a closed mesh, asking the field only about places near its surface."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from common.memory import Chunks

if TYPE_CHECKING:
    from trimesh import Trimesh

SignedDistance = Callable[[Tensor], Tensor]
"""[N, 3] points to [N] signed distances, negative inside."""

MAX_RESOLUTION = 1024
COARSEST_CELLS = 32
MAX_SLOPE = 1.5
"""How much steeper than a true distance a field may be without a separate thin part being missed."""


def extract_mesh(
    field: SignedDistance,
    resolution: int,
    bound: float = 1.0,
    trusted: float = math.inf,
    device: torch.device | str = "cpu",
) -> "Trimesh":
    """Marching cubes at level 0 on `resolution`³ nodes spanning [-bound, bound]³, ends included.

    The mesh is closed, also where the shape leaves the cube, and faces outward. It is empty if nothing is inside.
    `trusted` is the distance beyond which the field's values mean only "farther than this".
    """
    return marching_cubes(sample_grid(field, resolution, bound, trusted, device), bound)


def sample_grid(
    field: SignedDistance, resolution: int, bound: float, trusted: float, device: torch.device | str
) -> np.ndarray:
    """[R, R, R] values, exact at the corners of every cell that the surface crosses and right in sign elsewhere.

    The grid is halved level by level. A node whose distance from the surface exceeds that to a new node beside it
    vouches for the new one's sign; only nodes that nobody vouches for are evaluated. That finds parts thinner than
    a coarse cell. Last, the surface is followed from cell to cell, so a steeper field cannot make holes.
    """
    spacing = 2 * bound / (resolution - 1)
    stride = 2 ** max(0, round(math.log2((resolution - 1) / COARSEST_CELLS)))
    size = math.ceil((resolution - 1) / stride) + 1
    values = np.ones((size,) * 3, np.float32)
    known = np.zeros((size,) * 3, bool)
    chunks = Chunks(4096 if torch.device(device).type == "cpu" else 1 << 18)

    def evaluate(nodes: np.ndarray) -> np.ndarray:
        """Fill in these flat indices of the current grid, and return those whose sign was not as presumed."""
        presumed = values.flat[nodes]

        @torch.no_grad()
        def fill(part: slice) -> None:
            points = np.stack(np.unravel_index(nodes[part], values.shape), axis=1) * (stride * spacing) - bound
            values.flat[nodes[part]] = field(torch.from_numpy(points).float().to(device)).float().cpu().numpy()

        chunks.map(fill, len(nodes))
        known.flat[nodes] = True
        return nodes[(values.flat[nodes] < 0) != (presumed < 0)]

    evaluate(np.arange(values.size))
    while stride > 1:
        stride //= 2
        values = _halve(values, MAX_SLOPE * stride * spacing, trusted)
        coarse_known = known
        known = np.zeros(values.shape, bool)
        known[::2, ::2, ::2] = coarse_known
        evaluate(np.flatnonzero((values == 0) & ~known))
    crossed = _any_corner(values < 0) & _any_corner(values >= 0)
    surprises = evaluate(np.flatnonzero(_any_corner(np.pad(crossed, 1)) & ~known))
    while len(surprises):
        nodes = np.stack(np.unravel_index(surprises, values.shape))
        unknown = []
        for offset in np.ndindex(3, 3, 3):
            around = np.ravel_multi_index(tuple(nodes + np.array(offset)[:, None] - 1), values.shape, mode="clip")
            unknown.append(around[~known.flat[around]])
        surprises = evaluate(np.unique(np.concatenate(unknown)))
    return values[:resolution, :resolution, :resolution]


def marching_cubes(values: np.ndarray, bound: float) -> "Trimesh":
    """The closed surface at level 0 of [R, R, R] values that span [-bound, bound]³."""
    from skimage import measure
    from trimesh import Trimesh

    inside = values < 0
    if not inside.any():
        return Trimesh(np.empty((0, 3)), np.empty((0, 3), np.int64), process=False)
    spacing = 2 * bound / (len(values) - 1)
    occupied = [np.flatnonzero(inside.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1))]
    box = [slice(max(0, index[0] - 1), index[-1] + 2) for index in occupied]
    volume = np.pad(values[tuple(box)], 1, mode="edge")
    # A value of zero would put several vertices on one node, and readers that merge them would open the mesh.
    tiny = np.abs(volume) < 1e-3 * spacing
    volume[tiny] = np.where(volume[tiny] < 0, -1e-3, 1e-3) * spacing
    for axis in range(3):  # Where the shape leaves the cube, it is capped a hundredth of a cell outside.
        ends = np.moveaxis(volume, axis, 0)[:: volume.shape[axis] - 1]
        ends[:] = 99 * np.abs(ends)
    vertices, faces, _, _ = measure.marching_cubes(volume, 0.0)
    corner = np.array([part.start - 1 for part in box])
    return Trimesh((vertices + corner) * spacing - bound, faces, process=False)


def _any_corner(flags: np.ndarray) -> np.ndarray:
    """[n + 1]³ flags of nodes to [n]³ flags of cells."""
    flags = flags[1:] | flags[:-1]
    flags = flags[:, 1:] | flags[:, :-1]
    return flags[:, :, 1:] | flags[:, :, :-1]


def _halve(values: np.ndarray, change: float, trusted: float) -> np.ndarray:
    """[n + 1]³ values to [2n + 1]³. A new node gets the least distance that it can have, or 0 if its sign is open.

    `change` is the most that the field changes between two nodes of the finer grid.
    """
    finer = np.empty((2 * len(values) - 1,) * 3, np.float32)
    clipped = values.clip(-trusted, trusted)
    extremes: dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]] = {(): (clipped, clipped)}
    for axis in range(3):  # The lowest and highest end of each edge, then corner of each face, then of each cell.
        ends = [(slice(None),) * axis + (part,) for part in (slice(1, None), slice(None, -1))]
        for axes, (low, high) in list(extremes.items()):
            extremes[*axes, axis] = np.minimum(low[ends[0]], low[ends[1]]), np.maximum(high[ends[0]], high[ends[1]])
    for axes, (low, high) in extremes.items():
        reach = change * math.sqrt(len(axes))
        inside = np.minimum(low + reach, 0)
        outside = np.maximum(high - reach, 0)
        nodes = tuple(slice(int(axis in axes), None, 2) for axis in range(3))
        finer[nodes] = (inside + outside) * ((low < 0) == (high < 0)) if axes else values
    return finer
