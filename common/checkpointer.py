"""Restoring a run, saving it when that is due, and stopping it with a checkpoint. The loop is the recipe's."""

import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from datetime import timedelta
from typing import Any, Self

import torch
from accelerate.utils import extract_model_from_parallel, gather_object
from torch import Tensor, nn

from common import checkpoints
from common.batches import Diverged
from common.changes import changes_since
from common.checkpoints import Checkpoint
from common.console import log, progress
from common.devices import LONG_WAIT, announce, set_timeout
from common.divergence import HOPELESS, LossWatch
from common.draws import seed_global_generators
from common.errors import UserError
from common.extra_state import ExtraState
from common.fingerprints import other_data, same_files, sample_files
from common.profiling import LOGS, WARM_UP_STEPS, Stopwatch
from common.report.live import LiveReport
from common.report.page import Pictures
from common.run import Run
from common.spec import Interval, is_among
from common.state import TrainState
from common.stopping import Interrupted, lost_a_process
from common.tracking import Tracker, start_trackers


class Checkpointer:
    """Entering it restores the model, the optimiser, `state`, and all else that Accelerate has prepared or registered.

        with Checkpointer(run, model, optimizer, state, start) as checkpointer:
            while True:
                if checkpointer.should_evaluate:
                    with checkpointer.evaluating():
                        ...
                if state.finished:
                    break
                ...  # A step, `state.advance` and `accelerator.log`.
                checkpointer.save_if_due()

    A checkpoint is written before an evaluation and marked after it. An interrupted evaluation thus loses no step,
    and is the first thing that the resumed run does.
    """

    def __init__(
        self,
        run: Run,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        state: TrainState,
        start: Checkpoint | None,
        evaluations: dict[str, Interval | None] | None = None,
        notes: dict[str, Any] | None = None,
    ) -> None:
        """`evaluations` are intervals by name, by default `test` at `eval_every`. `notes` go into each state.json."""
        self.run = run
        self.model = extract_model_from_parallel(model)
        self.state = state
        self.start = start
        self.spec = run.spec
        self.accelerator = run.accelerator
        self.notes = notes or {}
        self.optimizer = optimizer
        self.evaluations = evaluations or {"test": self.spec.eval_every}
        self.should_evaluate: list[str] = []
        """The evaluations that are due before the next step."""
        self.tracker = Tracker(None)
        self.stopwatch = Stopwatch()
        self._saved_step: int | None = None
        self._losses = LossWatch()
        self._seconds = 0.0
        self._steps_taken = 0
        self._scale = 0.0
        self._open = ExitStack()

    def __enter__(self) -> Self:
        run = self.run
        state = self.state
        accelerator = self.accelerator
        self._refuse_loaders()
        self._extras = ExtraState(accelerator, self.model, self.optimizer)
        self._extras.refuse_unprepared()
        self._note_data()
        self._restore()
        self._extras.pack({})  # What cannot be saved is refused now, not hours later.
        self._scale = accelerator.scaler.get_scale() if accelerator.scaler else 0.0
        accelerator.wait_for_everyone()  # All have read their checkpoint before any is moved.
        with ExitStack() as opened:
            if self.spec.profile_steps:
                state.endless = True
                self.stopwatch.follow(accelerator, self.model, self.optimizer)
            else:
                opened.enter_context(state.stop.listening())
                self._take_over_folder()
                opened.callback(self.tracker.close)
                opened.enter_context(start_trackers(accelerator, self.tracker, run.args.recipe, run.folder, self.spec))
                opened.callback(self._extras.watch_optimizers().remove)
                announce(accelerator, state.last_step, state.batch_size)
                advance = opened.enter_context(progress("Training", state.last_step, state.step, run.is_main))
                self._live = LiveReport(run, state, self.tracker, advance)
                accelerator.wait_for_everyone()
            opened.callback(set_timeout, accelerator, LONG_WAIT)
            self._open = opened.pop_all()
        self._begin_step()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._open:
            if isinstance(error, Interrupted):
                self._save()
                log.info(f"Stopped after step {self.state.step}, with a checkpoint. The same command continues.")
                if not error.signum:
                    self._live.write()
                self.tracker.flush()
                # Or a launcher, seeing another process end, may kill the one that is saving.
                if error.agreed:
                    self.accelerator.wait_for_everyone()
            elif isinstance(error, Diverged):
                raise self._diverged(f"after step {self.state.step}: {error}") from None
            elif lost_a_process(error) or isinstance(error, UserError):  # Neither happens in the middle of an update.
                self._save()
            elif error is None:
                if self.state.step > self._losses.step:  # The loop was left early.
                    self._end_step()
                self._save()
                self._judge_last_loss()
                self.tracker.summarize(self.spec.model_dump(mode="json"), self.model)
        if error is None:
            for model in self.accelerator._models:  # Scoring is in float32.
                self.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
            seed_global_generators(self.accelerator.device, self.spec.seed, self.state.step, "evaluation")
            self.accelerator.wait_for_everyone()

    def save_if_due(self) -> None:
        """The last line of a step. Also the place where a signal or `max_minutes` ends the run."""
        self.stopwatch.enter(LOGS)
        self._end_step()
        self.stopwatch.enter("data")
        stop = self.state.stop
        if not stop.polled:
            stop.agree(gather_object([stop.report()]))
        stop.polled = False
        stop_after = self.run.args.stop_after
        is_cut_short = stop_after and self.state.step >= min(stop_after, self.state.last_step)
        is_late = stop.time_is_up and not self.state.finished
        if (stop.agreed_signum or is_late or is_cut_short) and not self.spec.profile_steps:
            raise Interrupted(stop.agreed_signum, agreed=True)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode and float32, which a signal may end at once. What is logged in it makes one row."""
        set_timeout(self.accelerator, LONG_WAIT)
        self.accelerator.wait_for_everyone()  # The checkpoint is on disk.
        seed_global_generators(self.accelerator.device, self.spec.seed, self.state.step, "evaluation")
        with ExitStack() as undo:
            for model in dict.fromkeys([self.model, *self.accelerator._models]):
                for module in model.modules():
                    undo.callback(setattr, module, "training", module.training)
                if original := vars(model.eval()).get("_original_forward"):  # `prepare` has put it under autocast.
                    undo.callback(setattr, model, "forward", model.forward)
                    model.forward = original
            with self.state.stop.at_once():
                yield
                if self.should_evaluate:
                    self.record_evaluation(None)
                self.accelerator.wait_for_everyone()
        self._begin_step()

    def record_evaluation(
        self, error: float | None, items: dict[str, dict[str, float]] | None = None, pictures: Pictures | None = None
    ) -> None:
        """The checkpoint with the lowest `error` is the best, so give one only for validation data, never for the test
        split. The report shows `items`, worst first, and `pictures`."""
        self.tracker.end_row(self.state.step, self.state.epoch)
        self.tracker.flush()
        if self.run.is_main and self._saved_step == self.state.step:
            # A scheduler, say, may act on the scores. A run that resumes from here must then evaluate again.
            marks: dict[str, Any] = {} if self._extras.registered() else {"due": []}
            self.run.checkpoints.update_state(self.state.step, **marks, **({} if error is None else {"error": error}))
            self._prune()
        self.should_evaluate = []
        self._live.items = items or {}
        self._live.pictures = pictures or {}
        self._live.write()

    def _begin_step(self) -> None:
        set_timeout(self.accelerator, timedelta(minutes=self.spec.step_timeout_minutes))
        seed_global_generators(self.accelerator.device, self.spec.seed, self.state.step)
        self._step_began = time.perf_counter()

    def _end_step(self) -> None:
        state = self.state
        spec = self.spec
        self._steps_taken += 1
        if spec.profile_steps:
            return self._profile(spec.profile_steps)
        if state.step == self._losses.step:
            raise UserError("The step was not counted. Call state.advance(loss) before checkpointer.save_if_due().")
        self._refuse_loaders()
        self._extras.refuse_what_would_be_lost()
        self._log_skipped_update()
        self._losses.update(state.step, state.loss)
        self._seconds += time.perf_counter() - self._step_began
        self.tracker.end_row(state.step, state.epoch, loss=state.loss, seconds=round(self._seconds, 4))
        self.should_evaluate = [
            name for name, every in self.evaluations.items() if state.every(every) or (every and state.finished)
        ]
        if self.should_evaluate or state.finished or self._is_snapshot() or state.every(spec.checkpoint_every):
            self._save()
        self._live.after_step()
        seed_global_generators(self.accelerator.device, spec.seed, state.step)
        self._step_began = time.perf_counter()

    def _note_data(self) -> None:
        """For a recipe that keeps no record of its own items: know `data` again by some of its files."""
        data = self.spec.data
        start = self.start
        if not data or "split" in self.notes:
            return
        if start and start.is_continued:
            known = start.state.get("data_files")
            if not (same_files(known, data) if known else start.state["spec"]["data"] == str(data)):
                raise other_data(start, data)
        self.notes = self.notes | {"data_files": sample_files(data, self.spec.data_suffixes, self.run.folder)}

    def _restore(self) -> None:
        start = self.start
        scaler = self.accelerator.scaler
        if start is None:
            if self.spec.init_from:
                source = self.run.read(self.spec.init_from)
                source.load_weights_that_fit(self.model)
                for key, (was, now) in changes_since(source, self.spec).items():
                    if is_among(key, self.spec.model_keys + self.spec.input_keys):
                        log.info(f"{key} is {now}, and the weights of init_from learnt with {was}.")
            return
        start.load_weights(self.model)
        already_reset = start.state.get("spec", {}).get("reset_optimizer") and not self.run.went_back
        if reset := self.spec.reset_optimizer and not already_reset:
            log.info("The optimiser starts afresh.")
        elif "shared" in start.state:
            log.info("A shared model has no optimiser state, so the optimiser starts afresh.")
        else:
            start.load_moments(self.model, self.optimizer)
        self._extras.restore(start, optimizer_state=not reset)
        if scaler and start.state.get("scaler"):
            scaler.load_state_dict(start.state["scaler"])
        self.state.load_state_dict(start.state["clock"])
        self._seconds = start.state.get("seconds", 0.0)
        self._losses = LossWatch(**start.state.get("losses", {"step": start.step, "sound_step": start.step}))
        changed = [x["key"] for x in self.run.changes if x["from_step"] > start.step]
        if self._losses.sound_step == start.step and any("lr" not in key and key != "steps" for key in changed):
            self._losses.level = 0  # A sound loss may now be of another size.
        log.info(f"Continuing from step {start.step} ({start.path}).")

    def _take_over_folder(self) -> None:
        """Make the folder's checkpoints and logs end at the step that training starts from."""
        run = self.run
        start = self.start
        step = self.state.step
        own = start is not None and start.path.resolve() == run.checkpoints.path(step).resolve()
        history = None
        if start and own:
            self._saved_step = step
            self.should_evaluate = [name for name in start.state.get("due", []) if self.evaluations.get(name)]
        else:
            history = start.rows() if start and run.is_main else []
        if run.is_main:
            if aside := run.checkpoints.set_aside(after=step if own else -1):
                if (run.folder / "metrics.jsonl").is_file():
                    shutil.copy(run.folder / "metrics.jsonl", aside)
                log.info(f"Checkpoints that do not lead to step {step} are now in {aside}.")
            run.save_spec()
            if not self.state.finished:
                run.save_source(step)
        self.tracker = Tracker(run.folder if run.is_main else None, step, not self.should_evaluate, history)
        if start:
            self._save()

    def _is_snapshot(self) -> bool:
        return self.state.every(self.spec.snapshot_every) or any(map(self.state.at, self.spec.snapshots))

    def _save(self) -> None:
        run = self.run
        step = self.state.step
        scaler = self.accelerator.scaler
        if step in (0, self._saved_step) or self.spec.profile_steps or step != self._losses.step:
            return
        weights = self.model.state_dict()
        extras = dict[str, Tensor]()
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise Diverged("a weight is not finite")
        if run.is_main:
            self.tracker.flush()
            state = {
                "step": step,
                "spec": self.spec.model_dump(mode="json"),
                "changes": run.changes,
                "resume": run.resume,
                "finished": self.state.finished,
                "snapshot": self._is_snapshot(),
                "due": self.should_evaluate,
                "seconds": self._seconds,
                "scaler": scaler and scaler.state_dict(),
                "clock": self.state.state_dict(),
                "losses": asdict(self._losses),
                "grown": self._extras.grown(),
                "extras": self._extras.pack(extras),
                **self.notes,
            }
            path = run.checkpoints.path(step)
            checkpoints.write(Checkpoint(weights, self._extras.moments(), state, path, extras=extras))
            self._prune()
        self._saved_step = step

    def _prune(self) -> None:
        folder = self.run.checkpoints
        folder.prune(self.spec.keep_checkpoints, also=self._losses.good_checkpoint(folder.steps()))

    def _judge_last_loss(self) -> None:
        losses = self._losses
        found = f"the loss is {losses.excess:.3g} times what it was until step {losses.sound_step}"
        if losses.stays_blown and losses.excess > HOPELESS:
            raise self._diverged(f"by step {losses.step}: {found}")
        if losses.stays_blown:
            self.run.reject_model(f"training has diverged: {found}. Lower the learning rate, or check the data.")

    def _diverged(self, what: str) -> UserError:
        steps = self.run.checkpoints.steps()
        good = self._losses.good_checkpoint(steps, failing=True)
        kept = f"step-{good} is the last good checkpoint" if good else "no checkpoint is from before that"
        how = f" with --resume {good}" if good else " with another --run"
        again = "" if good == max(steps, default=None) else how
        return UserError(
            f"Training diverged {what} ({kept}). Lower the learning rate or check the data, and run the command "
            f"again{again}."
        )

    def _log_skipped_update(self) -> None:
        """By the scale, since Accelerate's `step_was_skipped` misses the skips of a fused optimiser."""
        if scaler := self.accelerator.scaler:
            before = self._scale
            self._scale = scaler.get_scale()
            if skipped := self._scale < before:
                log.info(
                    f"Step {self.state.step} overflowed in fp16 and was skipped. The scale is now {self._scale:g}."
                )
            self.accelerator.log({"loss_scale": self._scale, "skipped": int(skipped)}, step=self.state.step)

    def _refuse_loaders(self) -> None:
        if self.accelerator._dataloaders:
            raise UserError(
                "A prepared DataLoader gives each process other batches and loses its place on resuming. Take it out "
                "of accelerator.prepare, and read each micro-batch from the data set by its indices: "
                "default_collate([dataset[i] for i in batch.indices.tolist()])."
            )

    def _profile(self, num_steps: int) -> None:
        if self._steps_taken == WARM_UP_STEPS:
            self.stopwatch.start()
        elif self._steps_taken == WARM_UP_STEPS + num_steps:
            log.info(self.stopwatch.table(num_steps))
            raise SystemExit(0)
