"""The flags that all recipes share."""

import argparse
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from common.errors import UserError
from common.spec import Spec, describe

COMMANDS = ("train", "prepare", "evaluate", "predict", "export")


class Legacy(Protocol):
    """What a recipe's `legacy` module offers, so that an original's flags and config files are understood."""

    def add_flags(self, parser: argparse.ArgumentParser) -> None: ...

    def translate_flags(self, args: argparse.Namespace) -> None:
        """Express the original's flags as `spec`, `resume` and `set`."""

    def read_spec(self, path: Path) -> dict[str, Any] | None:
        """An original's config under our keys; None if the file is not one."""


def bundled_names(bundled: Path) -> list[str]:
    return sorted(path.stem for path in bundled.glob("*.yaml"))


def new_parser(
    spec_type: type[Spec], script: str, usage: str | None, bundled: Path, legacy: Legacy | None, commands: Sequence[str]
) -> argparse.ArgumentParser:
    names = bundled_names(bundled)
    choices = list(dict.fromkeys([*commands, "export"]))
    parser = argparse.ArgumentParser(
        description=usage,
        epilog=f"spec keys, with their defaults:\n{describe(spec_type)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", nargs="?", choices=choices, default="train", help="default: train")
    parser.add_argument("--spec", metavar="FILE|NAME", help=f"our YAML or JSON, an original's, or {', '.join(names)}")
    parser.add_argument("--run", type=Path, metavar="DIR", help="default: runs/<recipe>/<spec name>")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change a spec key")
    parser.add_argument(
        "--resume", metavar="latest|best|N|PATH", help="the checkpoint to use, or hf://owner/name; default: latest"
    )
    parser.add_argument(
        "--input", type=Path, nargs="+", action="extend", default=[], metavar="PATH", help="files, or folders of them"
    )
    parser.add_argument("--output", type=Path, metavar="PATH", help="where prepare, predict or export writes")
    parser.add_argument("--overwrite", action="store_true", help="replace others' files, instead of moving them aside")
    parser.add_argument(
        "--sweep", action="append", metavar="KEY=A,B,…", help="do it for every combination, each in a folder in --run"
    )
    if "view" in commands:
        parser.add_argument("--port", type=int, default=8080, help="view: on 127.0.0.1; a free one if it is taken")
    parser.add_argument("--swept-by", type=int, help=argparse.SUPPRESS)  # A sweep gives these to its runs.
    parser.add_argument("--prepare-in", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--stop-after", type=int, help=argparse.SUPPRESS)  # For common.check.
    parser.set_defaults(recipe=Path(script).stem, launch=launch_words(script))
    if legacy:
        legacy.add_flags(parser)
    return parser


def read_arguments(
    parser: argparse.ArgumentParser, words: Sequence[str], spec_type: type[Spec], legacy: Legacy | None
) -> argparse.Namespace:
    args = parser.parse_args(words)
    args.words = list(words)
    args.set = list(args.set)  # Copies, as these may be the parser's own defaults.
    args.input = list(args.input)
    takes_input = args.command == "predict" or (args.command == "evaluate" and spec_type.scores_others)
    if args.input and not takes_input and args.command in (*COMMANDS, "view"):
        raise UserError(f"--input is for predict, not for {args.command}. Training data is given by --set data=DIR.")
    if args.output and args.command in ("train", "evaluate"):
        raise UserError(f"--output is for prepare, predict and export; {args.command} writes into --run.")
    if args.command == "export" and not args.output:
        raise UserError("export needs --output, the place to write to.")
    if args.command == "view" and args.sweep:
        raise UserError("view shows one run. Drop --sweep, and name that run's folder with --run.")
    if args.command == "view" and not 0 <= args.port < 1 << 16:
        raise UserError(f"--port is {args.port}. Give a number up to 65535, or 0 for any free port.")
    if legacy:
        legacy.translate_flags(args)
    if (count := os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1")) != "1":  # The launcher's flag.
        args.set.insert(0, f"gradient_accumulation_steps={count}")
    args.run_was_named = args.run is not None
    args.run_is_default = not args.run_was_named  # A sweep names its runs' folders, inside a default one or not.
    return args


def launch_words(script: str) -> list[str]:
    """How to start a script from here: as a module, if this program was started as one of the same package."""
    python = Path(sys.executable)
    on_the_path = Path(shutil.which("python") or "").parent == python.parent
    started = getattr(sys.modules["__main__"], "__spec__", None)
    path = Path(script).absolute()
    if started and started.origin and Path(started.origin).parent == path.parent:
        program = ["-m", f"{started.parent}.{path.stem}".lstrip(".")]
    else:
        program = [_from_here(path)]
    return ["python" if on_the_path else _from_here(python), *program]


def _from_here(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
