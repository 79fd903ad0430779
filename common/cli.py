"""The command line that all recipes share."""

import argparse
import json
import os
import re
import shutil
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from common import checkpoints
from common.changes import OPERATIONAL_KEYS
from common.console import logging_to_terminal
from common.errors import FailedChecks, UserError, some
from common.hub.download import fetch, local
from common.hub.export import export
from common.memory import ran_out_of_memory
from common.source import Source
from common.spec import Spec, describe, hub_address, make_spec, read_settings
from common.stopping import Interrupted, Stop, lost_a_process
from common.sweep.runs import Sweep
from common.workers import end_with_parent

COMMANDS = ("train", "prepare", "evaluate", "predict", "export")


class Legacy(Protocol):
    """What a recipe's `legacy` module offers, so that an original's flags and config files are understood."""

    def add_flags(self, parser: argparse.ArgumentParser) -> None: ...

    def translate_flags(self, args: argparse.Namespace) -> None:
        """Express the original's flags as `spec`, `resume` and `set`."""

    def read_spec(self, path: Path) -> dict[str, Any] | None:
        """An original's config under our keys; None if the file is not one."""


@contextmanager
def command_line() -> Iterator[None]:
    """Show messages on the terminal, and end on a foreseeable failure with one message and no traceback."""
    stop, report = Stop(), threading.excepthook

    def report_once(failure: threading.ExceptHookArgs) -> None:
        """TensorBoard's thread passes a full disk on to the main one, which then says so."""
        if not (issubclass(failure.exc_type, OSError) and type(failure.thread).__module__.startswith("tensorboard.")):
            report(failure)

    threading.excepthook = report_once
    try:
        # Outside the training loop there is nothing to save, so a signal ends the command at once.
        with logging_to_terminal(is_main=os.environ.get("RANK", "0") == "0"), stop.listening(), stop.at_once():
            yield
    except (UserError, OSError) as error:
        if isinstance(error, OSError):
            error = UserError(f"{error.filename or 'System'}: {error.strerror or error}. Mend that and run again.")
        sys.stderr.write(f"error: {error}\n")  # In one piece, since other processes may be writing too.
        sys.exit(2)
    except FailedChecks:
        sys.exit(3)
    except Interrupted as stop:
        sys.exit(128 + stop.signum if stop.signum else 0)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (RuntimeError, MemoryError, OverflowError) as error:
        if lost_a_process(error):
            waited = re.search("timed out|timeout", str(error), re.IGNORECASE)
            how = "has not answered in step_timeout_minutes" if waited else "has ended"
            sys.exit(f"error: another process {how}. Its own message, if any, says why. The same command continues.")
        if isinstance(error, OverflowError) or "overflow" in str(error).lower():
            print(f"error: a number is too large ({str(error).splitlines()[0]}). Check the spec.", file=sys.stderr)
            sys.exit(2)
        if ran_out_of_memory(error):
            sys.exit("error: out of memory outside a training step. Use a smaller model, resolution or data.")
        raise
    finally:
        threading.excepthook = report


def parse(
    spec_type: type[Spec],
    script: str,
    usage: str | None,
    bundled: Path,
    legacy: Legacy | None = None,
    argv: Sequence[str] | None = None,
    commands: Sequence[str] = COMMANDS,
) -> tuple[argparse.Namespace, Spec]:
    """The arguments, with `run` filled in, and the checked spec. `bundled` is the folder of named specs.

    A recipe's own `commands` may take --input and --output. A sweep, and the export of a model to share, are the same
    for every recipe: they are done here, and end the program as --help does.
    """
    parser, words = _parser(spec_type, script, usage, bundled, legacy, commands), list(argv or sys.argv[1:])
    fetch.cache_clear()
    args = _arguments(parser, argv, spec_type, legacy)
    args.source = Source.of(Path(script))
    run_was_named = args.run is not None

    def read(words: Sequence[str]) -> tuple[argparse.Namespace, Spec]:
        member = _arguments(parser, words, spec_type, legacy)
        spec = _spec(member, spec_type, bundled, legacy, commands)
        if member.spec_file and not run_was_named:
            _refuse_anothers_run(member)
        return member, spec

    if args.swept_by:
        end_with_parent(args.swept_by)
    elif args.sweep:
        args.run = run_folder(args)
        sys.exit(Sweep(args, words, script, read).run(can_prepare="prepare" in commands))
    spec = _spec(args, spec_type, bundled, legacy, commands)
    if args.prepare_in:
        args.command, args.run = "prepare", args.prepare_in
    if args.command == "export" and spec.format == "hub":
        export(args, spec, Path(script))
        sys.exit(0)
    return args, spec


