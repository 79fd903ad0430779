"""A pair as a network is given it."""

# Axes: N source points, M target points.

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from recipes.models.flow.alignment import Aligned, Registration
from recipes.models.flow.hplflownet import NetworkSpec
from recipes.models.flow.pair import Pair
from recipes.models.flow.pillar_grid import Grid
from recipes.models.transfers import send


class TaskSpec(Protocol):
    rigid_first: bool
    network: NetworkSpec

    @property
    def needs_ground(self) -> bool: ...


def register(pair: Pair, refine: bool = True) -> Registration:
    """Unless asked to `refine` them, the pair's poses are taken to fit its clouds."""
    return Registration.between(pair.source, pair.target, pair.has_ground, pair.ego_motion, refine)


@dataclass
class Task:
    """What the network is given of a pair, on its device."""

    source: Tensor
    """[N, 3], moved by `rigid`."""
    target: Tensor
    rigid: Tensor
    """[N, 3] the part of the flow that is known beforehand."""
    non_ground: tuple[Tensor, Tensor]
    """Rows of the source and of the target that are not ground, if that was asked; else all."""
    shown: tuple[Tensor, Tensor]
    """Rows that the network sees."""
    truth: Tensor | None
    """[N, 3] the true flow on top of `rigid`, if the pair has labels."""
    grid: Grid | None
    """Of those rows, to train the pillar network on, if that was asked."""

    @classmethod
    def of(
        cls, spec: TaskSpec, pair: Pair, device: torch.device, aligned: Aligned | None = None, with_grid: bool = False
    ) -> "Task":
        """Unless it is `aligned` already, that is done by the pair's poses, or else by ICP. It waits for no device."""
        is_pillars = spec.network.kind == "pillars"
        everything = [np.arange(len(cloud)) for cloud in (pair.source, pair.target)]
        rigid = np.zeros_like(pair.source)
        non_ground = everything
        if spec.needs_ground:
            if aligned is None and (pair.ego_motion is not None or is_pillars):
                aligned = register(pair, refine=False)
            aligned = aligned or Aligned.of(pair.source, pair.target, pair.has_ground)
            rigid = aligned.rigid if spec.rigid_first else rigid
            non_ground = (
                list(map(np.flatnonzero, aligned.non_ground)) if all(map(np.any, aligned.non_ground)) else everything
            )
        shown = non_ground if spec.rigid_first else everything
        moved = pair.source + rigid
        grid = None
        if with_grid:
            pillars = spec.network.pillars
            grid = Grid.of(moved[shown[0]], pair.target[shown[1]], pillars.cell, pillars.radius, device)
        source, target, known, *rows = (send(x, device) for x in (moved, pair.target, rigid, *non_ground, *shown))
        truth = None if pair.flow is None else send(pair.flow, known) - known
        return cls(source, target, known, (rows[0], rows[1]), (rows[2], rows[3]), truth, grid)

    @property
    def shown_truth(self) -> Tensor:
        assert self.truth is not None
        return self.truth[self.shown[0]]

    @staticmethod
    def shown_clouds(tasks: list["Task"]) -> tuple[list[Tensor], list[Tensor]]:
        """The sources and the targets, as a network takes them."""
        return [task.source[task.shown[0]] for task in tasks], [task.target[task.shown[1]] for task in tasks]
