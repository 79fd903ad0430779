"""Pruning faint splats, and splitting those that the photos pull at hardest."""

# Axes: N splats, M of them that are split.

import torch
from torch import Tensor, nn

from recipes.models.splats.formulas import Gaussians
from recipes.models.splats.model import Splats
from recipes.models.splats.plain import arms

FAINT = 0.02
MEMORY = 0.5
"""The share of the pull that is kept after a round, for captures with more photos than a round has steps."""
FASTEST = 0.3
"""At most this share of the splats is split in one round."""


def keep_up(model: Splats, optimizer: torch.optim.Optimizer, step: int, last_step: int, most: int) -> None:
    """Prune and split, if that is due after `step` steps. Each round takes an equal stride towards `most` splats."""
    spec = model.spec
    if step % spec.grow_every == 0 and step <= spec.grow_until * last_step:
        rounds = max(1, 1 + int(0.8 * spec.grow_until * last_step - step) // spec.grow_every)
        regrow(model, optimizer, min(spec.budget, round(len(model) * max(1, most / len(model)) ** (1 / rounds))))


@torch.no_grad()
def regrow(model: Splats, optimizer: torch.optim.Optimizer, target: int) -> None:
    """One round, which ends with `target` splats if it can. Nothing in it is random."""
    opacities = model.opacities[0]
    kept = _largest(opacities, min(target, max(1, int((opacities.sigmoid() > FAINT).sum()))))
    pull = model.pull[kept]
    split = _largest(pull, min(target - len(kept), 1 + int(FASTEST * len(kept)), int((pull > 0).sum())))
    parents = torch.cat([kept, kept[split]])
    children = Gaussians(*(x[:, parents] for x in model.gaussians))
    halves = torch.cat([split, torch.arange(len(kept), len(parents), device=split.device)])
    _halve(children, halves)

    for name, values in children._asdict().items():
        old, new = getattr(model, name), nn.Parameter(values)
        if state := optimizer.state.pop(old, None):
            optimizer.state[new] = {key: x[:, parents] if x.ndim else x for key, x in state.items()}
        for group in optimizer.param_groups:
            group["params"] = [new if x is old else x for x in group["params"]]
        setattr(model, name, new)
    model.pull = (MEMORY * model.pull[parents]).index_fill(0, halves, 0)


def _largest(values: Tensor, count: int) -> Tensor:
    """Their places in rising order, so that rounding, which may swap two near-equal values, moves no splat."""
    return values.argsort(descending=True, stable=True)[:count].sort().values


def _halve(splats: Gaussians, halves: Tensor) -> None:
    """Move the [2·M] copies of M splats apart along their longest axes, so that each pair looks much as one did."""
    chosen = Gaussians(*(x[:, halves] for x in splats))
    longest = chosen.scales.argmax(dim=0)
    arm = arms(chosen)[torch.arange(len(halves), device=halves.device), :, longest].T
    arm[:, : len(halves) // 2] *= -1
    splats.positions[:, halves] += 0.7 * arm
    splats.scales[:, halves] += torch.full_like(arm, 0.9).scatter(0, longest[None], 0.62).log()
    splats.opacities[:, halves] = (0.8 * chosen.opacities.sigmoid()).logit(1e-6)
