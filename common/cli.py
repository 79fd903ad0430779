"""The command line that all recipes share."""

import argparse
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from common import checkpoints
from common.arguments import COMMANDS, Legacy, new_parser, read_arguments
from common.console import logging_to_terminal
from common.errors import FailedChecks, OverLimit, UserError
from common.locations import fetched, local, own_checkpoint, run_folder
from common.memory import ran_out_of_memory
from common.source import Source
from common.spec import Spec
from common.spec_sources import find_source, latest_settings, provenance, read_source
from common.stopping import Interrupted, Stop, lost_a_process
from common.workers import end_with_parent


@contextmanager
def command_line() -> Iterator[None]:
    """Show messages on the terminal, and end on a foreseeable failure with one message and no traceback."""
    stop = Stop()
    report = threading.excepthook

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

    A recipe's own `commands` may take --input and --output. `--sweep` and `format=hub` need nothing else of a recipe,
    so they are handed to `common.sweep` and `common.hub`, and end the program as --help does.
    """
    parser = new_parser(spec_type, script, usage, bundled, legacy, commands)
    fetched.cache_clear()
    args = read_arguments(parser, sys.argv[1:] if argv is None else argv, spec_type, legacy)
    args.source = Source.of(Path(script))
    if args.swept_by:
        end_with_parent(args.swept_by)
    elif args.sweep:
        from common.sweep.runs import Sweep

        def parse_member(words: Sequence[str]) -> tuple[argparse.Namespace, Spec]:
            member = read_arguments(parser, words, spec_type, legacy)
            member.run_is_default = args.run_is_default
            return member, _spec(member, spec_type, bundled, legacy, commands)

        args.run = run_folder(args)
        sys.exit(Sweep(args, args.words, script, parse_member).run(can_prepare="prepare" in commands))
    spec = _spec(args, spec_type, bundled, legacy, commands)
    if args.prepare_in:
        args.command = "prepare"
        args.run = args.prepare_in
    if args.command == "export" and spec.format == "hub":
        from common.hub.export import export

        export(args, spec, Path(script))
        sys.exit(0)
    return args, spec


def open_run(spec_type: type[Spec], location: str | Path) -> tuple[Spec, checkpoints.Checkpoint]:
    """Outside a command, as in a notebook: the checkpoint that a path names, or a run's latest, and its spec."""
    fetched.cache_clear()
    path = local(location)
    checkpoint = checkpoints.CheckpointFolder(path / "checkpoints", spec_type.upgraded).latest()
    if checkpoint is None:
        if (folder := own_checkpoint(path)) is None:
            raise UserError(f"{path}: no checkpoint there. Give a run's folder, or one in its `checkpoints`.")
        checkpoint = checkpoints.read(folder, spec_type.upgraded)
    try:
        return read_source(spec_type, checkpoint.path, []), checkpoint
    except UserError:
        from common.redirect import refuse_anothers_model

        refuse_anothers_model(checkpoint.path)
        raise


def _spec(
    args: argparse.Namespace, spec_type: type[Spec], bundled: Path, legacy: Legacy | None, commands: Sequence[str]
) -> Spec:
    """It also fills in `run` and `spec_file`."""
    args.run = run_folder(args)
    try:
        source = find_source(args, bundled)
        spec = read_source(spec_type, source, args.set, legacy)
    except UserError as error:
        if not (str(error).startswith("--set") or isinstance(error.__context__, OverLimit | RecursionError)):
            from common.redirect import refuse_anothers_spec

            refuse_anothers_spec(args, error)
        raise
    args.spec_file = str(source.resolve()) if args.spec and source.parent != bundled else None
    # Two spec files of one name would otherwise share a default folder, and one would continue the other.
    other = provenance(args.run / "spec.json", "spec_file")
    if args.spec_file and args.run_is_default and other not in (None, args.spec_file) and Path(other).is_file():
        raise UserError(f"{args.run} holds a run of {other}, not of {args.spec_file}. Choose a folder with --run.")
    if args.command not in commands and spec.format != "hub":
        raise UserError(f"{args.recipe} has no original to export for. To share its model, add --set format=hub.")

    checkpoint = own_checkpoint(args.resume) or own_checkpoint(args.run)
    stored = latest_settings(checkpoint, spec_type)
    if checkpoint and stored.keys() - spec_type.model_fields.keys():
        from common.redirect import refuse_anothers_run

        refuse_anothers_run(args, checkpoint, spec_type)
    return spec.model_copy(update={key: stored.get(key) for key in spec.lasting_keys if getattr(spec, key) is None})