def _bundled_names(bundled: Path) -> list[str]:
    return sorted(path.stem for path in bundled.glob("*.yaml"))


def _parser(
    spec_type: type[Spec], script: str, usage: str | None, bundled: Path, legacy: Legacy | None, commands: Sequence[str]
) -> argparse.ArgumentParser:
    names, choices = _bundled_names(bundled), list(dict.fromkeys([*commands, "export"]))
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
    parser.set_defaults(recipe=Path(script).stem, launch=_launch(script))
    if legacy:
        legacy.add_flags(parser)
    return parser


def _arguments(
    parser: argparse.ArgumentParser, words: Sequence[str] | None, spec_type: type[Spec], legacy: Legacy | None
) -> argparse.Namespace:
    args = parser.parse_args(words)
    args.set, args.input = list(args.set), list(args.input)  # These may be the parser's own defaults.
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
    return args


def _spec(
    args: argparse.Namespace, spec_type: type[Spec], bundled: Path, legacy: Legacy | None, commands: Sequence[str]
) -> Spec:
    """It also fills in `run` and `spec_file`."""
    names = _bundled_names(bundled)
    choice = f"a file, or {', '.join(names)}"
    run_was_named, resumed = args.run is not None, _own_checkpoint(args.resume)
    args.run = run_folder(args)
    if args.spec in names and not Path(args.spec).is_file():
        source = bundled / f"{args.spec}.yaml"
    elif args.spec:
        source = Path(args.spec).expanduser()
        if not source.is_file():
            raise UserError(f"--spec {args.spec}: no such file, and the bundled specs are {', '.join(names)}.")
    elif run_was_named and (args.run / "spec.json").is_file():
        source = args.run / "spec.json"
    elif checkpoint := resumed or (run_was_named and _own_checkpoint(args.run)):
        source = checkpoint
    elif args.resume and not args.resume.isdecimal() and args.resume not in ("latest", "best"):
        raise UserError(f"--resume {args.resume}: no checkpoint with a spec there. Check the path, or give --spec.")
    elif run_was_named:
        raise UserError(f"--run {args.run}: no run there. Check the path, or give --spec to begin one: {choice}.")
    else:
        raise UserError(f"Give --spec ({choice}), or --run with the folder of an existing run.")
    args.spec_file = str(source.resolve()) if args.spec and source.parent != bundled else None
    if args.spec_file and not run_was_named:
        _refuse_anothers_run(args)

    if source.is_dir():
        spec = _stored_spec(spec_type, checkpoints.read_state(source), args.set, source)
    else:
        settings = (legacy and legacy.read_spec(source)) or read_settings(source)
        if _provenance(source, "recipe") or _is_of_a_shared_model(source):
            settings = spec_type.upgraded(settings)
        if (recipe := _provenance(source, "recipe")) and recipe != args.recipe:
            spec = _foreign_spec(spec_type, settings, args.set, f"{source}, of the recipe {recipe!r}")
        else:
            spec = make_spec(spec_type, settings, args.set, source)
    if args.command not in commands and spec.format != "hub":
        raise UserError(f"{args.recipe} has no original to export for. To share its model, add --set format=hub.")
    if unset := [key for key in spec.lasting_keys if getattr(spec, key) is None]:
        began = _settings_of(resumed or _own_checkpoint(args.run), spec_type)
        spec = spec.model_copy(update={key: began.get(key) for key in unset})
    return spec


def _settings_of(checkpoint: Path | None, spec_type: type[Spec]) -> dict[str, Any]:
    """The spec of a checkpoint, or of the one before it if that is damaged."""
    older = checkpoints.CheckpointFolder(checkpoint.parent) if checkpoint else None
    for folder in [checkpoint, *map(older.path, reversed(older.steps()))] if checkpoint and older else []:
        with suppress(UserError):
            return spec_type.upgraded(checkpoints.read_state(folder)["spec"])
    return {}


def _is_of_a_shared_model(spec_file: Path) -> bool:
    return spec_file.name == "spec.json" and spec_file.with_name("state.json").is_file()


