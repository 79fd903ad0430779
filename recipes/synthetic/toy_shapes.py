"""Generated shapes for demos and tests: mushrooms that differ in cap, stem and lean."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from common import draws
from recipes.io.ply import write_ply
from recipes.models.meshing import extract_mesh


def write_toy_shapes(folder: Path, count: int) -> None:
    """Write those of the first `count` meshes that are not there yet."""
    for index in range(count):
        if not (path := folder / f"mushroom-{index:03}.ply").exists():
            mesh = extract_mesh(partial(_mushroom, draws.generator("mushroom", index).random(5)), resolution=40)
            write_ply(path, mesh.vertices, mesh.faces)


def _mushroom(traits: np.ndarray, points: Tensor) -> Tensor:
    """Roughly the signed distance of [N, 3] points from a mushroom with five traits in [0, 1]."""
    cap_radius, cap_height, stem_radius, stem_length, lean = (
        np.array([0.35, 0.2, 0.1, 0.6, -0.35]) + traits * np.array([0.4, 0.3, 0.12, 0.5, 0.7])
    ).tolist()
    x, y, z = points.unbind(dim=1)
    z = z - 0.35  # From the underside of the cap.
    dome = torch.stack([x / cap_radius, y / cap_radius, z / cap_height]).norm(dim=0) - 1
    cap = torch.maximum(dome * min(cap_radius, cap_height), -z)
    along = z.clamp(-stem_length, 0)
    stem = torch.stack([x - lean * along**2, y, z - along]).norm(dim=0) - stem_radius * (1 - 0.3 * along)
    return -torch.logaddexp(-40 * cap, -40 * stem) / 40  # A union with a rounded seam.
