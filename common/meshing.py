"""From a signed distance field to a closed mesh, asking the field only about places near its surface."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from trimesh import Trimesh

Field = Callable[[Tensor], Tensor]
"""[N, 3] points to [N] signed distances, negative inside."""

MAX_RESOLUTION = 1024
COARSEST_CELLS = 32
MAX_SLOPE = 1.5
"""How much steeper than a true distance a field may be without a separate thin part being missed."""


def extract_mesh(
    field: Field, resolution: int, bound: float = 1.0, trusted: float = math.inf, device: torch.device | str = "cpu"
) -> "Trimesh":
    """Marching cubes at level 0 on `resolution`³ nodes spanning [-bound, bound]³, ends included.

    The mesh is closed, also where the shape leaves the cube, and faces outward. It is empty if nothing is inside.
    `trusted` is the distance beyond which the field's values mean only "farther than this".
    """
    return marching_cubes(sample_grid(field, resolution, bound, trusted, device), bound)


def sample_grid(field: Field, resolution: int, bound: float, trusted: float, device: torch.device | str) -> np.ndarray:
    """[R, R, R] values, exact at the corners of every cell that the surface crosses and right in sign elsewhere.

    A cell is halved while the surface may lie in it: while its corners differ in sign, or one of them is nearer
    to the surface than the cell's centre is to it. That test finds parts thinner than a cell. Last, the surface is
    followed wherever it has left the refined cells, so a steeper field cannot make holes.
    """
    spacing = 2 * bound / (resolution - 1)
    stride = 2 ** max(0, round(math.log2((resolution - 1) / COARSEST_CELLS)))
    size = math.ceil((resolution - 1) / stride) + 1
    values, known = np.ones((size,) * 3, np.float32), np.zeros((size,) * 3, bool)
    chunk = 4096 if torch.device(device).type == "cpu" else 1 << 18

    def evaluate(nodes: np.ndarray) -> np.ndarray:
        """Fill in these flat indices of the current grid, and return those whose sign was not as presumed."""
        presumed = values.flat[nodes]
        for start in range(0, len(nodes), chunk):
            part = nodes[start : start + chunk]
            points = np.stack(np.unravel_index(part, values.shape), axis=1) * (stride * spacing) - bound
            with torch.no_grad():
                values.flat[part] = field(torch.from_numpy(points).float().to(device)).float().cpu().numpy()
        known.flat[nodes] = True
        return nodes[(values.flat[nodes] < 0) != (presumed < 0)]

    surprises = evaluate(np.arange(values.size))
    while stride > 1:
        reach = MAX_SLOPE * stride * spacing * math.sqrt(3) / 2
        near = _any_corner(np.minimum(np.abs(values), trusted) <= reach)
        wanted = _nodes_of_halves(near | (_any_corner(values < 0) & _any_corner(values >= 0)))
        parents = np.arange(len(wanted)) // 2
        values = values.take(parents, 0).take(parents, 1).take(parents, 2)
        known, coarse_known = np.zeros_like(wanted), known
        known[::2, ::2, ::2] = coarse_known
        stride //= 2
        surprises = evaluate(np.flatnonzero(wanted & ~known))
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
    volume = np.pad(values[tuple(box)], 1, constant_values=bound)
    # A value of zero would put several vertices on one node, and readers that merge them would open the mesh.
    tiny = np.abs(volume) < 1e-3 * spacing
    volume[tiny] = np.where(volume[tiny] < 0, -1e-3, 1e-3) * spacing
    vertices, faces, _, _ = measure.marching_cubes(volume, 0.0)
    corner = np.array([part.start - 1 for part in box])
    return Trimesh((vertices + corner) * spacing - bound, faces, process=False)


def _any_corner(flags: np.ndarray) -> np.ndarray:
    """[n + 1]³ flags of nodes to [n]³ flags of cells."""
    flags = flags[1:] | flags[:-1]
    flags = flags[:, 1:] | flags[:, :-1]
    return flags[:, :, 1:] | flags[:, :, :-1]


def _nodes_of_halves(cells: np.ndarray) -> np.ndarray:
    """[n]³ flags of cells to [2n + 1]³ flags of the nodes that they have once halved."""
    return _any_corner(np.pad(cells.repeat(2, 0).repeat(2, 1).repeat(2, 2), 1))
