"""Checkpoints: folders of safetensors that appear whole or not at all, and are checked when read."""

import json
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from common.console import log
from common.errors import UserError, reading, some
from common.files import atomic_folder, write_bytes, write_json
from common.metrics import read_rows
from common.serialization import pack, to_safetensors, unpack

FORMAT_VERSION = 1
MAX_STATE_BYTES = 256 << 20

Upgrade = Callable[[dict[str, Any]], dict[str, Any]]
"""`RunSpec.upgraded`. A stored spec goes through it as it is read, so nothing else meets an earlier release's keys."""


class NewerFormat(UserError):
    """Not damage: such a checkpoint must never be passed over."""


@dataclass
class Checkpoint:
    """A run at one step, on the CPU."""

    model: dict[str, Tensor]
    optimizer: dict[str, Tensor]
    """Keyed `<parameter>/<moment>`. Rates come from the spec and are not stored."""
    state: dict[str, Any]
    """`step`, `clock`, `spec` and whatever else is not a tensor."""
    path: Path
    history: list[dict[str, Any]] = field(default_factory=list)
    """Rows for metrics.jsonl, if the checkpoint comes from outside the run."""
    extras: dict[str, Tensor] = field(default_factory=dict)
    """The tensors of `extra_state`."""
    extras_were_read: bool = False
    is_continued: bool = False
    """Whether it is of the run that goes on training from it."""

    @property
    def step(self) -> int:
        return self.state["step"]

    def part(self, name: str) -> "Checkpoint":
        """The weights of one submodule."""
        weights = {key.removeprefix(f"{name}."): x for key, x in self.model.items() if key.startswith(f"{name}.")}
        return Checkpoint(weights, {}, self.state, self.path)

    def extra_state(self) -> dict[str, Any]:
        """The rest: `weights` outside the model, `optimizers`, and `registered` pairs of class name and state."""
        self.extras_were_read = True
        return self._extra_state()

    def registered(self) -> dict[str, Any]:
        """By class name, the states that were registered for checkpointing."""
        return dict(self._extra_state()["registered"])

    def _extra_state(self) -> dict[str, Any]:
        return unpack(self.state.get("extras"), self.extras) or {"weights": {}, "optimizers": [], "registered": []}

    def set_extra_state(self, extras: dict[str, Any]) -> None:
        self.extras = {}
        self.state["extras"] = pack(extras, self.extras)

    def tell_of_unread_weights(self) -> None:
        if not self.extras_were_read and (weights := self.extra_state()["weights"]):
            log.info(
                f"{self.path} has {len(weights)} trained tensors outside the model, which this command did not load. "
                "If it needs them, take them from checkpoint.extra_state(), or make them part of the model."
            )

    def rows(self) -> list[dict[str, Any]]:
        """What was logged up to this step."""
        if "shared" in self.state:
            return []
        aside = self.path.parent.name.startswith("set-aside-")  # That folder has a copy of the log as it was.
        folder = self.path.parent if aside else self.path.parent.parent
        return self.history or [row for row in read_rows(folder) if row["step"] <= self.step]

    def load_weights(self, model: nn.Module) -> None:
        """Strictly. A weight that has grown in training since it had its present shape grows again."""
        for name, tensor in model.state_dict(keep_vars=True).items():
            if name in self.model and self.state.get("grown", {}).get(name) == list(tensor.shape):
                tensor.data = tensor.new_empty(self.model[name].shape)
        if misfits := self._misfits(model):
            raise UserError(
                f"{self.path} does not fit the model that the spec describes: {some(misfits.values(), 3)}. "
                "Use the spec that it was trained with, or init_from to take the weights that fit."
            )
        model.load_state_dict(self.model)

    def load_weights_that_fit(self, model: nn.Module) -> None:
        misfits = self._misfits(model)
        fitting = {name: tensor for name, tensor in self.model.items() if name not in misfits}
        if not fitting:
            raise UserError(f"init_from: no tensor of {self.path} fits this model. Check the path and the spec.")
        model.load_state_dict(fitting, strict=False)
        log.info(f"Starting from {len(fitting)} tensors of {self.path}.")
        if misfits:
            log.info(f"init_from left out: {'; '.join(misfits.values())}.")

    def load_moments(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        moments: dict[str, dict[str, Tensor]] = {}
        for key, tensor in self.optimizer.items():
            name, moment = key.rsplit("/", 1)
            moments.setdefault(name, {})[moment] = tensor
        state = {index: moments[name] for index, name in enumerate(_names(model, optimizer)) if name in moments}
        optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})

    def _misfits(self, model: nn.Module) -> dict[str, str]:
        wanted = model.state_dict()
        misfits = {name: f"{name} is not in the model" for name in self.model if name not in wanted}
        for name, tensor in wanted.items():
            if name not in self.model:
                misfits[name] = f"{name} is not in the checkpoint"
            elif self.model[name].shape != tensor.shape:
                misfits[name] = f"{name} has shape {list(self.model[name].shape)}, not {list(tensor.shape)}"
        return misfits


