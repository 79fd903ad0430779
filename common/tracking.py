"""`metrics.jsonl` and TensorBoard, each holding every step once however often a run is resumed."""

import json
import re
import shutil
import time
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from accelerate import Accelerator
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker, filter_trackers
from torch import Tensor, nn

from common.console import log
from common.errors import UserError, some
from common.files import atomic
from common.metrics import MAX_DRAWN_ROWS, Row, parse_row
from common.spec import RunSpec, flatten

if TYPE_CHECKING:
    from matplotlib.figure import Figure

WHOLE_LINE = re.compile(rb'\{"step": (\d+), "epoch": \d+(?:, "[\w/.-]+": -?\d+(?:\.\d+)?(?:e[-+]\d+)?)*\}\n')


def check_trackers(names: Sequence[str]) -> None:
    """Accelerate would pass over a tracker that is not installed."""
    for name in set(names) - {"all"}:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise UserError(f"log_with: Accelerate has no tracker {name!r}, only {some(LOGGER_TYPE_TO_CLASS, 20)}.")
        if not filter_trackers([name], "."):
            raise UserError(f"log_with: {name} is not installed. Run: pip install {name}")


@contextmanager
def start_trackers(
    accelerator: Accelerator, own: "Tracker", project: str, folder: Path, spec: RunSpec
) -> Iterator[None]:
    """Have `accelerator.log` reach the run's own files, the spec's `log_with`, and what the recipe gave Accelerate."""
    configuration = accelerator.project_configuration
    configuration.logging_dir = configuration.logging_dir or str(folder / "trackers")
    started = list(accelerator.trackers)  # By the recipe itself.
    wanted = [
        *([] if started else accelerator.log_with),
        *filter_trackers(list(spec.log_with), accelerator.logging_dir),
    ]
    accelerator.trackers = []
    accelerator.log_with = list(dict.fromkeys(wanted))
    accelerator.init_trackers(project, _plain(spec.model_dump(mode="json")))
    accelerator.trackers = [own, *accelerator.trackers, *started]
    try:
        yield
    finally:
        accelerator.trackers.remove(own)


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: x if isinstance(x, int | float) else str(x) for key, x in flatten(settings).items()}


