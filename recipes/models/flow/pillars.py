"""A small network for LiDAR in streets: pillars, local correlation, and a vote on each object's motion.

Like DeFlow (Zhang et al. 2024) it looks from above at what stands on the ground, after the sensor's motion is taken
out. Only pillars that have points are worked on, and no layer sees where a pillar is, so all that it can learn is to
compare the clouds.
"""

# Axes: N source points, P pillars, Q patches of source pillars, K neighbours, D displacements, C channels.

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from common.spec import Settings
from recipes.models.flow.motions import MOVING
from recipes.models.flow.pillar_grid import NUM_INPUTS, NUM_NEIGHBOURS, Grid

SCOPES = 4
"""Votes are counted in a patch, among its neighbours, among theirs, and in its whole connected piece."""


class PillarSpec(Settings):
    cell: float = Field(default=0.3, ge=0.05, le=2)
    """The side of a pillar, in metres."""
    radius: int = Field(default=11, ge=1, le=32)
    """A pillar is compared with those up to this many away. Times `cell`, it is the most that an object may move."""
    width: int = Field(default=32, ge=4, le=512)
    """Channels of a pillar's features."""


@dataclass
class Votes:
    """What the network makes of a pair."""

    patches: Tensor
    """[N] the patch of each source point; Q for a point too high to be seen."""
    logits: Tensor
    """[Q, D] of each displacement, in rows of x and columns of z."""
    motions: Tensor
    """[Q, 2] x and z of the motion, if it moves."""
    moves: Tensor
    """[Q] logits of its moving at all."""
    spec: PillarSpec

    @property
    def flow(self) -> Tensor:
        """[N, 3]. Exactly zero where a patch is more likely still than not; the gradient is that of its chance."""
        chance = self.moves.sigmoid()
        x, z = (self.motions * ((chance > 0.5) + (chance - chance.detach()))[:, None]).T
        return F.pad(torch.stack([x, 0 * x, z], dim=1), (0, 0, 0, 1)).index_select(0, self.patches)

    def losses(self, true_flow: Tensor) -> dict[str, Tensor]:
        """From the [N, 3] flow without the sensor's motion. Each patch counts by the root of its number of points."""
        count = len(self.moves)
        radius = self.spec.radius
        sums = true_flow.new_zeros(count + 1, 4).index_add_(0, self.patches, F.pad(true_flow, (0, 1), value=1))[:-1]
        truth = sums[:, :3:2] / sums[:, 3:]
        weights = sums[:, 3].sqrt()
        speeds = truth.norm(dim=1)
        moving = speeds > MOVING
        # Objects that move are few, and they are what there is to learn from.
        of_moving = weights * moving
        weights = weights * (1 + moving)
        of_moving = of_moving / (of_moving.sum() + 20)
        weights = weights / weights.sum().clamp(min=1)
        steps = torch.arange(-radius, radius + 1, device=truth.device)
        x, z = (1 - ((truth / self.spec.cell).clamp(-radius, radius)[..., None] - steps).abs()).relu().unbind(dim=1)
        missed = F.cross_entropy(self.logits, (x[:, :, None] * z[:, None]).flatten(1), reduction="none")
        mistaken = F.binary_cross_entropy_with_logits(self.moves, moving.float(), reduction="none")
        return {
            "matching": 0.3 * (missed * (of_moving + 0.3 * weights)).sum(),
            "motion": ((self.motions - truth).norm(dim=1) * of_moving).sum(),
            "moving": 2 * (mistaken * weights).sum(),
        }


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.LeakyReLU(0.1), nn.Linear(hidden, outputs))


def gather(rows: Tensor, indices: Tensor) -> Tensor:
    """`rows[indices]`, with a quicker gradient."""
    return rows.index_select(0, indices.flatten()).view(*indices.shape, *rows.shape[1:])


def sum_by(rows: Tensor, groups: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count, *rows.shape[1:]).index_add(0, groups, rows)


class Convolution(nn.Module):
    """3×3 on pillars that have points. A missing neighbour has the index P."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(9 * inputs, outputs)
        self.norm = nn.LayerNorm(outputs)

    def forward(self, features: Tensor, around: Tensor) -> Tensor:
        return F.leaky_relu(self.norm(self.linear(gather(F.pad(features, (0, 0, 0, 1)), around).flatten(1))), 0.1)


def _in_each_scope(rows: Tensor, attention: Tensor, grid: Grid) -> Tensor:
    """[Q, SCOPES, C] sums of the patches' [Q, C] rows."""
    sums = [rows]
    for _ in range(2):
        sums.append(sums[-1] + F.embedding_bag(grid.neighbours, sums[-1], per_sample_weights=attention, mode="sum"))
    return torch.stack([*sums, gather(sum_by(rows, grid.pieces, len(rows)), grid.pieces)], dim=1)


