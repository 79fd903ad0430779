"""A run's folder: its lock, spec, log and results, and the checkpoint that a command should use."""

import argparse
import json
import logging
import os
import platform
import shlex
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from fnmatch import fnmatch
from importlib.metadata import version
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import filelock
import numpy as np
from accelerate import Accelerator
from accelerate.utils import gather_object

from common import __version__, changes, checkpoints, draws, scoring
from common.checkpoints import Checkpoint, CheckpointFolder
from common.console import log, logging_to_file, progress
from common.devices import set_threads
from common.errors import FailedChecks, UserError, some
from common.files import write_bytes, write_json
from common.locations import local, resume_key
from common.memory import keep_freed_memory
from common.ownership import BOOKKEEPING, RECORDS, RECORDS_AWAY, OutputGuard, clear, foreign_entries
from common.report.page import Pictures, grouped, write_report
from common.source import sources_in
from common.spec import Spec, flatten, is_among
from common.tracking import check_trackers

Item = TypeVar("Item")

BOOKKEEPING_COMMANDS = ("train", "prepare", "evaluate")
"""Other commands leave the run's spec, results and report alone, and work on a run that is read-only."""
MADE_ONCE = "made-once"
TRIAL_STEPS = 100
"""A run of fewer steps only shows that training works. What it makes of its data is not judged."""
MODEL = "the model"
MAX_FAILURES_SHOWN = 20
MANY_ITEMS = 200
CHECKPOINT_SUFFIXES = (".safetensors", ".json", ".pth", ".tar")


