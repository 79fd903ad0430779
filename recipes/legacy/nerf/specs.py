"""Reading the originals' options from a config file, or from a checkpoint."""

import configparser
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from pydantic import ValidationError

from common.console import log
from common.errors import UserError, reading, some
from common.spec import MAX_SPEC_BYTES
from recipes.io.text import text_of
from recipes.legacy import pickles
from recipes.legacy.nerf.options import FovNerf, NerfPytorch

SUFFIXES = (".txt", ".ini", ".tar")
NO_EFFECT = ("config", "chunk", "netchunk", "i_print", "i_img", "i_video", "render_factor", "shape")
"""Options of nerf-pytorch that have no counterpart here."""
PATHS = [
    (stand_in, f"{module}.{name}")
    for module in ("pathlib", "pathlib._local")
    for stand_in, name in ((PurePosixPath, "PosixPath"), (PureWindowsPath, "WindowsPath"))
]
"""FoV-NeRF pickles the path of its data. A pure path cannot touch a file."""


def read_spec(path: Path) -> dict[str, Any] | None:
    """Our settings for an original's config or checkpoint; None if the file is neither."""
    if path.suffix.lower() not in SUFFIXES:
        return None
    kind, entries = read_entries(path)
    options = checked(kind, entries, path)
    if unused := [key for key in entries if key not in kind.model_fields and key != "config"]:
        log.warning(f"{path}: {some(unused, 20)} {'have' if unused[1:] else 'has'} no effect.")
    if isinstance(options, FovNerf) and "loss" in entries and options.usable_losses != options.loss:
        log.warning(f"{path}: this model has no coarse colour, so CoarseColor_L2 is left out.")
    if isinstance(options, NerfPytorch) and options.dataset_type == "llff" and options.spherify and not options.no_ndc:
        log.info(f"{path}: spherify switches NDC off here. For weights that learnt with both, set nerf.ndc=true.")
    return options.settings(path.parent)


def read_entries(path: Path) -> tuple[type[FovNerf | NerfPytorch], dict[str, Any]]:
    """Whose options a file has, and those that it states, unchecked."""
    if path.suffix.lower() == ".tar":
        with reading(path, "a checkpoint of FoV-NeRF or nerf-pytorch"):
            if entries := entries_of(pickles.load(path, PATHS)):
                return FovNerf, entries
        for name in ("args.txt", "config.txt"):
            if path.with_name(name).is_file():
                return read_entries(path.with_name(name))
        raise UserError(f"{path} holds no settings, and no args.txt or config.txt is beside it. Give --spec as well.")
    with reading(path, "a config of FoV-NeRF or nerf-pytorch", MAX_SPEC_BYTES):
        parser = configparser.ConfigParser(inline_comment_prefixes=("#", ";"), interpolation=None, allow_no_value=True)
        lines = map(str.strip, text_of(path.read_bytes()).splitlines())
        parser.read_file(["[options]", *lines], path.name)
    texts = {key.lstrip("-").replace("-", "_"): text for part in parser.values() for key, text in part.items()}
    kind = FovNerf if path.suffix.lower() == ".ini" or "model" in texts else NerfPytorch
    spelling = {name.lower(): name for name in kind.model_fields}
    if not texts.keys() & spelling.keys():
        raise UserError(f"{path} has no option of FoV-NeRF or nerf-pytorch. Our own specs end in .yaml or .json.")
    return kind, {spelling.get(key, key): _value(text) for key, text in texts.items() if text != "None"}


def entries_of(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The options in a checkpoint of FoV-NeRF. Those of nerf-pytorch have none."""
    args = checkpoint.get("args")
    return {"model": args["model"], **args["model_args"], **args.get("trainer_args", {})} if args else {}


def checked(kind: type[FovNerf | NerfPytorch], entries: dict[str, Any], source: object) -> FovNerf | NerfPytorch:
    try:
        return kind.model_validate(entries)
    except ValidationError as error:
        problem = error.errors()[0]
        found = "" if problem["type"] == "missing" else f" is {problem['input']!r}"
        raise UserError(f"{source}: {problem['loc'][0]}{found}: {problem['msg']}.") from None


def _value(text: str | None) -> Any:
    if text is None:
        return True
    text = text.strip("'\"")
    if text.startswith("[") and text.endswith("]"):
        return [item.strip().strip("'\"") for item in text[1:-1].split(",") if item.strip()]
    return text