class Tracker(GeneralTracker):
    """Writes a run's curves. On processes other than the main one `folder` is None and nothing is written."""

    name = "run"
    requires_logging_directory = False
    tracker = None

    def __init__(
        self, folder: Path | None, step: int = 0, scored: bool = True, history: list[Row] | None = None
    ) -> None:
        """Drop what was logged after `step`, and its evaluation unless `scored`. `history` replaces the past."""
        self.folder = folder
        self._logged: dict[int | None, Row] = {}
        self._undrawn: list[tuple[Row, float]] = []
        """Rows that TensorBoard gets at the next `flush`. Its thread would compete with each step for a core."""
        if folder is None:
            return
        from torch.utils.tensorboard import SummaryWriter

        redo_from = step + 1 if scored else step
        if history is not None:
            shutil.rmtree(folder / "tensorboard" / "summary", ignore_errors=True)
            for events in folder.glob("tensorboard/events.out.tfevents.*"):
                events.unlink()
        # Files are read in the order of their names, which count seconds. One of this very second must come first.
        prefix = f"events.out.tfevents.{int(time.time())}."
        recent = sorted(folder.glob(f"tensorboard/{prefix}*"))
        for events in recent[-1:]:
            events.rename(events.with_name(f"{prefix}-{len(recent):04}"))
        purge_step = redo_from if history is None else None
        self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=purge_step, max_queue=MAX_DRAWN_ROWS)
        with atomic(folder / "metrics.jsonl") as file:
            if history is None:
                file.writelines(self._lines_up_to(folder / "metrics.jsonl", step, redo_from))
            for row in history or []:
                if row["step"] < redo_from or (row["step"] == step and "loss" in row):
                    file.write(json.dumps(row).encode() + b"\n")
                    if "loss" not in row or row["step"] % (1 + step // MAX_DRAWN_ROWS) == 0:
                        self._draw(row)
        self._file = (folder / "metrics.jsonl").open("a", buffering=1, encoding="utf-8")

    def _lines_up_to(self, path: Path, step: int, redo_from: int) -> Iterator[bytes]:
        """A line that looks as `write` left it is not parsed, which would take a minute for a long run."""
        num_damaged = 0
        with suppress(FileNotFoundError), path.open("rb") as file:
            for line in file:
                if (match := WHOLE_LINE.fullmatch(line)) and int(match[1]) < redo_from:
                    yield line
                elif (row := parse_row(line)) is None:
                    num_damaged += 1
                elif row["step"] < redo_from or (row["step"] == step and "loss" in row):
                    yield json.dumps(row).encode() + b"\n"
                    if row["step"] >= redo_from:
                        self._draw(row)
        if num_damaged:
            log.warning(f"{path}: leaving out {num_damaged} damaged lines.")

    def log(self, values: dict[str, Any], step: int | None = None, **_: Any) -> None:
        """What `accelerator.log` calls. Numbers wait for `end_row`; anything else is for other trackers."""
        # In place, for the trackers after this one: MLflow's drops a tensor.
        values |= {name: x.item() for name, x in values.items() if getattr(x, "ndim", None) == 0}
        self._logged.setdefault(step, {}).update({name: x for name, x in values.items() if isinstance(x, int | float)})

    def end_row(self, step: int, epoch: int, **known: float) -> None:
        """Write all that was logged since the last row as one. It is a step's if its `loss` is `known`."""
        logged = self._logged
        self._logged = {}
        values = {name: x for part in logged.values() for name, x in part.items() if name not in ("step", "epoch")}
        if not known and "loss" in values:
            values["val/loss"] = values.pop("loss")
        self.write({"step": step, "epoch": epoch} | ({"loss": 0} if known else {}) | values | known)

    def write(self, row: Row) -> None:
        if self.folder:
            self._file.write(json.dumps(row) + "\n")
            self._undrawn.append((row, time.time()))

    def norms(self, step: int, model: nn.Module) -> None:
        """The norm of each parameter and of its gradient, for TensorBoard alone."""
        if self.folder:
            gradients = {name: x.grad.norm() for name, x in model.named_parameters() if x.grad is not None}
            for part in dict.fromkeys(name.split(".")[0] for name in gradients):
                members = [norm for name, norm in gradients.items() if name.startswith(f"{part}.")]
                gradients[part] = torch.stack(members).norm() if members else gradients[part]
            for name, parameter in model.named_parameters():
                self._board.add_scalar(f"weight_norm/{name}", parameter.detach().norm(), step)
            for name, norm in gradients.items():
                self._board.add_scalar(f"gradient_norm/{name}", norm, step)

    def figure(self, step: int, name: str, figure: "Figure") -> None:
        if self.folder:
            from common.report.pictures import rasterize

            self._board.add_image(name, rasterize(figure), step, dataformats="HWC")

    def graph(self, model: nn.Module, inputs: Iterable[Tensor]) -> None:
        if self.folder:
            with warnings.catch_warnings(action="ignore"):  # Tracing remarks on every Python branch.
                self._board.add_graph(model, tuple(inputs))

    def summarize(self, settings: dict[str, Any], model: nn.Module) -> None:
        """The run's line in TensorBoard's table of hyper-parameters: its extreme values, and the model's size."""
        if not self.folder:
            return
        scores = defaultdict(list)
        losses = []
        with (self.folder / "metrics.jsonl").open("rb") as file:
            for line in file:
                if b'"loss": ' in line:
                    with suppress(ValueError):
                        losses.append(float(line.partition(b'"loss": ')[2].partition(b",")[0].rstrip(b"}\n")))
                else:
                    for name, value in (parse_row(line) or {}).items():
                        scores[name].append(value)
        results = {"lowest/loss": min(losses)} if losses else {}
        for name in scores.keys() - {"step", "epoch"}:
            results |= {f"lowest/{name}": min(scores[name]), f"highest/{name}": max(scores[name])}
        results["size/parameters"] = sum(x.numel() for x in model.parameters())
        results["size/megabytes"] = sum(x.nbytes for x in model.state_dict().values()) / 2**20
        self.summary(settings, results)

    def summary(self, settings: dict[str, Any], results: dict[str, float]) -> None:
        if self.folder:
            shutil.rmtree(self.folder / "tensorboard" / "summary", ignore_errors=True)
            self._board.add_hparams(_plain(settings), results, run_name="summary")

    def flush(self) -> None:
        if self.folder:
            rows = self._undrawn
            self._undrawn = []
            for row, moment in rows:
                self._draw(row, moment)
            self._board.flush()

    def close(self) -> None:
        if self.folder:
            self._file.close()
            self.flush()
            self._board.close()

    def _draw(self, row: Row, moment: float | None = None) -> None:
        """One event for the whole row: `add_scalar` would open the file for each value."""
        from tensorboard.compat.proto.summary_pb2 import Summary

        tags = {name: name if "/" in name else f"train/{name}" for name in row if name not in ("step", "epoch")}
        values = [Summary.Value(tag=tag, simple_value=row[name]) for name, tag in tags.items()]
        assert self._board.file_writer
        self._board.file_writer.add_summary(Summary(value=values), row["step"], moment)
