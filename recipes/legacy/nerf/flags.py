"""The originals' command lines, and naming an original's checkpoint where a spec or run is expected."""

import argparse
import json
from pathlib import Path
from typing import Any, get_origin

from common.checkpoints import CheckpointFolder
from common.console import log
from common.errors import UserError, some
from common.locations import run_folder
from common.redirect import command
from common.spec import flatten
from recipes.legacy.nerf.checkpoints import checkpoint_file, checkpoints_in
from recipes.legacy.nerf.options import FovNerf, NerfPytorch, locate
from recipes.legacy.nerf.specs import NO_EFFECT, SUFFIXES, checked, read_entries

FIELDS = NerfPytorch.model_fields | FovNerf.model_fields


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "flags of nerf-pytorch and FoV-NeRF",
        "Any option of their configs is a flag too, such as --N_rand or --trainset.",
    )
    group.add_argument("-c", "--config", metavar="FILE|NAME", help="their config; their own run of it is taken up")
    group.add_argument("-p", "--ckpt", metavar="PATH", help="the same as --resume")
    group.add_argument("-e", "--expname", dest="old_expname", metavar="NAME", help="the run's name")
    for name, field in FIELDS.items():
        form: dict[str, Any] = {"action": argparse.BooleanOptionalAction} if field.annotation is bool else {}
        form |= {"nargs": "*"} if get_origin(field.annotation) is list else {}
        if name != "expname":
            spellings = dict.fromkeys([f"--{name}"] + [f"--{name.replace('_', '-')}"] * (field.annotation is not bool))
            group.add_argument(*spellings, dest=f"old_{name}", help=argparse.SUPPRESS, **form)
    for name in NO_EFFECT[1:]:
        group.add_argument(f"--{name}", dest=f"old_{name}", help=argparse.SUPPRESS)


def translate_flags(args: argparse.Namespace) -> None:
    given = {name: value for name in (*FIELDS, *NO_EFFECT[1:]) if (value := getattr(args, f"old_{name}")) is not None}
    args.resume = args.resume or args.ckpt
    if args.config and not args.ckpt:
        args.spec = args.config if Path(args.config).is_file() else locate(f"configs/{args.config}.ini", Path())
        if not Path(args.spec).is_file():
            raise UserError(f"--config {args.config}: no such file, and no {args.spec}.")
    resumed = Path(args.resume or "").expanduser()
    has_a_spec = args.spec or (args.run and (args.run / "spec.json").exists())
    if args.resume and not has_a_spec and (resumed.suffix.lower() == ".tar" or checkpoints_in(resumed)):
        args.spec = str(checkpoint_file(resumed))
        args.run = args.run or Path("runs", args.recipe, _name_after(Path(args.spec).resolve().parent))
    if resumed.suffix.lower() == ".ply" and args.spec != "splats":
        raise UserError(f"{resumed} is for the recipe splats. Run: {command('splats', args.words)}")
    if not (given or args.config):
        return

    config = Path(args.spec).expanduser() if args.spec else None
    if config and config.suffix.lower() in SUFFIXES:
        kind, entries = read_entries(config)
    elif has_a_spec:
        raise UserError(
            f"--{next(iter(given), 'config')} is for the originals' configs. With ours, use --spec and --set."
        )
    else:
        kind = FovNerf if {"model", "trainset"} & given.keys() else NerfPytorch
        entries = {}
        args.spec = "paper"
    if unused := [f"--{name}" for name in given if name not in kind.model_fields]:
        log.warning(f"{some(unused, 20)}: no effect.")
    beside = config.parent if config else Path()
    options = checked(kind, entries | given, config or "the flags")
    before = flatten(checked(kind, entries, config).settings(beside)) if config else {}
    changed = {key: x for key, x in flatten(options.settings(beside)).items() if key not in before or before[key] != x}
    args.set[:0] = [f"{key}={x if isinstance(x, str) else json.dumps(x)}" for key, x in changed.items()]
    args.run = args.run or (Path("runs", args.recipe, Path(options.expname).name) if options.expname else None)
    if isinstance(options, FovNerf) and options.trainset and not args.run:
        data = Path(options.trainset).resolve()
        args.run = Path("runs", args.recipe, _name_after(data.parent / "_nets" / data.stem / Path(args.spec).stem))
    if isinstance(options, NerfPytorch) and options.render_only and args.command == "train":
        args.command = "evaluate" if options.render_test else "predict"
    if isinstance(options, NerfPytorch) and not (args.resume or options.no_reload):
        _take_up(args, Path(locate(options.ft_path or f"{options.basedir}/{options.expname}", beside)), options)


def _name_after(folder: Path) -> str:
    """FoV-NeRF's run is <scene>/_nets/<data set>/<config>, and the last two are often the same for every scene."""
    return (
        "-".join([folder.parts[-4], *folder.parts[-2:]]).lstrip("/")
        if folder.parts[-3:-2] == ("_nets",)
        else folder.name
    )


def _take_up(args: argparse.Namespace, theirs: Path, options: NerfPytorch) -> None:
    """nerf-pytorch continues from what it finds, and so do we until there is a checkpoint of our own."""
    if (options.ft_path or checkpoints_in(theirs)) and not CheckpointFolder(run_folder(args) / "checkpoints").steps():
        args.resume = str(theirs)
        log.info(f"Taking up the original's run {theirs}.")