class PillarFlow(nn.Module):
    def __init__(self, spec: PillarSpec) -> None:
        super().__init__()
        self.spec = spec
        width = spec.width
        self.own = Convolution(NUM_INPUTS, width)
        self.own_wider = Convolution(width, width)
        self.change = Convolution(2 * NUM_INPUTS, width)
        self.change_wider = Convolution(width, width)
        self.embed = mlp(4 * width, 2 * width, 12)
        self.describe = mlp(4 * width + 1, 2 * width, width)
        self.attend = mlp(2 * width + 5, width, 1)
        self.mix = mlp(SCOPES * (width + 1), 2 * width, SCOPES)
        self.head = mlp(SCOPES * (width + 1 + 10) + 6, 4 * width, 3)

    def forward(
        self, sources: list[Tensor], targets: list[Tensor], votes: bool = False, grids: Sequence[Grid | None] = ()
    ) -> list[Tensor] | list[Votes]:
        """The [N, 3] flow of each [N, 3] source towards its target; or the `votes` that it comes from.

        Unless their `grids` are given, the clouds go back to the host for those.
        """
        found = [self._vote(grid or self._grid(a, b)) for a, b, grid in zip_longest(sources, targets, grids)]
        return found if votes else [x.flow for x in found]

    def _grid(self, source: Tensor, target: Tensor) -> Grid:
        clouds: list[np.ndarray] = [x.detach().float().cpu().numpy() for x in (source, target)]
        return Grid.of(clouds[0], clouds[1], self.spec.cell, self.spec.radius, source.device)

    def _vote(self, grid: Grid) -> Votes:
        count = len(grid.pieces)
        side = 2 * self.spec.radius + 1

        # What each pillar looks like, and how its surroundings differ in the other cloud.
        own = self.own(grid.inputs, grid.around)
        both = torch.cat([grid.inputs, gather(F.pad(grid.inputs, (0, 0, 0, 1)), grid.twins)], dim=1)
        change = self.change(both, grid.around)
        wider = self.own_wider(own, grid.farther), self.change_wider(change, grid.farther)
        features = torch.cat([own, change, *wider], dim=1)  # [P, 4·C]

        # Each source pillar votes for the displacements that lead to a target pillar like it.
        embedded = self.embed(features).float()
        likeness = (gather(embedded, grid.voters) * gather(embedded, grid.matches)).sum(dim=1).sigmoid()
        votes = sum_by(likeness, grid.ballots, count * side**2).view(count, -1)  # [Q, D]

        # The patches of one object share their votes, since one side of a car does not tell how far it has gone.
        described = self.describe(torch.cat([features, grid.is_target[:, None]], dim=1)).float()
        described = sum_by(described, grid.patch_of_pillar, count + 1)[:-1] / grid.sizes[:, None].sqrt() / 3
        pairs = [described[:, None].expand(-1, NUM_NEIGHBOURS, -1), gather(described, grid.neighbours), grid.relations]
        attention = self.attend(torch.cat(pairs, dim=2))[..., 0].float().sigmoid() * grid.relations[..., 0]  # [Q, K]
        sums = _in_each_scope(
            torch.cat([described, torch.ones_like(described[:, :1])], dim=1) * grid.sizes[:, None], attention, grid
        )
        sizes = sums[..., -1:]  # [Q, SCOPES, 1]
        context = torch.cat([sums[..., :-1] / sizes, sizes.log() / 3], dim=2).flatten(1)
        votes = _in_each_scope(votes, attention, grid)
        with torch.autocast(votes.device.type, enabled=False):
            logits = ((15 * F.softplus(self.mix(context))[..., None] / sizes).mT @ votes)[:, 0]  # [Q, D]

        # The winner and the eight around it give the motion to less than a pillar.
        winner = logits.argmax(dim=1)
        best = torch.stack([winner // side, winner % side], dim=1).clamp(1, side - 2)
        window = best[:, None] + torch.cartesian_prod(*[torch.arange(-1, 2, device=best.device)] * 2)  # [Q, 9, 2]
        cells = F.pad(window[..., 0] * side + window[..., 1], (0, 1), value=side**2 // 2)  # and no displacement
        chances = logits.log_softmax(dim=1).gather(1, cells)
        motions = (chances[:, :9].softmax(dim=1)[..., None] * (window - self.spec.radius)).sum(dim=1) * self.spec.cell
        shares = votes.gather(2, cells[:, None].expand(-1, SCOPES, -1)) / sizes
        sure = torch.stack([chances[:, :9].logsumexp(dim=1), chances[:, 9], motions.norm(dim=1)], dim=1)
        seen = [context, 3 * shares.flatten(1), motions.detach(), sure.detach().tanh(), sure[:, 1:2].detach() / 10]
        outputs = self.head(torch.cat(seen, dim=1)).float()
        return Votes(grid.patch_of_point, logits, motions + 0.2 * outputs[:, :2], outputs[:, 2], self.spec)
