"""The originals' YAML configs under our keys. Their programs have no flags."""

import argparse
from pathlib import Path
from typing import Any

from common.checkpoints import CheckpointFolder
from common.console import log
from common.errors import UserError, reading, some
from common.locations import run_folder
from common.spec import read_settings
from recipes.legacy.sceneflow.checkpoints import LATEST, SIZES, checkpoint_file, read_checkpoint

DATASETS = {"flyingthings3dsubset": "flyingthings", **{name: name for name in ("kitti", "gtasf", "waymo", "lyft")}}
NETWORK = {
    "scales_filter_map": "levels",
    "use_leaky": "leaky",
    "last_relu": "last_activation",
    "bcn_use_bias": "slice_bias",
    "bcn_use_norm": "normalize",
    "init": "init",
    "gain": "gain",
}
SHAKE = {"degree_range": "angle", "shift_range": "shift", "jitter_sigma": "jitter", "jitter_clip": "jitter_clip"}
USED = {
    *NETWORK,
    *(
        "arch",
        "dim",
        "resume",
        "evaluate",
        "dataset",
        "val_dataset",
        "data_root",
        "full",
        "remove_ground",
        "num_points",
    ),
    *("data_process", "aug_together", "aug_pc2", "batch_size", "epochs", "reset_lr", "custom_lr", "lrs"),
    *("lr_switch_epochs", "lr", "lr_decay_rate", "lr_decay_epochs", "lr_clip"),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)


def translate_flags(args: argparse.Namespace) -> None:
    """A config's `evaluate` and `resume` act as our command and `--resume`. A checkpoint serves as its own spec."""
    resumed = Path(args.resume or "").expanduser()
    has_a_spec = args.spec or (args.run and (args.run / "spec.json").exists())
    if args.resume and not has_a_spec and (resumed.suffix.lower() in (".tar", ".pth") or (resumed / LATEST).exists()):
        args.spec = str(checkpoint_file(resumed))
        args.run = args.run or Path(
            "runs", args.recipe, "-".join(Path(args.spec).resolve().parts[-2:]).split(".pth")[0].lstrip("/")
        )
    elif args.spec and (config := _config(Path(args.spec).expanduser())):
        args.command = "evaluate" if config.get("evaluate") and args.command == "train" else args.command
        if config.get("resume") and not (args.resume or CheckpointFolder(run_folder(args) / "checkpoints").steps()):
            args.resume = str(config["resume"])
            if not Path(args.resume).exists():
                anew = ", or give --resume latest to start a new run" * (args.command in ("train", "prepare"))
                advice = f"Name it with --resume{anew}."
                raise UserError(f"{args.spec} resumes from {args.resume}: no such checkpoint. {advice}")


def read_spec(path: Path) -> dict[str, Any] | None:
    """Our settings for an original's config or checkpoint; None if the file is neither."""
    if path.suffix.lower() in (".tar", ".pth"):
        log.info(f"{path} gets the scales_filter_map of the published configs. For another, give its config as --spec.")
        return read_checkpoint(path).state["spec"] | {"max_depth": 35}
    if not (config := _config(path)):
        return None
    if unused := [key for key in config if key not in USED]:
        log.warning(f"{path}: {some(unused, 20)} {'have' if unused[1:] else 'has'} no effect.")
    with reading(path, "a config of HPLFlowNet"):
        return _settings(config)


def _config(path: Path) -> dict[str, Any] | None:
    is_yaml = path.suffix.lower() in (".yaml", ".yml") and path.is_file()
    return config if is_yaml and "arch" in (config := read_settings(path)) else None


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    if config["arch"] not in SIZES or config.get("dim", 3) != 3:
        raise ValueError(f"arch must be {' or '.join(SIZES)}, and dim must be 3")
    dataset, val_dataset = (_dataset(config.get(key)) for key in ("dataset", "val_dataset"))
    process = config.get("data_process") or {}
    points = config.get("num_points", 8192)
    is_dca = "val_dataset" in config
    settings: dict[str, Any] = {
        "data": config.get("data_root"),
        "dataset": (val_dataset or dataset) if config.get("evaluate") else dataset,
        "val_dataset": None if config.get("evaluate") or val_dataset == dataset else val_dataset,
        "datasets": {
            "flyingthings_stride": 1 if config.get("full") else 4,
            "kitti_reversed": is_dca,
            "kitti_ground": not config.get("remove_ground", True),
            "waymo_share": 0.5,
        },
        "network": {
            "size": SIZES[config["arch"]],
            **{ours: config[key] for key, ours in NETWORK.items() if key in config},
        },
        "points": points if points > 0 else None,
        "same_rows": not process.get("NO_CORR", True),
        "max_depth": max(0, process.get("DEPTH_THRESHOLD", 0)) or None,
        "lr": _schedule(config),
        "checkpoint_every": "1 epochs",
        "snapshot_every": "5 epochs" if is_dca else "10 epochs",
        "eval_every": "3 epochs" if is_dca else "1 epochs",
        **{key: config[key] for key in ("batch_size", "epochs", "reset_lr") if key in config},
    }
    if dataset in ("flyingthings", "kitti"):  # The LiDAR sets are not augmented, whatever the config says.
        together, target = (config.get(key) or {} for key in ("aug_together", "aug_pc2"))
        shakes = [{ours: group.get(key, 0) for key, ours in SHAKE.items()} for group in (together, target)]
        scale = [together.get(key, 1) for key in ("scale_low", "scale_high")]
        settings["augment"] = {"together": shakes[0] | {"scale": scale}, "target": shakes[1]}
    return settings


def _dataset(name: str | None) -> str | None:
    if name is not None and name.lower() not in DATASETS:
        raise ValueError(f"the data set {name} is none of FlyingThings3DSubset, KITTI, gtasf, waymo and lyft")
    return name and DATASETS[name.lower()]


def _schedule(config: dict[str, Any]) -> dict[str, Any]:
    if config.get("custom_lr"):
        epochs, rates = (str(config.get(key, "")).strip("[]").split(",") for key in ("lr_switch_epochs", "lrs"))
        if len(epochs) != len(rates) or epochs[0].strip() != "0":
            raise ValueError("lr_switch_epochs must start at 0 and be as long as lrs")
        table = [(int(epoch), float(rate)) for epoch, rate in zip(epochs, rates, strict=True)]
        return {"kind": "table", "initial": table[0][1], "table": table[1:]}
    keys = {"lr": "initial", "lr_decay_rate": "factor", "lr_decay_epochs": "interval", "lr_clip": "final"}
    decay = {ours: config[key] for key, ours in keys.items() if key in config}
    return {"kind": "exponential", "stairs": True, "initial": 1e-4, "factor": 1.0, **decay}