def moments(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """The optimiser's state as `Checkpoint.optimizer` holds it."""
    names = _names(model, optimizer)
    states = optimizer.state_dict()["state"]
    entries = ((names[index], key, value) for index, state in states.items() for key, value in state.items())
    return {f"{name}/{key}": value for name, key, value in entries if name and isinstance(value, Tensor)}


def _names(model: nn.Module, optimizer: torch.optim.Optimizer) -> list[str | None]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [names.get(parameter) for group in optimizer.param_groups for parameter in group["params"]]


def write(checkpoint: Checkpoint) -> None:
    with atomic_folder(checkpoint.path) as partial:
        checksums = {}
        files = {"model": checkpoint.model, "optimizer": checkpoint.optimizer}
        for name, tensors in (files | ({"extras": checkpoint.extras} if checkpoint.extras else {})).items():
            content = to_safetensors(tensors)
            write_bytes(partial / f"{name}.safetensors", content)
            checksums[name] = zlib.crc32(content)
        write_json(partial / "state.json", {"format_version": FORMAT_VERSION, **checkpoint.state, "crc32": checksums})


def read_state(path: Path, upgrade: Upgrade = dict) -> dict[str, Any]:
    with reading(path / "state.json", "a checkpoint's state", MAX_STATE_BYTES):
        state = json.loads((path / "state.json").read_bytes())
        if state["format_version"] > FORMAT_VERSION:
            raise NewerFormat(
                f"{path} has format version {state['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade neural-3d-recipes."
            )
        if missing := {"step", "clock", "spec", "crc32"} - state.keys():
            raise ValueError(f"it has no {some(sorted(missing))}")
        kinds = {"step": int, "clock": dict, "spec": dict, "crc32": dict, "shared": dict}
        if odd := [key for key, kind in kinds.items() if key in state and not isinstance(state[key], kind)]:
            raise ValueError(f"its {some(odd)} is of the wrong type")
        state["spec"] = upgrade(state["spec"])
    return state


def tensor_files(state: dict[str, Any]) -> list[str]:
    """The stems of a checkpoint's safetensors files. A shared model has none for the optimiser."""
    return ["model", *["optimizer"] * ("shared" not in state), *{"extras"} & set(state["crc32"])]


def read(path: Path, upgrade: Upgrade = dict) -> Checkpoint:
    """The checkpoint in the folder `path`."""
    state = read_state(path, upgrade)
    tensors = {}
    for name in tensor_files(state):
        file = path / f"{name}.safetensors"
        with reading(file, "a checkpoint's tensors"):
            content = file.read_bytes()
            if zlib.crc32(content) != state["crc32"][name]:
                raise ValueError("it is cut short or changed: its checksum differs")
            tensors[name] = safetensors.torch.load(content)
    return Checkpoint(tensors["model"], tensors.get("optimizer", {}), state, path, extras=tensors.get("extras", {}))


class CheckpointFolder:
    """A run's `checkpoints` folder."""

    def __init__(self, folder: Path, upgrade: Upgrade = dict) -> None:
        self.folder = folder
        self.upgrade = upgrade

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(0|[1-9]\d*)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def latest(self) -> Checkpoint | None:
        return self._first_whole(self.steps()[::-1])

    def best(self) -> Checkpoint:
        if checkpoint := self._first_whole(self._ranking()):
            return checkpoint
        raise UserError(
            f"{self.folder}: no checkpoint has been scored on validation data, so none is best. Train with eval_every "
            "and with validation data apart from the test split, or name a step."
        )

    def at(self, step: int) -> Checkpoint:
        if step not in self.steps():
            raise UserError(f"{self.folder} has no step {step}. It has: {some(self.steps(), 50) or 'none'}.")
        return read(self.path(step), self.upgrade)

    def epoch_ends(self) -> dict[int, int]:
        """By epoch, the steps of the checkpoints that end one."""
        return {s["clock"]["epochs_done"]: step for step, s in self._states() if s["clock"]["items_done"] == 0}

    def update_state(self, step: int, **entries: Any) -> None:
        write_json(self.path(step) / "state.json", read_state(self.path(step)) | entries)

    def prune(self, keep: int, also: int | None = None) -> None:
        """Delete all but the newest `keep`, the best, the snapshots and the step `also`."""
        snapshots = [also, *(step for step, state in self._states() if state.get("snapshot"))]
        doomed = self.folder / ".deleting"
        for step in set(self.steps()[:-keep]) - {*snapshots, *self._ranking()[:1]}:
            shutil.rmtree(doomed, ignore_errors=True)
            self.path(step).rename(doomed)  # So that nobody meets half a checkpoint.
        for leftover in [doomed, *self.folder.glob(".*.partial")]:  # A killed run may have left one.
            shutil.rmtree(leftover, ignore_errors=True)

    def set_aside(self, after: int) -> Path | None:
        """Move the checkpoints past step `after` out of the way of a run that goes back. Returns where to."""
        later = [step for step in self.steps() if step > after]
        if not later:
            return None
        aside = next(path for k in count(1) if not (path := self.folder / f"set-aside-{k}").exists())
        aside.mkdir()
        for step in reversed(later):
            self.path(step).rename(aside / f"step-{step}")
        return aside

    def _states(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for step in self.steps():
            try:
                yield step, read_state(self.path(step))
            except NewerFormat:
                raise
            except UserError:
                continue  # Damage is reported when the checkpoint is wanted.

    def _ranking(self) -> list[int]:
        return [step for _, step in sorted((s["error"], step) for step, s in self._states() if "error" in s)]

    def _first_whole(self, steps: list[int]) -> Checkpoint | None:
        for step in steps:
            try:
                return read(self.path(step), self.upgrade)
            except NewerFormat:
                raise
            except UserError as error:
                log.warning(f"Passing over the damaged checkpoint step-{step}. {error}")
        return None
