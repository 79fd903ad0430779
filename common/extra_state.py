"""All that a recipe has prepared or registered with Accelerate, besides its model and its optimiser's moments.

`accelerator.save_state` saves the same things, but pickles them, and for a fixed number of processes.
"""

import gc
from itertools import zip_longest
from typing import Any
from weakref import WeakSet

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from common import checkpoints
from common.checkpoints import Checkpoint
from common.console import log
from common.errors import UserError
from common.serialization import pack


class ExtraState:
    """Make it before anything is restored or trained: it notes what the recipe starts from."""

    def __init__(self, accelerator: Accelerator, model: nn.Module, optimizer: Optimizer) -> None:
        self.accelerator = accelerator
        self.model = model
        self._optimizers = list({id(_inner(x)): _inner(x) for x in [optimizer, *accelerator._optimizers]}.values())
        self._num_prepared = len(accelerator._optimizers)
        self._first_groups = [[_options(group) for group in x.param_groups] for x in self._optimizers]
        self._first_shapes = {name: list(x.shape) for name, x in self._all_weights().items()}
        self._first_settings = [_settings(x) for x in self.registered()]
        self._stepped: list[Optimizer] = []
        self._strangers = WeakSet(x for x in gc.get_objects() if issubclass(type(x), Optimizer))
        """Those that outlive a step: all that are there before the first, and any that has stepped before."""

    @property
    def optimizers(self) -> list[Optimizer]:
        """The main one first. One that is prepared during training takes the place of that which it succeeds."""
        for new in map(_inner, self.accelerator._optimizers[self._num_prepared :]):
            live = {x for model in (self.model, *self.accelerator._models) for x in model.parameters()}
            for index, old in enumerate(self._optimizers):
                if set(_parameters(old)) & set(_parameters(new)) or not live & set(_parameters(old)):
                    self._optimizers[index] = new
                    break
            else:
                self._optimizers.append(new)
        self._num_prepared = len(self.accelerator._optimizers)
        return self._optimizers

    def grown(self) -> dict[str, list[int]]:
        """The first shape of each weight that has another by now."""
        shapes = {name: list(x.shape) for name, x in self._all_weights().items()}
        return {name: shape for name, shape in self._first_shapes.items() if shapes.get(name, shape) != shape}

    def pack(self, tensors: dict[str, Tensor]) -> Any:
        stored = set(self.model.parameters())
        optimizers = []
        for index, optimizer in enumerate(self.optimizers):
            states = {
                k: {key: x for key, x in state.items() if index or not (p in stored and isinstance(x, Tensor))}
                for k, p in enumerate(_parameters(optimizer))
                if (state := optimizer.state.get(p))
            }
            first = dict(enumerate(self._first_groups[index] if index < len(self._first_groups) else []))
            groups = [
                {key: x for key, x in _options(group).items() if key == "initial_lr" or first.get(k, {}).get(key) != x}
                for k, group in enumerate(optimizer.param_groups)
            ]
            optimizers.append({"state": {k: state for k, state in states.items() if state}, "groups": groups})
        state = {
            "weights": self._others().state_dict(),
            "optimizers": optimizers,
            "registered": [(type(x).__name__, x.state_dict()) for x in self.registered()],
            "first_settings": self._first_settings,
            "first_rates": self._first_rates(),
        }
        try:
            return pack(state, tensors, "state")
        except TypeError as error:
            raise UserError(
                f"A checkpoint holds tensors, numbers, text and collections of them, and {error}. "
                "Leave it out of the state_dict of what was prepared or registered."
            ) from None

    def restore(self, start: Checkpoint, optimizer_state: bool) -> None:
        """Call it after the model's weights and moments are loaded."""
        self._first_shapes |= start.state.get("grown", {})
        stored = start.extra_state()
        if weights := stored["weights"]:
            grown = {name.removeprefix("extra/"): shape for name, shape in start.state.get("grown", {}).items()}
            Checkpoint(weights, {}, {"grown": grown}, start.path).load_weights(self._others())
        elif fresh := list(self._others().state_dict()):
            raise UserError(
                f"{start.path} has nothing for {len(fresh)} weights outside the model. Use the recipe that it was "
                "trained with, or start another --run with init_from."
            )
        scheduled = False
        for optimizer, saved in zip(self.optimizers, stored["optimizers"], strict=False):
            if saved["state"] and optimizer_state:
                whole = optimizer.state_dict()
                merged = {k: whole["state"].get(k, {}) | x for k, x in saved["state"].items()}
                optimizer.load_state_dict(whole | {"state": whole["state"] | merged})
            if len(saved["groups"]) > len(optimizer.param_groups):
                raise UserError(
                    f"{start.path} has more parameter groups than the optimiser begins with. Give it all of them from "
                    "the start, or start another --run with init_from."
                )
            for group, options in zip(optimizer.param_groups, saved["groups"], strict=False):
                group.update(options)
                scheduled |= bool(self.registered() and options.keys() & {"lr", "initial_lr"})
        for was, now in zip(stored.get("first_rates", ()), self._first_rates(), strict=False):
            if scheduled and was != now:
                raise UserError(
                    f"The scheduler in {start.path} began with a learning rate of {was:g}, so {now:g} would have "
                    "no effect. Set that back, or start another --run with init_from."
                )
        waiting: list[Any] = list(zip_longest(stored["registered"], stored.get("first_settings", ()), fillvalue={}))
        for registered, today in zip(self.registered(), self._first_settings, strict=True):
            kind = type(registered).__name__
            if (index := next((k for k, ((name, _), _) in enumerate(waiting) if name == kind), None)) is None:
                log.info(f"{start.path} has nothing for the {kind}, which starts afresh.")
                continue
            (_, state), first = waiting.pop(index)
            # What training left alone and the recipe now builds otherwise, such as a schedule's length, is today's.
            changed = {key: x for key, x in today.items() if key in first and state.get(key) == first[key] != x}
            registered.load_state_dict(state | changed if changed else state)
        unused = [name for (name, _), _ in waiting] + ["optimiser"] * (len(stored["optimizers"]) - len(self.optimizers))
        for name in unused:
            log.info(f"The {name} in {start.path} is no longer used.")

    def watch_optimizers(self) -> torch.utils.hooks.RemovableHandle:
        """Lets `refuse_what_would_be_lost` see optimisers that Accelerate does not know."""
        return register_optimizer_step_post_hook(lambda optimizer, *_: self._stepped.append(optimizer))

    def refuse_unprepared(self) -> None:
        """Before the first step."""
        if self._optimizers[0] not in map(_inner, self.accelerator._optimizers):
            raise _lost(f"The {type(self._optimizers[0]).__name__} optimiser")
        self.refuse_what_would_be_lost()

    def refuse_what_would_be_lost(self) -> None:
        """Before a step is counted. An optimiser that lives for less than a step loses nothing."""
        prepared = {*self.optimizers, *map(_inner, self.accelerator._optimizers)}
        stepped = [x for x in self._stepped if x not in prepared]
        self._stepped = []
        if lost := [x for x in stepped if x in self._strangers]:
            raise _lost(f"A {type(lost[0]).__name__} optimiser")
        self._strangers.update(stepped)
        if any("initial_lr" in x.param_groups[0] for x in self.optimizers) and not self.registered():
            raise _lost("A learning rate scheduler")
        if late := self.registered()[len(self._first_settings) :]:
            raise _lost(f"A {type(late[0]).__name__}")
        if any(len(x.param_groups) > len(first) for x, first in zip(self.optimizers, self._first_groups, strict=False)):
            raise UserError("A parameter group was added in training, and a resumed run would lack it. Add it first.")

    def registered(self) -> list[Any]:
        schedulers = (x.scheduler for x in self.accelerator._schedulers)
        return list({id(x): x for x in (*schedulers, *self.accelerator._custom_objects)}.values())

    def _first_rates(self) -> list[Any]:
        return [group.get("initial_lr", group.get("lr")) for groups in self._first_groups for group in groups]

    def _others(self) -> nn.Module:
        """Prepared models that are no part of the main one, and optimised tensors that are in no model."""
        parts = set(self.model.modules())
        models = nn.ModuleList(x for x in dict.fromkeys(self.accelerator._models) if x not in parts)
        known = {*self.model.parameters(), *models.parameters()}
        loose = dict.fromkeys(x for optimizer in self.optimizers for x in _parameters(optimizer) if x not in known)
        return nn.ModuleDict({"models": models, "tensors": nn.ParameterList(loose)})

    def _all_weights(self) -> dict[str, Tensor]:
        return self.model.state_dict() | self._others().state_dict(prefix="extra/")

    def moments(self) -> dict[str, Tensor]:
        return checkpoints.moments(self.model, self.optimizers[0])


def _lost(name: str) -> UserError:
    return UserError(
        f"{name} was not prepared, so a resumed run would differ. Pass it to accelerator.prepare, or register it for "
        "checkpointing, before the Checkpointer."
    )


def _inner(optimizer: Any) -> Optimizer:
    return getattr(optimizer, "optimizer", optimizer)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [x for group in optimizer.param_groups for x in group["params"]]


def _settings(registered: Any) -> dict[str, Any]:
    state = registered.state_dict()
    return {key: x for key, x in state.items() if isinstance(x, int | float | str)} if isinstance(state, dict) else {}


def _options(group: dict[str, Any]) -> dict[str, Any]:
    return {key: x.item() if isinstance(x, Tensor) else x for key, x in group.items() if not key.startswith("param")}
