"""A run's folder: its lock, spec, log and results, and the checkpoint that a command should use."""

import argparse
import logging
import platform
import shlex
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import filelock
from accelerate import Accelerator
from accelerate.utils import gather_object

from common import checkpoints
from common.checkpoints import Checkpoint
from common.console import log, logging_to_file
from common.devices import set_threads
from common.errors import UserError
from common.files import write_json
from common.report import Pictures, grouped, write_report
from common.spec import Spec, flatten

Item = TypeVar("Item")

# Keys that say how to run, not what: changing them leaves a command the same command.
OPERATIONAL_KEYS = {"gradient_accumulation_steps", "max_minutes", "threads"}


class Run(Generic[Spec]):
    """Open with `with`. All processes must see the same folder; only the main one writes to it."""

    def __init__(
        self,
        args: argparse.Namespace,
        spec: Spec,
        accelerator: Accelerator,
        read_original: Callable[[Path], Checkpoint],
    ) -> None:
        """`read_original` reads a checkpoint that is not one of ours."""
        self.args, self.spec, self.accelerator, self.read_original = args, spec, accelerator, read_original
        self.folder: Path = args.run
        self.shelf = checkpoints.Shelf(self.folder / "checkpoints")
        self.is_main: bool = accelerator.is_main_process
        self.resume: str | None = None if args.resume == "latest" else args.resume
        if self.resume and self.resume != "best" and not self.resume.isdecimal():
            self.resume = str(Path(self.resume).expanduser().resolve())
        self.went_back = False
        """Whether training starts from a checkpoint that `--resume` chose, rather than from its own latest."""
        self._open = ExitStack()

    def __enter__(self) -> Self:
        set_threads(self.spec.threads)
        self.folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as opened:
            if self.is_main and self.args.command in ("train", "prepare"):
                try:
                    opened.enter_context(filelock.FileLock(self.folder / ".lock", timeout=0))
                except filelock.Timeout:
                    raise UserError(f"{self.folder} is in use by another launch. Stop it, or change --run.") from None
            opened.enter_context(logging_to_file(self.folder / "train.log"))
            one_off = self.args.command in ("predict", "export") or self.spec.profile_steps
            if not (one_off or (self.folder / "spec.json").exists()):
                self.save_spec()
            self.accelerator.wait_for_everyone()
            self._open = opened.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            log.debug(f"Failed: {error}", exc_info=not isinstance(error, UserError))
        self._open.close()
        if error is None:
            # A process that ends right after a gather can abort, as gloo's threads still hold its tensors. The
            # launcher would then kill the main process while that writes the report.
            self.accelerator.wait_for_everyone()
            self.accelerator.end_training()

    def save_spec(self) -> None:
        if self.is_main:
            versions = {name: _version(name) for name in ("neural-3d-recipes", "torch", "accelerate")}
            notes = {
                "versions": {**versions, "python": platform.python_version()},
                "provenance": {"recipe": self.args.recipe, "spec_file": self.args.spec_file},
            }
            write_json(self.folder / "spec.json", self.spec.model_dump(mode="json") | notes)

    def checkpoint(self) -> Checkpoint:
        """The checkpoint that `--resume` names, by default the latest."""
        if self.resume is None:
            checkpoint = self.shelf.latest()
            if checkpoint is None:
                raise UserError(f"{self.folder} has no usable checkpoint. Train first, or name one with --resume.")
        elif self.resume == "best":
            checkpoint = self.shelf.best()
        else:
            checkpoint = self.shelf.at(int(self.resume)) if self.resume.isdecimal() else self.read(Path(self.resume))
        if self.args.command != "train":
            self._accept_changes(checkpoint, logging.DEBUG)
        return checkpoint

    def starting_point(self) -> Checkpoint | None:
        """Where training goes on from; None for a new run.

        `--resume` acts once. If the latest checkpoint came from this very command, that is continued instead, so
        that a requeued job does not go back again.
        """
        start = self.shelf.latest()
        if self.resume and not (start and self._is_from_this_command(start)):
            start, self.went_back = self.checkpoint(), True
        if start:
            changes = self._accept_changes(start, logging.INFO)
            other_data = "data" in changes and changes["data"][0] and Path(changes["data"][0]).exists()  # Not moved.
            if other_data and not self.went_back:
                message = f"{self.folder} was trained on {changes['data'][0]}, not on {self.spec.data}."
                if start.state.get("finished") and not changes.keys() & {"steps", "epochs"}:
                    raise UserError(f"{message} Name another --run to train on that, or evaluate to score on it.")
                log.warning(f"{message} Its training goes on; for a new model, name another --run.")
        return start

    def read(self, path: Path) -> Checkpoint:
        """A checkpoint of ours, the latest of a run of ours, or an original's."""
        if not path.exists():
            raise UserError(f"{path}: no such checkpoint. Give a checkpoint's path or a run's folder.")
        if path.suffix == ".safetensors" or path.name == "state.json":
            path = path.parent
        if any((path / name).exists() for name in ("state.json", "model.safetensors")):
            return checkpoints.read(path)
        return checkpoints.Shelf(path / "checkpoints").latest() or self.read_original(path)

    def made_once(self, name: str, make: Callable[[Path], None]) -> Path:
        """A folder in the run, made by the main process if it is not there. `make` must write it atomically."""
        if self.is_main and not (self.folder / name).exists():
            make(self.folder / name)
        self.accelerator.wait_for_everyone()
        return self.folder / name

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """This process's items. Each goes to one process, and none is repeated to even them out."""
        return items[self.accelerator.process_index :: self.accelerator.num_processes]

    def gather(self, results: dict[str, Item]) -> dict[str, Item]:
        """The results of all processes, sorted by name."""
        return dict(sorted(gather_object(list(results.items())), key=lambda pair: pair[0]))

    def finish(
        self,
        step: int,
        metrics: dict[str, float],
        items: dict[str, dict[str, float]],
        pictures: Pictures,
        written: dict[str, Path] | None = None,
        then: Sequence[object] = (),
    ) -> None:
        """Write `results.json` and the report. Show the scores, what else is `written`, and what to try `then`."""
        if not self.is_main:
            return
        results: dict[str, Any] = {"step": step, "metrics": metrics, "items": items}
        write_json(self.folder / "results.json", results)
        write_report(self.folder, self.args.recipe, self.spec.model_dump(mode="json"), results, pictures)
        if metrics:
            log.info(f"Scores{f' at step {step}' * (step > 0)}, over {len(items)} item{'s' * (len(items) != 1)}:")
        for name, value, variants in grouped(metrics):
            others = "  ".join(f"{suffix} {other:.4g}" for suffix, other in variants.items())
            log.info(f"  {name:<24} {value:<10.4g} {others}".rstrip())
        checkpoint = {"Checkpoint": self.shelf.path(step)} if self.args.command == "train" else {}
        for kind, path in (checkpoint | (written or {}) | {"Report": self.folder / "report.html"}).items():
            if path.exists():
                log.info(f"{kind}: {path}")
        if then:
            # Only training keeps its settings and its last checkpoint in the run.
            asked = [("--spec", self.args.spec), ("--resume", self.resume), *(("--set", x) for x in self.args.set)]
            again = [word for pair in asked if pair[1] and self.args.command != "train" for word in pair]
            words = [*self.args.launch, then[0], "--run", self.folder, *again, *then[1:]]
            log.info(f"Next: {shlex.join(map(str, words))}")

    def _accept_changes(self, checkpoint: Checkpoint, level: int) -> dict[str, tuple[Any, Any]]:
        changes = checkpoint.check_fits(self.spec)
        for key, (was, now) in changes.items():
            if key in self.spec.input_keys:
                log.warning(f"{key} is {now}, and the checkpoint learnt with {was}. Expect worse results.")
            else:
                log.log(level, f"{key} changes from {was} to {now}.")
        return changes

    def _is_from_this_command(self, checkpoint: Checkpoint) -> bool:
        then, now = flatten(checkpoint.state["spec"]), flatten(self.spec.model_dump(mode="json"))
        same_spec = all(then.get(key, now[key]) == now[key] for key in now.keys() - OPERATIONAL_KEYS)
        return same_spec and checkpoint.state.get("resume") == self.resume


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
