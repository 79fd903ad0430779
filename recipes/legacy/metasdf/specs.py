"""Neither original has a config file, so a checkpoint serves as its own spec."""

import re
from pathlib import Path
from typing import Any

from common.errors import UserError, reading
from recipes.legacy import releases
from recipes.legacy.metasdf.saved import SUFFIXES, Saved

RUN_NAME = re.compile(r"iPC(?P<points>\d+)_dist.*_v(?P<voxels>\d+)_m.*?(_batched_maml_(?P<epochs>\d+))?")
FS_SDF: dict[str, Any] = {
    "epochs": 100,
    "batch_size": 8,
    "true_frame": True,
    "scan": {"method": "original"},
    "checkpoint_every": "1 epochs",
    "eval_every": "1 epochs",
}
METASDF = {
    "epochs": 3000,
    "true_frame": True,
    "context": "dense",
    "scan": {"method": "original"},
    "lr": {"kind": "step", "initial": 5e-4, "interval": 350, "factor": 0.5},
    "max_grad_value": 0.5,
    "checkpoint_every": "1 epochs",
    "snapshot_every": "100 epochs",
}
METASDF_SIZES = {
    "relu": {"batch_size": 32, "queries": 24_000, "points": 12_000, "max_points": 50_000},
    "pe": {"batch_size": 28, "queries": 8000, "points": 4000, "max_points": 50_000},
}


def read_spec(path: Path) -> dict[str, Any] | None:
    """Our settings for the model in an original's checkpoint; None if the file is not one."""
    if path.suffix.lower() not in SUFFIXES:
        return None
    with reading(path, "a checkpoint of FS-SDF, IF-Net or MetaSDF"):
        saved = Saved.read(path)
        settings: dict[str, Any] = saved.settings()
    if saved.encoder_kind == "none":
        return METASDF | METASDF_SIZES[settings["decoder"]["kind"]] | settings

    if saved.known:
        return FS_SDF | releases.metasdf_settings(settings)
    settings = FS_SDF | settings
    if name := run_name_of(path):
        settings["points"] = int(name["points"])
        settings["encoder"]["voxels"] = int(name["voxels"])
        settings["epochs"] = int(name["epochs"] or settings["epochs"])
    settings["encoder"]["norm"] = "batch" if settings["encoder"].get("voxels", 32) >= 32 else "fixed"
    return settings


def run_name_of(path: Path) -> re.Match[str] | None:
    """FS-SDF names a run's folder for its sizes."""
    return next(filter(None, (RUN_NAME.fullmatch(folder.name) for folder in path.resolve().parents[:2])), None)


def require_sizes(path: Path, overrides: list[str]) -> None:
    """An encoder's weights fit any grid, and give a wrong shape on all but the one that they learnt with."""
    if path.suffix.lower() not in SUFFIXES or run_name_of(path):
        return
    with reading(path, "a checkpoint of FS-SDF, IF-Net or MetaSDF"):
        saved = Saved.read(path)
    given = {override.partition("=")[0].strip() for override in overrides}
    if saved.encoder_kind != "none" and not saved.known and (missing := sorted({"encoder.voxels", "points"} - given)):
        raise UserError(
            f"Neither {path} nor the name of its folder says what it was trained on. Give {' and '.join(missing)} "
            "with --set, or FS-SDF's -res and -pc_samples."
        )
