"""`metrics.jsonl` and TensorBoard, each holding every step once however often a run is resumed."""

import json
import shutil
import time
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from common.console import log
from common.files import atomic
from common.spec import flatten

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Row = dict[str, Any]


def read_rows(folder: Path) -> Iterator[Row]:
    """The rows of a run's `metrics.jsonl`, less any that are damaged."""
    path, num_damaged = folder / "metrics.jsonl", 0
    if not path.is_file():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                row = json.loads(line)
                whole = {"step", "epoch"} <= row.keys() and all(isinstance(x, int | float) for x in row.values())
            except (ValueError, AttributeError):
                whole = False
            if whole:
                yield row
            else:
                num_damaged += 1
    if num_damaged:
        log.warning(f"{path}: leaving out {num_damaged} damaged lines.")


class Tracker:
    """Writes a run's curves. On processes other than the main one `folder` is None and nothing is written."""

    def __init__(
        self, folder: Path | None, step: int = 0, scored: bool = True, history: list[Row] | None = None
    ) -> None:
        """Drop what was logged after `step`, and its evaluation unless `scored`. `history` replaces the past."""
        self.folder = folder
        self._undrawn: list[tuple[Row, float]] = []
        """Rows that TensorBoard gets at the next `flush`. Its thread would compete with each step for a core."""
        if folder is None:
            return
        from torch.utils.tensorboard import SummaryWriter

        redo_from = step + 1 if scored else step
        if history is not None:
            shutil.rmtree(folder / "tensorboard", ignore_errors=True)
        elif any(folder.glob(f"tensorboard/events.out.tfevents.{int(time.time())}.*")):
            time.sleep(1 - time.time() % 1)  # Files are read in the order of their names, which count seconds.
        self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=redo_from if history is None else None)
        with atomic(folder / "metrics.jsonl") as file:
            for row in read_rows(folder) if history is None else history:
                if row["step"] < redo_from or (row["step"] == step and "loss" in row):
                    file.write(json.dumps(row).encode() + b"\n")
                    if history is not None or row["step"] >= redo_from:
                        self._draw(row)
        self._file = (folder / "metrics.jsonl").open("a", buffering=1, encoding="utf-8")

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

    def summary(self, settings: dict[str, Any], results: dict[str, float]) -> None:
        """The run's line in TensorBoard's table of hyper-parameters."""
        if self.folder:
            shutil.rmtree(self.folder / "tensorboard" / "summary", ignore_errors=True)
            plain = {key: x if isinstance(x, int | float) else str(x) for key, x in flatten(settings).items()}
            self._board.add_hparams(plain, results, run_name="summary")

    def flush(self) -> None:
        if self.folder:
            rows, self._undrawn = self._undrawn, []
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
