"""FS-SDF's flags, and naming an original's checkpoint where a spec or run is expected."""

import argparse
from pathlib import Path
from typing import Any

from common.checkpoints import CheckpointFolder
from common.console import log
from common.errors import UserError, some
from common.locations import run_folder
from recipes.data.splits import read_list
from recipes.legacy.metasdf.saved import SUFFIXES, checkpoint_file, epochs_in
from recipes.legacy.metasdf.specs import require_sizes

EXPERIMENTS = Path("if-net/experiments")
FLAGS: dict[str, tuple[Any, str | None]] = {
    "res": (32, "encoder.voxels"),
    "pc_samples": (300, "points"),
    "batch_size": (8, "batch_size"),
    "inner_steps": (5, "inner.steps"),
    "fast_lr": (1e-4, "inner.lr"),
    "lr": (1e-4, "lr"),
    "data_path": ("if-net/shapenet/", "data"),
    "category": ("", "category"),
    "epochs": (100, "epochs"),
    "add_epochs": (0, None),
    "std_noise": (0.0, None),
    "pretrained_model": ("ShapeNetPoints_sdf_sep_", None),
    "checkpoint": (73, None),
    "exp": ("", None),
    "save_path": ("", None),
    "split_file": ("", None),
    "n_workers": (8, None),
}
"""Each flag's default in the original, and the key that it sets if that is all it does."""
SWITCHES = ("p_enc", "p_dec", "freeze", "noisy", "resume")


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("flags of FS-SDF", "Without --spec, those left out have their original defaults.")
    for name, (default, key) in FLAGS.items():
        spellings = ("-c", "--category") if name == "category" else (f"-{name}",)
        group.add_argument(*spellings, dest=f"fs_{name}", type=type(default), metavar="X", help=key)
    for name in SWITCHES:
        group.add_argument(f"-{name}", dest=f"fs_{name}", action="store_true", default=None)
    group.add_argument("--local_rank", help=argparse.SUPPRESS)


def translate_flags(args: argparse.Namespace) -> None:
    given = {name: value for name in (*FLAGS, *SWITCHES) if (value := getattr(args, f"fs_{name}")) is not None}
    flags = {name: default for name, (default, _) in FLAGS.items()} | given
    if "exp" in given:
        _resume_experiment(args, given["exp"], given.get("checkpoint"))
    has_a_spec = args.spec or (args.run and (args.run / "spec.json").exists())
    as_the_original = False
    if not has_a_spec and _resumes_theirs(args):
        _take_spec_from_checkpoint(args)
        as_the_original = True
    elif not has_a_spec and given and not _resumes_ours(args) and _take_spec_from_flags(args, flags):
        given = {key: value for key, value in flags.items() if value != ""}
        as_the_original = True
    if args.fs_checkpoint is not None and "exp" not in given and args.command != "train":
        args.resume = _checkpoint_of_epoch(args, args.fs_checkpoint)
    if as_the_original and "batch_size" in given:
        args.set.insert(0, f"inner.divisor={given['batch_size']}")
    args.set[:0] = _settings(given, flags, args.command == "train")
    if args.spec:
        require_sizes(Path(args.spec).expanduser(), args.set)
    if "split_file" in given and args.command == "predict":
        args.input += _listed_clouds(Path(flags["data_path"]), given["split_file"])
    if "save_path" in given and args.command == "predict":
        args.output = args.output or Path(given["save_path"])


def _resume_experiment(args: argparse.Namespace, name: str, epoch: int | None) -> None:
    folder = next((path for path in (Path(name), EXPERIMENTS / name) if path.is_dir()), None)
    if folder is None or args.resume:
        raise UserError(f"-exp {name}: " + ("--resume is given too." if folder else "no such folder."))
    args.resume = str(checkpoint_file(folder, epoch))


def _resumes_theirs(args: argparse.Namespace) -> bool:
    path = Path(args.resume or "").expanduser()
    return bool(args.resume and (path.suffix.lower() in SUFFIXES or epochs_in(path) or (path / "latest.pth").exists()))


def _resumes_ours(args: argparse.Namespace) -> bool:
    path = Path(args.resume or "").expanduser()
    return bool(args.resume and (path.name.startswith("step-") or path.is_dir()))


def _take_spec_from_checkpoint(args: argparse.Namespace) -> None:
    file = checkpoint_file(Path(args.resume).expanduser()).resolve()
    args.spec = str(file)
    args.run = args.run or Path("runs", args.recipe, file.parents[file.parent.name == "checkpoints"].name)


def _take_spec_from_flags(args: argparse.Namespace, flags: dict[str, Any]) -> bool:
    """Its `train.py` names a run after the flags. False if that run is only to be used, with the spec it has."""
    name = _run_name(flags, f"{flags['pretrained_model']}_batched_maml_{flags['epochs']}")
    args.run = args.run or Path("runs", args.recipe, name)
    if args.command != "train" and (args.run / "spec.json").exists():
        return False
    _start_as_the_original(args, flags, EXPERIMENTS / name)
    return True


def _listed_clouds(data: Path, split_file: str) -> list[Path]:
    """Its `demo.py` cuts each name at the first dot. A folder that has the whole name comes first."""
    names = read_list(data / split_file, "a list of shapes, one on each line")
    return [data / (name if (data / name).is_dir() else name.split(".")[0]) / "pointcloud.npz" for name in names]


def _start_as_the_original(args: argparse.Namespace, flags: dict[str, Any], their_run: Path) -> None:
    """Its `train.py` has no first stage, and continues its run if that exists."""
    args.spec = "paper"
    args.set[:0] = ["pretrain=null"] + ([] if flags.get("freeze") else ["freeze_encoder=false"])
    if not args.resume and epochs_in(their_run) and not CheckpointFolder(args.run / "checkpoints").steps():
        args.resume = str(their_run)
        log.info(f"Taking up the original's run {their_run}.")


def _checkpoint_of_epoch(args: argparse.Namespace, epoch: int) -> str:
    if args.resume and epochs_in(Path(args.resume)):
        return str(checkpoint_file(Path(args.resume), epoch))
    ends = CheckpointFolder(run_folder(args) / "checkpoints").epoch_ends()
    if epoch not in ends:
        raise UserError(f"-checkpoint {epoch}: the run has none of that epoch. It has: {some(ends, 50) or 'none'}.")
    return str(ends[epoch])


def _settings(given: dict[str, Any], flags: dict[str, Any], training: bool) -> list[str]:
    settings = {key: given[name] for name, (_, key) in FLAGS.items() if key and name in given}
    if "add_epochs" in given:
        settings["epochs"] = flags["epochs"] + flags["add_epochs"]
    if "inner_steps" in given and not training:
        settings["adapt_steps"] = settings.pop("inner.steps")
    if "noisy" in given:
        settings["noise"] = flags["std_noise"]
    if "freeze" in given:
        settings["freeze_encoder"] = True
    if "p_enc" in given or "p_dec" in given:
        first_stage = checkpoint_file(EXPERIMENTS / _run_name(flags, flags["pretrained_model"]), flags["checkpoint"])
        settings |= {"encoder_from": first_stage} | ({"decoder_from": first_stage} if "p_dec" in given else {})
    return [f"{key}={value}" for key, value in settings.items()]


def _run_name(flags: dict[str, Any], model: str) -> str:
    return f"iPC{flags['pc_samples']}_dist-0.5_0.5_sigmas-0.1_0.01_v{flags['res']}_m{model}"
