"""The bookkeeping around a training loop: restoring, logging, checkpoints and stopping. The loop is the recipe's."""

import math
import shutil
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import fmean
from typing import Any, Self

import torch
from torch import nn

from common import checkpoints
from common.batches import Diverged
from common.checkpoints import Checkpoint
from common.clock import Clock
from common.console import log, progress
from common.devices import emulates_bf16
from common.errors import UserError
from common.profiling import WARM_UP_STEPS, Stopwatch
from common.report import Pictures, write_report
from common.run import Run
from common.spec import Interval
from common.stopping import Interrupted, Stop, lost_a_process
from common.tracking import Tracker, read_rows

SECONDS_BETWEEN_REPORTS = 30


class Logbook:
    """Keeps a run safe while a recipe trains it.

        with Logbook(run, model, optimizer, clock, start) as book:
            while book.running:
                if book.due:
                    with book.scoring():
                        book.record_scores(...)
                else:
                    book.record_step(...)

    A checkpoint is written before an evaluation and marked after it. An interrupted evaluation thus loses no
    step, and is the first thing that the resumed run does.
    """

    def __init__(
        self,
        run: Run,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        clock: Clock,
        start: Checkpoint | None,
        evaluations: dict[str, Interval | None] | None = None,
        notes: dict[str, Any] | None = None,
    ) -> None:
        """`evaluations` are intervals by name, by default `test` at `eval_every`. `notes` go into each state.json."""
        self.run, self.model, self.optimizer, self.clock, self.start = run, model, optimizer, clock, start
        self.spec, self.notes = run.spec, notes or {}
        self.evaluations = evaluations or {"test": self.spec.eval_every}
        self.due: list[str] = []
        """The evaluations to do before the next step."""
        self.stop, self.stopwatch = Stop(self.spec.max_minutes), Stopwatch()
        self._saved_step: int | None = None
        self._seconds = 0.0
        self._recent_losses: deque[float] = deque(maxlen=50)
        self._steps_taken = 0
        self._next_report = 0.0
        self._shown: tuple[dict[str, dict[str, float]], Pictures] = {}, {}
        self._open = ExitStack()

    def __enter__(self) -> Self:
        self._restore()
        run, clock = self.run, self.clock
        run.accelerator.wait_for_everyone()  # All have read their checkpoint before any is moved.
        if self.spec.profile_steps:
            self.tracker, self._advance = Tracker(None), lambda note: None
            return self
        with ExitStack() as opened:
            opened.enter_context(self.stop.listening())
            self._take_over_folder()
            opened.callback(self.tracker.close)
            processes = f"{run.accelerator.num_processes} process{'es' * (run.accelerator.num_processes > 1)}"
            log.info(f"Training to step {clock.last_step} on {run.accelerator.device.type}, {processes}.")
            if clock.batch_size < run.accelerator.num_processes:
                log.warning(
                    f"batch_size is the whole batch, so with {clock.batch_size} some of the {processes} are idle."
                )
            if run.accelerator.mixed_precision == "bf16" and emulates_bf16(run.accelerator.device):
                log.warning("This processor has no bf16 instructions, so --mixed_precision no is much faster.")
            self._advance = opened.enter_context(progress("Training", clock.last_step, clock.step, run.is_main))
            self._open = opened.pop_all()
        self._step_began = time.perf_counter()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._open:
            if isinstance(error, Interrupted):
                self._save()
                log.info(f"Stopped after step {self.clock.step}, with a checkpoint. The same command continues.")
                if not error.signum:
                    self._report()
                self.tracker.flush()
                # Or a launcher, seeing another process end, may kill the one that is saving.
                if not (self.due and error.signum):
                    self.run.accelerator.wait_for_everyone()
            elif lost_a_process(error) or isinstance(error, UserError):  # Neither happens in the middle of an update.
                self._save()
            elif isinstance(error, Diverged):
                kept = f"step-{self._saved_step} is the last checkpoint" if self._saved_step else "no checkpoint yet"
                raise UserError(
                    f"Training diverged after step {self.clock.step}: {error} ({kept}). Lower the learning rate or "
                    "check the data, and run the command again."
                ) from None
            elif error is None:
                self._summarize()
        if error is None:
            self.run.accelerator.wait_for_everyone()

    @property
    def running(self) -> bool:
        if self.spec.profile_steps:
            return True
        if self.stop.time_is_up and not self.clock.finished:
            raise Interrupted(0)
        return bool(self.due) or not self.clock.finished

    def record_step(self, values: dict[str, float]) -> None:
        """Book a finished step: its `loss`, the terms of it and anything else worth a curve."""
        clock, spec = self.clock, self.spec
        clock.advance(values["loss"])
        self._steps_taken += 1
        if spec.profile_steps:
            return self._profile(spec.profile_steps)
        self._seconds += time.perf_counter() - self._step_began
        self.tracker.write({"step": clock.step, "epoch": clock.epoch, **values, "seconds": round(self._seconds, 4)})
        self._recent_losses.append(values["loss"])
        self._advance(f"epoch {clock.epoch}  loss {fmean(self._recent_losses):.5g}")
        self.due = [
            name for name, every in self.evaluations.items() if clock.every(every) or (every and clock.finished)
        ]
        if self.due or clock.finished or self._is_snapshot() or clock.every(spec.checkpoint_every):
            self._save()
        if time.monotonic() > self._next_report:
            self._report()
        self._step_began = time.perf_counter()

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """Evaluation mode, which a signal may end at once."""
        self.run.accelerator.wait_for_everyone()  # The checkpoint is on disk.
        self.model.eval()
        with self.stop.at_once():
            yield
        self.model.train()
        self._step_began = time.perf_counter()

    def record_scores(
        self,
        scores: dict[str, float],
        error: float | None,
        items: dict[str, dict[str, float]] | None = None,
        pictures: Pictures | None = None,
    ) -> None:
        """Book the evaluations that were due. The checkpoint with the lowest `error` is the best.

        The report shows `items`, worst first, and `pictures` until the next evaluation.
        """
        self.tracker.write({"step": self.clock.step, "epoch": self.clock.epoch, **scores})
        self.tracker.flush()
        if self.run.is_main:
            self.run.shelf.update_state(self.clock.step, due=[], **({} if error is None else {"error": error}))
            self.run.shelf.prune(self.spec.keep_checkpoints)
        self.due, self._shown = [], (items or {}, pictures or {})
        self._report()

    def _report(self) -> None:
        self.tracker.flush()
        run, began, (items, pictures) = self.run, time.monotonic(), self._shown
        if run.is_main:
            settings = self.spec.model_dump(mode="json")
            write_report(run.folder, run.args.recipe, settings, {"items": items}, pictures, self.clock.last_step)
        # A long run's log takes a while to read, and that must stay a small share of its time.
        self._next_report = began + max(SECONDS_BETWEEN_REPORTS, 200 * (time.monotonic() - began))

    def _restore(self) -> None:
        start, scaler = self.start, self.run.accelerator.scaler
        if start is None:
            if self.spec.init_from:
                source = self.run.read(self.spec.init_from)
                source.load_weights_that_fit(self.model)
                for key, (was, now) in source.changes(self.spec).items():
                    if key in self.spec.model_keys + self.spec.input_keys:
                        log.warning(f"{key} is {now}, and the weights of init_from learnt with {was}.")
            return
        start.load_weights(self.model)
        already_reset = start.state.get("spec", {}).get("reset_optimizer") and not self.run.went_back
        if self.spec.reset_optimizer and not already_reset:
            log.info("The optimiser starts afresh.")
        else:
            start.load_moments(self.model, self.optimizer)
        if scaler and start.state.get("scaler"):
            scaler.load_state_dict(start.state["scaler"])
        vars(self.clock).update(start.state["clock"])
        self.clock.settle()
        self._seconds = start.state.get("seconds", 0.0)
        log.info(f"Continuing from step {start.step} ({start.path}).")

    def _take_over_folder(self) -> None:
        """Make the folder's checkpoints and logs end at the step that training starts from."""
        run, start, step = self.run, self.start, self.clock.step
        own = start is not None and start.path.resolve() == run.shelf.path(step).resolve()
        history = None
        if start and own:
            self._saved_step = step
            self.due = [name for name in start.state.get("due", []) if self.evaluations.get(name)]
        else:
            history = [] if start is None else start.rows()
        if run.is_main:
            if aside := run.shelf.set_aside(after=step if own else -1):
                if (run.folder / "metrics.jsonl").is_file():
                    shutil.copy(run.folder / "metrics.jsonl", aside)
                log.info(f"Checkpoints that do not lead to step {step} are now in {aside}.")
            run.save_spec()
        self.tracker = Tracker(run.folder if run.is_main else None, step, not self.due, history)
        if start:
            self._save()

    def _is_snapshot(self) -> bool:
        return self.clock.every(self.spec.snapshot_every) or any(map(self.clock.at, self.spec.snapshots))

    def _save(self) -> None:
        run, step = self.run, self.clock.step
        if step in (0, self._saved_step):
            return
        weights = self.model.state_dict()
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise Diverged("a weight is not finite")
        if run.is_main:
            self.tracker.flush()
            state = {
                "step": step,
                "spec": self.spec.model_dump(mode="json"),
                "resume": run.resume,
                "finished": self.clock.finished,
                "snapshot": self._is_snapshot(),
                "due": self.due,
                "seconds": self._seconds,
                "scaler": run.accelerator.scaler and run.accelerator.scaler.state_dict(),
                "clock": self.clock.state_dict(),
                **self.notes,
            }
            moments = checkpoints.moments(self.model, self.optimizer)
            checkpoints.write(Checkpoint(weights, moments, state, run.shelf.path(step)))
            run.shelf.prune(self.spec.keep_checkpoints)
        self._saved_step = step

    def _profile(self, num_steps: int) -> None:
        if self._steps_taken == WARM_UP_STEPS:
            self.stopwatch.start()
        elif self._steps_taken == WARM_UP_STEPS + num_steps:
            log.info(self.stopwatch.table(num_steps))
            raise SystemExit(0)

    def _summarize(self) -> None:
        if not self.run.is_main:
            return
        lowest: dict[str, float] = {}
        highest: dict[str, float] = {}
        for row in read_rows(self.run.folder):
            for name in ["loss"] if "loss" in row else row.keys() - {"step", "epoch"}:
                lowest[name] = min(row[name], lowest.get(name, math.inf))
                highest[name] = max(row[name], highest.get(name, -math.inf))
        results = {f"lowest/{name}": value for name, value in lowest.items()}
        results |= {f"highest/{name}": value for name, value in highest.items() if name != "loss"}
        results["size/parameters"] = sum(x.numel() for x in self.model.parameters())
        results["size/megabytes"] = sum(x.nbytes for x in self.model.state_dict().values()) / 2**20
        self.tracker.summary(self.spec.model_dump(mode="json"), results)