def _stored_spec(spec_type: type[Spec], state: dict[str, Any], overrides: list[str], path: Path) -> Spec:
    """A stranger's model has no say in how this machine runs, such as which trackers get the curves."""
    settings = spec_type.upgraded(state["spec"])
    if "shared" not in state:
        return _foreign_spec(spec_type, settings, overrides, path)
    settings = {key: x for key, x in settings.items() if key not in OPERATIONAL_KEYS}
    source = f"{path}, a model of the recipe {state['shared'].get('recipe')!r}"
    return _foreign_spec(spec_type, settings, overrides, source)


def _foreign_spec(spec_type: type[Spec], settings: dict[str, Any], overrides: list[str], source: object) -> Spec:
    """For settings that a script wrote, and perhaps not this one: an unknown key in them is no misspelling."""
    try:
        return make_spec(spec_type, settings, overrides, source)
    except UserError:
        if unknown := [key for key in settings if key not in spec_type.model_fields]:
            problem = f"it has keys that this script lacks ({some(unknown, 3)})"
            raise UserError(f"{source}: {problem}. Use the script that made it.") from None
        raise


def _provenance(spec_file: Path, key: str) -> Any:
    """What a run's `spec.json` notes of its origin; None for any other file."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return json.loads(spec_file.read_bytes())["provenance"][key] if spec_file.suffix == ".json" else None
    return None


def _launch(script: str) -> list[str]:
    """How to start this script again from here."""
    module, path = getattr(sys.modules["__main__"], "__spec__", None), Path(script).absolute()
    python = Path(sys.executable)
    on_the_path = Path(shutil.which("python") or "").parent == python.parent
    program = ["-m", module.name] if module and module.origin == script else [_from_here(path)]
    return ["python" if on_the_path else _from_here(python), *program]


def _from_here(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _own_checkpoint(location: str | Path | None) -> Path | None:
    """The folder of the checkpoint that a path names: itself, one of its files, or its run."""
    if location is None or (isinstance(location, str) and (location.isdecimal() or location in ("latest", "best"))):
        return None
    path = local(location)
    saved = checkpoints.CheckpointFolder(path / "checkpoints")
    folders = [path.parent if path.is_file() else path, *map(saved.path, reversed(saved.steps()))]
    return next((folder for folder in folders if (folder / "state.json").is_file()), None)


def open_run(spec_type: type[Spec], location: str | Path) -> tuple[Spec, checkpoints.Checkpoint]:
    """Outside a command, as in a notebook: the checkpoint that a path names, or a run's latest, and its spec."""
    fetch.cache_clear()
    path = local(location)
    checkpoint = checkpoints.CheckpointFolder(path / "checkpoints").latest()
    if checkpoint is None:
        if (folder := _own_checkpoint(path)) is None:
            raise UserError(f"{path}: no checkpoint there. Give a run's folder, or one in its `checkpoints`.")
        checkpoint = checkpoints.read(folder)
    return _stored_spec(spec_type, checkpoint.state, [], checkpoint.path), checkpoint


def run_folder(args: argparse.Namespace) -> Path:
    """`--run`, or else a folder named after the spec, or after its folder if the spec has a stock name."""
    if args.run:
        return args.run.expanduser()
    if not args.spec and args.resume and (address := hub_address(args.resume)):
        return Path("runs", args.recipe, re.sub(r"[^\w.@-]", "-", address.removeprefix("hf://")) + "-resumed")
    if not args.spec and (resumed := _own_checkpoint(args.resume)):
        parts = resumed.resolve().parts
        name = parts[-2 - parts[::-1].index("checkpoints")] if "checkpoints" in parts[-3:] else parts[-1]
        return Path("runs", args.recipe, f"{name}-resumed")
    spec = Path(args.spec or "resumed")
    stock_name = spec.stem.lower() in ("spec", "specs", "config")
    return Path("runs", args.recipe, spec.resolve().parent.name if stock_name else spec.stem)


def _refuse_anothers_run(args: argparse.Namespace) -> None:
    """Two spec files of one name would otherwise share a default folder, and one would continue the other."""
    other = _provenance(args.run / "spec.json", "spec_file")
    if other and other != args.spec_file and Path(other).is_file():
        raise UserError(f"{args.run} holds a run of {other}, not of {args.spec_file}. Choose a folder with --run.")
