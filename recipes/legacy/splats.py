"""The PLY file of 3D Gaussian splatting as a checkpoint. Its other files hold nothing that training needs."""

import argparse
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.checkpoints import Checkpoint
from common.console import log
from common.errors import UserError, reading, require_at_most, some
from common.ownership import protect
from common.spec import read_settings
from recipes.io.meshes import read_whole
from recipes.io.ply import read_elements
from recipes.legacy.releases import without_other_models
from recipes.models.splats.model import MAX_SPLATS
from recipes.outputs.splats import ply_columns

NUM_HARMONICS = (0, 9, 24, 45)


def read_checkpoint(path: Path) -> Checkpoint:
    """As a checkpoint at step 0. Degrees of the harmonics that are zero throughout are dropped."""
    if path.suffix.lower() != ".ply":
        raise UserError(f"{path} is neither a checkpoint of this recipe nor a PLY file of splats. Check the path.")
    with reading(path, "a PLY file of Gaussian splats"):
        protect([path])
        content = read_whole(path, MAX_SPLATS)
        found = read_elements(content)["vertex"]
        require_at_most(count := len(np.asarray(found["x"])), MAX_SPLATS, "splats")
        if (num_harmonics := sum(name.startswith("f_rest_") for name in found)) not in NUM_HARMONICS:
            raise ValueError(f"it has {num_harmonics} f_rest properties, and not 0, 9, 24 or 45")
        columns = ply_columns(num_harmonics)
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
    state = {"step": 0, "clock": clock, "spec": {}, "origin": numbers[:3]}
    state["landmark"] = landmark
    middle = weights["positions"].median(dim=1, keepdim=True).values
    size = (weights["positions"] - middle).norm(dim=0).median().item() or 1.0
    state["extent"] = {"center": (middle[:, 0].numpy() + np.array(numbers[:3])).tolist(), "half_side": 2 * size}
    return Checkpoint(weights, {}, state | ({"bounds": numbers[3:]} if comment else {}), path)


def add_flags(parser: argparse.ArgumentParser) -> None:
    """None of the original's flags is taken."""


def translate_flags(args: argparse.Namespace) -> None:
    """A file of splats needs no spec."""
    resumed = Path(args.resume or "")
    if resumed.suffix.lower() == ".ply" and not (args.spec or (args.run and (args.run / "spec.json").exists())):
        args.spec = "fast"
        args.run = args.run or Path("runs", args.recipe, resumed.name.split(".")[0] or "resumed")


def read_spec(path: Path) -> dict[str, Any] | None:
    """A spec that says `model: splats`, and may have the radiance fields' keys too. None for any other."""
    settings = read_settings(path)
    return without_other_models(settings) if settings.get("model") == "splats" else None
