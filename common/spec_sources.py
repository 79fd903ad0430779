"""Where a command's spec comes from: a bundled name, a file, a run or a checkpoint."""

import argparse
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from common import checkpoints
from common.arguments import Legacy, bundled_names
from common.changes import OPERATIONAL_KEYS
from common.errors import UserError, some
from common.locations import own_checkpoint
from common.spec import MAX_SPEC_BYTES, Spec, make_spec, read_settings


def find_source(args: argparse.Namespace, bundled: Path) -> Path:
    """A spec file, or the folder of a checkpoint."""
    names = bundled_names(bundled)
    if args.spec in names and not Path(args.spec).is_file():
        return bundled / f"{args.spec}.yaml"
    if args.spec:
        if not (file := Path(args.spec).expanduser()).is_file():
            raise UserError(f"--spec {args.spec}: no such file, and the bundled specs are {', '.join(names)}.")
        return file
    if args.run_was_named and (args.run / "spec.json").is_file():
        return args.run / "spec.json"
    if checkpoint := own_checkpoint(args.resume) or (args.run_was_named and own_checkpoint(args.run)):
        return checkpoint
    if args.resume and not args.resume.isdecimal() and args.resume not in ("latest", "best"):
        raise UserError(f"--resume {args.resume}: no checkpoint with a spec there. Check the path, or give --spec.")
    choice = f"a file, or {', '.join(names)}"
    if args.run_was_named:
        raise UserError(f"--run {args.run}: no run there. Check the path, or give --spec to begin one: {choice}.")
    raise UserError(f"Give --spec ({choice}), or --run with the folder of an existing run.")


def read_source(spec_type: type[Spec], source: Path, overrides: list[str], legacy: Legacy | None = None) -> Spec:
    """The checked spec of what `find_source` gave."""
    if source.is_dir():
        state = checkpoints.read_state(source, spec_type.upgraded)
        settings = state["spec"]
        if "shared" in state:  # A stranger's model has no say in how this machine runs, such as who gets the curves.
            settings = {key: x for key, x in settings.items() if key not in OPERATIONAL_KEYS}
    elif provenance(source, "recipe") or (source.name == "spec.json" and source.with_name("state.json").is_file()):
        settings = spec_type.upgraded(read_settings(source))
    else:
        return make_spec(spec_type, (legacy and legacy.read_spec(source)) or read_settings(source), overrides, source)
    # A script wrote these, so a key that is unknown here is no misspelling.
    if unknown := [key for key in settings if key not in spec_type.model_fields]:
        maker = f", {recipe}.py" if (recipe := recipe_of(source)) else ""
        raise UserError(
            f"{source} has keys that this script lacks ({some(unknown, 3)}). Use the script that made it{maker}."
        )
    return make_spec(spec_type, settings, overrides, source)


def latest_settings(checkpoint: Path | None, spec_type: type[Spec]) -> dict[str, Any]:
    """Those of a checkpoint, or of the one before it if that is damaged."""
    if checkpoint:
        older = checkpoints.CheckpointFolder(checkpoint.parent)
        for folder in [checkpoint, *map(older.path, reversed(older.steps()))]:
            with suppress(UserError):
                return checkpoints.read_state(folder, spec_type.upgraded)["spec"]
    return {}


def recipe_of(source: Path) -> str | None:
    """The name of the script that stored a spec or a checkpoint, if that is on record."""
    if not source.is_dir():
        return provenance(source, "recipe")
    with suppress(UserError, LookupError):
        return checkpoints.read_state(source)["shared"]["recipe"]
    return provenance(source.absolute().parent.parent / "spec.json", "recipe")


def provenance(spec_file: Path, key: str) -> Any:
    """What a run's `spec.json` notes of its origin; None for any other file."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        if spec_file.suffix == ".json" and spec_file.stat().st_size <= MAX_SPEC_BYTES:
            return json.loads(spec_file.read_bytes())["provenance"][key]
    return None
