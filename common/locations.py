"""What `--run` and `--resume` name: a run's folder, a checkpoint, or a model on the Hub."""

import argparse
import re
from functools import cache
from pathlib import Path

from common import checkpoints
from common.spec import hub_address


def local(location: str | Path) -> Path:
    """The path itself, or the folder of the model that it names on the Hub."""
    return fetched(address) if (address := hub_address(location)) else Path(location).expanduser()


@cache
def fetched(address: str) -> Path:
    """Cached, so that a command takes its spec and its weights from the same revision."""
    from common.hub.download import fetch

    return fetch(address)


def resume_key(resume: str) -> str:
    """A value of `--resume` as a checkpoint remembers it, the same from any working directory."""
    if resume == "best" or resume.isdecimal():
        return resume
    return hub_address(resume) or str(Path(resume).expanduser().resolve())


def own_checkpoint(location: str | Path | None) -> Path | None:
    """The folder of the checkpoint that a path names: itself, one of its files, or its run."""
    if location is None or (isinstance(location, str) and (location.isdecimal() or location in ("latest", "best"))):
        return None
    path = local(location)
    saved = checkpoints.CheckpointFolder(path / "checkpoints")
    folders = [path.parent if path.is_file() else path, *map(saved.path, reversed(saved.steps()))]
    return next((folder for folder in folders if (folder / "state.json").is_file()), None)


def run_folder(args: argparse.Namespace) -> Path:
    """`--run`, or else a folder named after the spec, or after its folder if the spec has a stock name."""
    if args.run:
        return args.run.expanduser()
    if not args.spec and args.resume and (address := hub_address(args.resume)):
        return Path("runs", args.recipe, re.sub(r"[^\w.@-]", "-", address.removeprefix("hf://")) + "-resumed")
    if not args.spec and (resumed := own_checkpoint(args.resume)):
        parts = resumed.resolve().parts
        name = parts[-2 - parts[::-1].index("checkpoints")] if "checkpoints" in parts[-3:] else parts[-1]
        return Path("runs", args.recipe, f"{name}-resumed")
    spec = Path(args.spec or "resumed")
    stock_name = spec.stem.lower() in ("spec", "specs", "config")
    return Path("runs", args.recipe, spec.resolve().parent.name if stock_name else spec.stem)
