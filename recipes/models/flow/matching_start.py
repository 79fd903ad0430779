"""First weights with which HPLFlowNet already matches, so that training has only to improve on that.

From random weights it settles on zero flow, or on a prior, for thousands of steps: its features are then mostly
absolute positions, and comparing those tells nothing.
"""

# Axes: F offsets in a kernel, C channels.

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from recipes.models.flow.lattice import displacements
from recipes.models.flow.layers import Correlation, Stack

VOTES = 6
"""The first channels carry the flow along +x, +y, +z, −x, −y and −z, so that it passes through ReLUs."""
VOTE_GAIN = 2.0
RESIDUALS = 4
"""Channels that tell where an input lies in its cell."""


class Stage(Protocol):
    down: Stack
    up: Stack
    correlation: Correlation | None
    refine: Stack | None


@torch.no_grad()
def start_matching(embed: Stack, stages: Sequence[Stage], head: Stack) -> None:
    """Change random weights: features are occupancy, and each displacement votes by how little those differ."""
    correlations = [stage.correlation for stage in stages if stage.correlation]
    for correlation in correlations:
        *compared, of_source, of_target = correlation.match.kernel.weight.split(len(_weight(embed[-1])), dim=2)
        of_target.copy_(-of_source)
        for weight in compared:
            weight.zero_()
    if correlations[0].blur.kernel.weight.shape[1] < VOTES:  # Too narrow to carry them.
        return
    first = embed[0]
    _weight(first).zero_()
    first.get_parameter("bias").normal_(std=0.5)
    for stage, coarser in zip(stages, [*stages[1:], None], strict=True):
        down = stage.down.kernel.weight
        down[1:] = down[..., :RESIDUALS] = 0
        down.mul_(len(down) ** 0.5)
        before = RESIDUALS * bool(coarser)
        if stage.correlation:
            _vote(stage, before)

        # On the way up, neighbours' votes are averaged, with those of the coarser level and of this one.
        up = stage.up.kernel.weight
        up[..., :before] = up[..., -down.shape[1] :] = 0
        up[:] = up[0] * 2 / len(up) ** 0.5
        starts = [RESIDUALS] if coarser else []
        if stage.correlation:
            starts.append(before + (coarser.up.kernel.weight.shape[1] if coarser else 0))
        _pass_on(up, starts, 1.5 / len(up))
        for layer in list(stage.up)[1:]:
            _pass_on(_weight(layer), [0])

    *hidden, last = map(_weight, head)
    for weight in hidden:
        _pass_on(weight, [0])
    last.zero_()
    last[:, :VOTES] = torch.cat([torch.eye(3), -torch.eye(3)], dim=1)


def _vote(stage: Stage, num_residuals: int) -> None:
    assert stage.correlation
    blur = stage.correlation.blur.kernel.weight
    steps = displacements(stage.correlation.displacement)  # [F, 3]
    blur[:] = (steps @ torch.randn(3, blur.shape[1]))[..., None] / blur.shape[2]
    blur[:, :VOTES] = VOTE_GAIN * torch.cat([-steps, steps], dim=1)[..., None] / blur.shape[2]
    for layer in list(stage.correlation.blur)[1:]:
        _pass_on(_weight(layer), [0])
    for index, layer in enumerate(stage.refine or []):
        start = 0 if index else num_residuals
        _weight(layer)[:, :start] = 0
        _pass_on(_weight(layer), [start])


def _pass_on(weight: Tensor, starts: list[int], gain: float = 1.0) -> None:
    """Make the first outputs of a […, C′, C] weight the sum of the votes that begin at these inputs."""
    weight[..., :VOTES, :] = 0
    for start in starts:
        weight[..., :VOTES, start : start + VOTES] = gain * torch.eye(VOTES)


def _weight(layer: nn.Module) -> Tensor:
    return layer.get_parameter("weight")