class Run(Generic[Spec]):
    """Open with `with`. All processes must see the same folder; only the main one writes to it."""

    def __init__(
        self,
        args: argparse.Namespace,
        spec: Spec,
        accelerator: Accelerator,
        read_original: Callable[[Path], Checkpoint] | None = None,
    ) -> None:
        """`read_original` reads a checkpoint that is not one of ours."""
        self.args = args
        self.spec = spec
        self.accelerator = accelerator
        self.read_original = read_original
        self.folder: Path = args.run
        self.checkpoints = CheckpointFolder(self.folder / "checkpoints", spec.upgraded)
        self.is_main: bool = accelerator.is_main_process
        self.resume: str | None = None if args.resume == "latest" else args.resume
        self.resume = self.resume and resume_key(self.resume)
        self.went_back = False
        """Whether training starts from a checkpoint that `--resume` chose, rather than from its own latest."""
        self.changes: list[dict[str, Any]] = []
        """What the spec went through in training, and from which step each change held."""
        self.checkpoint_in_use: Checkpoint | None = None
        self.is_read_only = False
        self.failed: dict[str, str] = {}
        """By name, why a result cannot be used. The command then ends with status 3."""
        self._data_pictures: Mapping[str, np.ndarray] = {}
        self._cautions: list[str] = []
        self._scored_with: dict[str, Any] = {}
        self._scratch: Path | None = None
        self._open = ExitStack()
        accelerator.step_scheduler_with_optimizer = False  # Or a prepared scheduler takes a step for each process.

    def __enter__(self) -> Self:
        set_threads(self.spec.threads)
        keep_freed_memory()
        if self.args.command == "train":
            check_trackers(self.spec.log_with)
        with ExitStack() as opened:
            self.is_read_only = self.on_main(lambda: self._take_folder(opened))
            if not self.is_read_only:
                opened.enter_context(logging_to_file(self.folder / "train.log"))
            self.outputs = opened.enter_context(self._guard())
            if self._keeps_books and not (self.folder / "spec.json").exists():
                self.save_spec()
            self.accelerator.wait_for_everyone()
            self._open = opened.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, FailedChecks):
            self.failed = self.failed | error.causes
            error = None
        if isinstance(error, Exception):
            log.debug(f"Failed: {error}", exc_info=not isinstance(error, UserError))
        with self._open:
            if error is None:
                if self.args.command != "train" and self.checkpoint_in_use:
                    self.checkpoint_in_use.tell_of_unread_weights()
                self.failed = self.gather(self.failed)
                self._name_failures()
                # A process that ends right after a gather can abort, as gloo's threads still hold its tensors. The
                # launcher would then kill the main process while that writes the report.
                self.accelerator.wait_for_everyone()
                if self._scratch and self.is_main:
                    shutil.rmtree(self._scratch, ignore_errors=True)
        if error is None:
            if self.accelerator.num_processes > 1:
                # Prepared models hold the process group. Its threads can abort the exit if they outlive Python.
                self.accelerator.free_memory()
            self.accelerator.end_training()
            if self.failed:
                raise FailedChecks(self.failed)

    def _name_failures(self) -> None:
        for number, (name, cause) in enumerate(self.failed.items()):
            log.log(logging.ERROR if number < MAX_FAILURES_SHOWN else logging.DEBUG, f"{name}: {cause}")
        if len(self.failed) > MAX_FAILURES_SHOWN:
            log.error(f"{len(self.failed) - MAX_FAILURES_SHOWN} more, which are in the report and in train.log.")

    def reject_model(self, cause: str) -> None:
        """Before `finish`: the trained model cannot be used. Later commands on its checkpoint then say so too."""
        self.failed[MODEL] = cause

    @property
    def _keeps_books(self) -> bool:
        return self.args.command in BOOKKEEPING_COMMANDS and not self.spec.profile_steps

    def _take_folder(self, opened: ExitStack) -> bool:
        """Returns whether it is read-only."""
        if self.folder.is_file():
            raise UserError(f"--run {self.folder} is a file. Name a folder.")
        places = [path for path in (self.folder, self.folder / RECORDS, self.folder / "train.log") if path.exists()]
        self.is_read_only = not all(os.access(path, os.W_OK) for path in places)
        if self.is_read_only and (self.args.command in BOOKKEEPING_COMMANDS or not self.args.output):
            way = (
                f"--resume {self.folder} and another --run" if self.args.command in BOOKKEEPING_COMMANDS else "--output"
            )
            raise UserError(f"{self.folder} is read-only. Give {way}, to write somewhere else.")
        if not self.is_read_only:
            adopt(self.folder, self._keeps_books)
        if self.args.command in ("train", "prepare"):
            try:
                opened.enter_context(filelock.FileLock(self.folder / ".lock", timeout=0))
            except filelock.Timeout:
                raise UserError(f"{self.folder} is in use by another launch. Stop it, or change --run.") from None
        return self.is_read_only

    def _guard(self) -> OutputGuard:
        args = self.args
        records = self.folder / RECORDS
        if self.is_read_only:
            home = args.output.parent if args.output.suffix and not args.output.is_dir() else args.output
            records = home / RECORDS_AWAY
        data = dict.fromkeys(self.spec.paths(), self.spec.data_suffixes)
        with suppress(OSError, ValueError, LookupError, TypeError):  # What it was trained on, if `data` is now set.
            data[Path(json.loads((self.folder / "spec.json").read_bytes())["data"])] = self.spec.data_suffixes
        data |= {Path(x): CHECKPOINT_SUFFIXES for x in (args.spec_file, self.resume) if x}
        inputs = [*args.input, *(path for path in data if path.is_file())]
        guard = OutputGuard(
            self.folder, records, inputs, data, args.overwrite, self.accelerator.process_index, args.input
        )
        if args.output and args.command != "prepare":
            guard.check_output(args.output)
        return guard

    def save_spec(self) -> None:
        if self.is_main:
            notes = {
                "versions": versions(),
                "provenance": {"recipe": self.args.recipe, "spec_file": self.args.spec_file, "changes": self.changes},
            }
            write_json(self.folder / "spec.json", self.spec.model_dump(mode="json") | notes)

    def save_source(self, step: int) -> None:
        """Keep the code that takes the steps after this one, unless it is that which took those before."""
        source = self.args.source
        folder = self.folder / "source" / f"from-step-{step + 1}"
        if not any(x.digest == source.digest for x in sources_in(self.folder, step + 1)[-1:]):
            for file in folder.rglob("*.py"):
                clear(file)
            source.write(folder)

    def _edits_since(self, checkpoint: Checkpoint) -> list[str]:
        """The files whose code is not that which trained it. The log and the report tell of any other code."""
        sources = scoring.sources_of(checkpoint)
        now = self.args.source
        if "shared" in checkpoint.state or not sources:
            return []
        if edited := now.edits_since(sources[-1]):
            self._caution(f"The code has changed since it trained step {checkpoint.step}: {some(edited)}.")
        elif sources[-1].release != now.release:
            log.info(f"Step {checkpoint.step} was trained with another release of neural-3d-recipes.")
        return edited

    def _caution(self, message: str) -> None:
        if message not in self._cautions:
            self._cautions.append(message)
            log.info(message)

    def scratch(self) -> Path:
        """On all processes: a folder that the same command finds again after a stop. It goes when that succeeds."""
        if self._scratch is None:
            settings = {
                key: x for key, x in self.spec.model_dump(mode="json").items() if key not in changes.OPERATIONAL_KEYS
            }
            output = self.args.output and self.args.output.resolve()
            command = self.args.command, settings, output, self.args.source.digest
            self._scratch = self.outputs.records / "unfinished" / f"{draws.key(repr(command)):x}"
            if self.is_main:  # The same command, started twice, takes turns.
                self._open.enter_context(filelock.FileLock(self.outputs.records / f"{self._scratch.name[:1]}.lock"))
            self.accelerator.wait_for_everyone()
        return self._scratch

    def checkpoint(self) -> Checkpoint:
        """The checkpoint that `--resume` names, by default the latest."""
        if self.resume is None:
            checkpoint = self.checkpoints.latest()
            if checkpoint is None:
                raise UserError(f"{self.folder} has no usable checkpoint. Train first, or name one with --resume.")
        elif self.resume == "best":
            checkpoint = self.checkpoints.best()
        elif self.resume.isdecimal():
            checkpoint = self.checkpoints.at(int(self.resume))
        else:
            checkpoint = self.read(Path(self.resume))
        if self.args.command != "train":
            found = self._accept_changes(checkpoint, logging.DEBUG)
            self._edits_since(checkpoint)
            self.failed |= {MODEL: checkpoint.state["failed"]} if checkpoint.state.get("failed") else {}
            self.changes = checkpoint.state.get("changes", [])
            self._scored_with = {x["key"]: x["now"] for x in changes.history(checkpoint, found)[len(self.changes) :]}
        self.checkpoint_in_use = checkpoint
        return checkpoint

    def starting_point(self) -> Checkpoint | None:
        """Where training goes on from; None for a new run.

        `--resume` acts once. If the latest checkpoint came from this very command, that is continued instead, so
        that a requeued job does not go back again.
        """
        start = self.checkpoints.latest()
        if self.resume and not (start and self._is_from_this_command(start)):
            start = self.checkpoint()
            self.went_back = True
        if start:
            start.is_continued = start.path.resolve().is_relative_to(self.checkpoints.folder.resolve())
            changes.refuse_futile(start, self.spec, changes.check_fits(start, self.spec), self._edits_since(start))
            self.changes = changes.history(start, self._accept_changes(start, logging.INFO))
        self.checkpoint_in_use = start
        return start

    def lineage(self, start: Checkpoint | None) -> list[Checkpoint]:
        """Where training takes its weights from: `start`, or for a new run what keys such as `init_from` name."""
        named = (getattr(self.spec, key, None) for key in self.spec.start_keys)
        return [start] if start else [self.read(path) for path in named if isinstance(path, Path)]

    def past(self) -> list[Checkpoint]:
        """The checkpoint in use, if there is one, for work that needs its split but not its weights."""
        return [self.checkpoint()] if self.resume or self.checkpoints.steps() else []

    def read(self, path: Path) -> Checkpoint:
        """A checkpoint of ours, the latest of a run of ours, a shared model here or on the Hub, or an original's."""
        if not (path := local(path)).exists():
            raise UserError(f"{path}: no such checkpoint. Give a checkpoint's path or a run's folder.")
        if path.suffix == ".safetensors" or path.name == "state.json":
            path = path.parent
        if any((path / name).exists() for name in ("state.json", "model.safetensors")):
            return checkpoints.read(path, self.spec.upgraded)
        if latest := CheckpointFolder(path / "checkpoints", self.spec.upgraded).latest():
            return latest
        if self.read_original is None:
            raise UserError(f"{path} is not a checkpoint of this recipe. Give a checkpoint's path or a run's folder.")
        return self.read_original(path)

    def made_once(self, name: str, make: Callable[[Path], None]) -> Path:
        """A folder in the run, made by the main process if it is not there. `make` must write it atomically."""
        if self.is_main and not (self.folder / name).exists():
            write_bytes(self.folder / RECORDS / MADE_ONCE / Path(name).parts[0], b"")  # A sweep must not share it.
            make(self.folder / name)
        self.accelerator.wait_for_everyone()
        return self.folder / name

    def on_main(self, work: Callable[[], Item]) -> Item:
        """On all processes: the main one does the work, and all get its result, or its `UserError`."""
        outcome: Item | UserError | None = None
        try:
            outcome = work() if self.is_main else None
        except UserError as error:
            outcome = error
        result = gather_object([outcome])[0]
        if isinstance(result, UserError):
            raise result
        return result

    def map(self, work: Callable[[str], Item], names: Sequence[str], title: str = "") -> dict[str, Item]:
        """On all processes: each does its share, and all get every result, in order. A `title` shows progress."""
        own = self.share(names)
        results = {}
        with progress(title, len(own), show=self.is_main and bool(title) and len(own) > MANY_ITEMS) as advance:
            for name in own:
                results[name] = work(name)
                advance()
        results = self.gather(results)
        return {name: results[name] for name in names}

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """This process's items. Each goes to one process, and none is repeated to even them out."""
        return items[self.accelerator.process_index :: self.accelerator.num_processes]

    def gather(self, results: dict[str, Item]) -> dict[str, Item]:
        """The results of all processes, sorted by name."""
        return dict(sorted(gather_object(list(results.items())), key=lambda pair: pair[0]))

    def show_data(self, pictures: Mapping[str, np.ndarray], cautions: Sequence[str] = ()) -> None:
        """Put pictures of the data in every report from now on. `cautions` about it head those."""
        self._data_pictures = pictures
        for caution in cautions:
            self._caution(caution)

    def write_report(self, results: dict[str, Any], pictures: Pictures, last_step: int | None = None) -> None:
        if self.is_main:
            recipe = self.args.recipe
            settings = self.spec.model_dump(mode="json")
            told = self.changes, self._data_pictures, self._cautions
            write_report(self.folder, recipe, settings, results | {"failed": self.failed}, pictures, last_step, *told)

    def finish(
        self,
        step: int,
        metrics: dict[str, float],
        items: dict[str, dict[str, float]],
        pictures: Pictures,
        written: dict[str, Path] | None = None,
        then: Sequence[object] = (),
        held_out: bool = True,
    ) -> None:
        """Write `results.json` and the report. Show the scores, what else is `written`, and what to try `then`.

        Scores that are not known to be `held_out` are marked as such everywhere.
        """
        if not self.is_main:
            return
        held_out = held_out and not self._was_chosen_on(items)
        if MODEL in self.failed and self.args.command == "train" and step in self.checkpoints.steps():
            self.checkpoints.update_state(step, failed=self.failed[MODEL])
        results: dict[str, Any] = {"step": step, "metrics": metrics, "items": items}
        results |= {} if held_out else {"held_out": False}
        results |= {"failed": self.failed} if self.failed else {}
        if self.args.command == "evaluate" and self.args.input:
            results["input"] = [str(path.resolve()) for path in self.args.input]
        scores = scoring.Scores.model_validate(json.loads(json.dumps(results)))
        described = scoring.describe(scores, self.args.recipe, self.spec, self.args.source, self._scored(step))
        scoring.record(self.folder, scores, described, pictures)
        write_json(self.folder / "results.json", results)
        self.write_report(results | {"scored_with": self._scored_with}, pictures)
        if metrics:
            if "input" not in results:
                self.accelerator.log({f"final/{name}": value for name, value in metrics.items()}, step=step)
            count = f", over {len(items)} item{'s' * (len(items) != 1)}" * bool(items)
            log.info(f"Scores{f' at step {step}' * (step > 0)}{count}{', not known to be held out' * (not held_out)}:")
        for name, value, variants in grouped(metrics):
            others = "  ".join(f"{suffix} {other:.4g}" for suffix, other in variants.items())
            log.info(f"  {name:<24} {value:<10.4g} {others}".rstrip())
        checkpoint = {"Checkpoint": self.checkpoints.path(step)} if self.args.command == "train" else {}
        for kind, path in (checkpoint | (written or {}) | {"Report": self.folder / "report.html"}).items():
            if path.exists():
                log.info(f"{kind}: {path}")
        if then and MODEL not in self.failed:
            log.info(f"Next: {shlex.join(self.command_words(*then))}")

    def command_words(self, command: object, *arguments: object) -> list[str]:
        """Another command on this run, with the settings and the checkpoint of this one."""
        # Only training keeps its settings and its last checkpoint in the run.
        asked = [("--spec", self.args.spec), ("--resume", self.resume), *(("--set", x) for x in self.args.set)]
        again = [word for pair in asked if pair[1] and self.args.command != "train" for word in pair]
        return list(map(str, [*self.args.launch, command, "--run", self.folder, *again, *arguments]))

    def _scored(self, step: int) -> Checkpoint | None:
        """The checkpoint that the scores are of. After training, it comes without its tensors."""
        if self.args.command != "train":
            return self.checkpoint_in_use
        with suppress(UserError):  # A loop of one's own need not have saved this step.
            path = self.checkpoints.path(step)
            return Checkpoint({}, {}, checkpoints.read_state(path, self.spec.upgraded), path)
        return None

    def _was_chosen_on(self, items: Mapping[str, object]) -> bool:
        """Whether the checkpoint is the best one by its scores on these very items."""
        state = self.checkpoint_in_use.state if self.checkpoint_in_use and self.resume == "best" else {}
        chooser = state.get("val_split") or state.get("split", {})
        return self.args.command != "train" and bool(items.keys() & chooser.get("held_out", {}).keys())

    def _accept_changes(self, checkpoint: Checkpoint, level: int) -> dict[str, tuple[Any, Any]]:
        found = changes.check_fits(checkpoint, self.spec)
        asked = [setting.partition("=")[0].strip() for setting in self.args.set]
        for key, (was, now) in found.items():
            if is_among(key, self.spec.input_keys) and self.args.command != "train" and not is_among(key, asked):
                raise UserError(
                    f"{checkpoint.path} learnt with {key}={was}, and the spec has {now}. Leave out --spec, or say "
                    f"which you mean with --set {key}=…."
                )
            log.log(
                logging.INFO if is_among(key, self.spec.input_keys) else level, f"{key} changes from {was} to {now}."
            )
        return found

    def _is_from_this_command(self, checkpoint: Checkpoint) -> bool:
        then = flatten(checkpoint.state["spec"])
        now = flatten(self.spec.model_dump(mode="json"))
        same_spec = all(then.get(key, now[key]) == now[key] for key in now.keys() - changes.OPERATIONAL_KEYS)
        return same_spec and checkpoint.state.get("resume") == self.resume


def adopt(folder: Path, keeps_books: bool) -> None:
    """Make a folder a run's, unless that would replace what is in it."""
    foreign = foreign_entries(folder)
    if keeps_books and (taken := [x for x in foreign if any(fnmatch(x.lower(), name) for name in BOOKKEEPING)]):
        raise UserError(
            f"{folder} is not a run, and a run would replace {some(folder / name for name in taken)}. "
            "Name a new or empty folder with --run."
        )
    if foreign or (folder / RECORDS / "foreign.json").exists():
        # The record is there as soon as its folder is, since that folder is what marks a run.
        staged = folder / (RECORDS if (folder / RECORDS).is_dir() else f"{RECORDS}.{os.getpid()}")
        write_json(staged / "foreign.json", foreign)
        staged.rename(folder / RECORDS)
    (folder / RECORDS).mkdir(parents=True, exist_ok=True)


def versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("torch", "accelerate")}
    return {"neural-3d-recipes": __version__, **packages, "python": platform.python_version()}
