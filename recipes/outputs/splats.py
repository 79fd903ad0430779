"""The PLY file of Gaussian splats that the paper's code writes and other viewers open, out and in."""

import re
from pathlib import Path

import numpy as np
import torch

from common.checkpoints import Checkpoint
from common.console import log
from common.errors import UserError, reading, require_at_most, some
from common.files import atomic
from common.ownership import protect
from recipes.io.meshes import read_whole
from recipes.io.ply import read_elements
from recipes.models.radiance.rendering import Scene
from recipes.models.splats.formulas import FLAT, Gaussians
from recipes.models.splats.model import MAX_SPLATS
from recipes.models.splats.plain import arms

NUM_HARMONICS = (0, 9, 24, 45)


@torch.no_grad()
def for_browser(splats: Gaussians, scene: Scene) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """[N, 3] centres in the cameras' frame, [N, 3, 3] covariances, [N, 3] colours and [N, 1] opacities."""
    splats = Gaussians(*(x.detach().cpu() for x in splats))
    axes, colors = arms(splats), (0.5 + FLAT * splats.colors.T).clamp(0, 1)
    centers = splats.positions.T.numpy() + np.array(scene.origin, np.float64)
    return centers, (axes @ axes.mT).numpy(), colors.numpy(), splats.opacities.T.sigmoid().numpy()


def _columns(num_harmonics: int) -> dict[str, list[str]]:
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
    count, degree = splats.positions.shape[1], len(splats.harmonics) // 3
    harmonics = torch.nn.functional.pad(splats.harmonics.unflatten(0, (3, degree)), (0, 0, 0, 15 - degree))
    whole = splats._replace(
        positions=torch.cat([splats.positions, torch.zeros_like(splats.positions)]),
        harmonics=harmonics.flatten(0, 1),
        rotations=torch.nn.functional.normalize(splats.rotations, dim=0),
    )
    columns = _columns(45) | {"positions": ["x", "y", "z", "nx", "ny", "nz"]}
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


def read_splats(path: Path) -> Checkpoint:
    """As a checkpoint at step 0. Degrees of the harmonics that are zero throughout are dropped."""
    with reading(path, "a PLY file of Gaussian splats"):
        protect([path])
        content = read_whole(path, MAX_SPLATS)
        found = read_elements(content)["vertex"]
        require_at_most(count := len(np.asarray(found["x"])), MAX_SPLATS, "splats")
        if (num_harmonics := sum(name.startswith("f_rest_") for name in found)) not in NUM_HARMONICS:
            raise ValueError(f"it has {num_harmonics} f_rest properties, and not 0, 9, 24 or 45")
        columns = _columns(num_harmonics)
        if missing := [name for names in columns.values() for name in names if name not in found]:
            raise UserError(f"{path} has no {some(missing)}, so it is a mesh or a cloud. Give a file of splats.")
        weights = {
            key: torch.from_numpy(np.array([found[name] for name in names], np.float32).reshape(-1, count))
            for key, names in columns.items()
        }
        comment = re.search(rb"comment origin and bounds((?: \S+){5})", content[: content.index(b"end_header")])
        numbers = [float(x) for x in comment[1].split()] if comment else [0.0] * 3
        camera = re.search(rb"comment a camera stood at((?: \S+){3})", content[: content.index(b"end_header")])
        landmark = [float(x) for x in camera[1].split()] if camera else None
        weights["opacities"] = weights["opacities"].clamp(-30, 30)  # Tools that keep 8 bits write infinities.
        weights["scales"] = weights["scales"].clamp(min=-30)
        sound = torch.stack([x.isfinite().all(dim=0) for x in weights.values()]).all(dim=0)
        if not (sound.any() and np.isfinite(numbers).all()):
            raise ValueError("it has no splat with finite values")
    if not sound.all():
        log.info(f"{path}: {int((~sound).sum()):,} splats have values that are not finite, and are left out.")
        weights = {key: x[:, sound] for key, x in weights.items()}
    harmonics = weights["harmonics"].unflatten(0, (3, num_harmonics // 3))
    used = next(k // 3 for k in NUM_HARMONICS if not harmonics[:, k // 3 :].any())
    weights |= {"harmonics": harmonics[:, :used].flatten(0, 1), "pull": torch.zeros(int(sound.sum()))}
    clock = {"step": 0, "epochs_done": 0, "items_done": 0}
    state = {"step": 0, "clock": clock, "spec": {"model": "splats"}, "origin": numbers[:3], "aided": True}
    state["landmark"] = landmark
    middle = weights["positions"].median(dim=1, keepdim=True).values
    size = (weights["positions"] - middle).norm(dim=0).median().item() or 1.0
    state["extent"] = {"center": (middle[:, 0].numpy() + np.array(numbers[:3])).tolist(), "half_side": 2 * size}
    return Checkpoint(weights, {}, state | ({"bounds": numbers[3:]} if comment else {}), path)
