"""The PLY file of Gaussian splats that the paper's code writes and other viewers open."""

from pathlib import Path

import numpy as np
import torch

from common.console import log
from common.files import atomic
from recipes.models.radiance.rendering import Scene
from recipes.models.splats.formulas import FLAT, Gaussians
from recipes.models.splats.plain import arms


@torch.no_grad()
def for_browser(splats: Gaussians, origin: list[float]) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """[N, 3] centres with `origin` added, [N, 3, 3] covariances, [N, 3] colours and [N, 1] opacities."""
    splats = Gaussians(*(x.detach().cpu() for x in splats))
    axes = arms(splats)
    colors = (0.5 + FLAT * splats.colors.T).clamp(0, 1)
    centers = splats.positions.T.numpy() + np.array(origin, np.float64)
    return centers, (axes @ axes.mT).numpy(), colors.numpy(), splats.opacities.T.sigmoid().numpy()


def ply_columns(num_harmonics: int) -> dict[str, list[str]]:
    """The names in the file of each of `Gaussians`, in the usual order."""
    return {
        "positions": ["x", "y", "z"],
        "colors": [f"f_dc_{k}" for k in range(3)],
        "harmonics": [f"f_rest_{k}" for k in range(num_harmonics)],
        "opacities": ["opacity"],
        "scales": [f"scale_{k}" for k in range(3)],
        "rotations": [f"rot_{k}" for k in range(4)],
    }


def write_splats(path: Path, splats: Gaussians, scene: Scene) -> None:
    """With all three degrees of harmonics and with normals, both filled up with zeros, since some readers need them."""
    count = splats.positions.shape[1]
    degree = len(splats.harmonics) // 3
    harmonics = torch.nn.functional.pad(splats.harmonics.unflatten(0, (3, degree)), (0, 0, 0, 15 - degree))
    whole = splats._replace(
        positions=torch.cat([splats.positions, torch.zeros_like(splats.positions)]),
        harmonics=harmonics.flatten(0, 1),
        rotations=torch.nn.functional.normalize(splats.rotations, dim=0),
    )
    columns = ply_columns(45) | {"positions": ["x", "y", "z", "nx", "ny", "nz"]}
    # Inria's viewer takes the count from the third line, so the comments come last.
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {count}"]
    header += [f"property float {name}" for names in columns.values() for name in names]
    header += [f"comment origin and bounds {' '.join(str(x) for x in (*scene.origin, scene.near, scene.far))}"]
    header += [f"comment a camera stood at {x} {y} {z}" for x, y, z in list(scene.landmarks.values())[:1]]
    with atomic(path) as file:
        file.write("\n".join([*header, "end_header\n"]).encode())
        file.write(torch.cat([getattr(whole, key).detach().cpu() for key in columns]).T.numpy().astype("<f4").tobytes())
    if any(scene.origin):
        log.info(f"The positions in {path} count from {scene.origin}, as they would not fit float32 otherwise.")
