"""What moves between two aligned clouds without ground: clusters, a motion for each, and a test that it is real."""

# Axes: N source points, C clusters, H hypotheses.

from dataclasses import dataclass, replace

import numpy as np
from pydantic import Field, PositiveFloat

from common.spec import Settings
from recipes.models.flow.clusters import SQUASH, Groups, cluster
from recipes.models.flow.evidence import has_moved, least_motions
from recipes.models.flow.fitting import Cloud, Motions, Probes, fit
from recipes.models.flow.motions import MOVING
from recipes.models.flow.rigid import GROUND_THICKNESS, thin
from recipes.models.flow.search import best_shifts
from recipes.models.flow.surfaces import nearest, tree_of

MIN_POINTS = 10
PROBES, MANY_PROBES = 48, 400
"""The points of a thing that choose among its motions, and those that fit the chosen one."""
STARTS = 2
"""Shifts from the search that are tried for each thing, beside standing still."""
MIN_HEIGHT, MAX_HEIGHT, MAX_CLEARANCE = 0.2, 4.5, 1.2
NEAR = 1.5
"""Metres within which two clusters may be parts of one thing."""
FAST = 0.3


class LabelFreeSpec(Settings):
    reach: PositiveFloat = 0.4
    """Metres of gap beyond which a point is taken to have no counterpart, and hardly pulls."""
    max_motion: float = Field(default=3.5, gt=0, le=10)
    """The farthest that a thing moves between two sweeps, in metres, the sensor's own motion apart."""
    link: PositiveFloat = 0.4
    """Points this close belong to one thing. A further 1 % of their distance from the sensor is allowed."""
    max_size: PositiveFloat = 20.0
    """Nothing longer than this moves."""
    min_gain: float = Field(default=0.15, ge=0, lt=1)
    """A thing moves only if that takes this share off its loss, and the gain is too steady to be chance."""
    steps: int = Field(default=40, ge=0, le=10_000)
    """The most steps in fitting a thing's motion."""
    teacher_decay: float = Field(default=0.99, ge=0, le=1)
    """loss: teacher: the share of its weights that the teacher keeps at each step. The rest are the student's."""


def own_motions(
    source: Cloud, heights: np.ndarray, target: Cloud, spec: LabelFreeSpec, guess: np.ndarray | None = None
) -> np.ndarray:
    """[N, 3] flow, rigid in each thing and zero in what stands still.

    Args:
        heights: [N] over the ground.
        guess: [N, 3] flow that takes the place of the search. A thing that it moves needs half the evidence.
    """
    clusters = cluster(source.points, spec.link)
    things = Things(source, target, Groups(clusters, clusters.max() + 1), spec)
    free, small = things.could_move(heights)
    probes = things.probes(PROBES, free)
    near, near_costs = things.best_of(probes, np.flatnonzero(free), np.zeros((free.sum(), 3)))
    suspects, shifts = things.searched(probes) if guess is None else things.guessed(guess, free)
    far, far_costs = things.best_of(probes, suspects, shifts)
    motions = far.where(far_costs < near_costs, near)

    least = least_motions(source, clusters, target, motions)
    still = Groups(probes.owners, len(free)).mean(probes.costs())
    wanted = (np.minimum(far_costs, near_costs) < (1 - spec.min_gain / 2) * still) & (motions.distances > least / 2)
    if not wanted.any():
        return np.zeros_like(source.points)
    parents, motions = things.merged(motions, wanted & (motions.distances > FAST))
    things, wanted = things.under(parents), wanted & (parents == np.arange(len(free)))
    motions, both = things.polished(motions, wanted)
    doubt = np.where(np.isin(np.arange(len(free)), suspects) & (guess is not None), 0.5, 1)
    resting = near.where(near.distances + 3 * np.abs(near.values[:, 3]) < least)
    moves = wanted & (motions.distances > least) & has_moved(motions, resting, both, spec.min_gain, doubt)
    if moves.any():
        parents = things.joined(motions.where(moves), moves, small)
        things = things.under(parents)
        if (grown := np.bincount(parents, minlength=len(free)) > 1).any():
            motions = things.polished(motions, grown)[0]
    owners = things.groups.owners
    return (motions.apply(source.points, owners) - source.points) * moves[owners, None]


@dataclass
class Things:
    source: Cloud
    target: Cloud
    groups: Groups
    """The source's points by cluster."""
    spec: LabelFreeSpec

    def under(self, parents: np.ndarray) -> "Things":
        """With each cluster's points given to its [C] parent."""
        return replace(self, groups=Groups(parents[self.groups.owners], self.groups.count))

    def probes(self, most: int, wanted: np.ndarray) -> Probes:
        rows = self.groups.sample(most, wanted)
        return Probes(self.source.points[rows], self.source.metrics(rows), self.groups.owners[rows], self.target)

    def could_move(self, heights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[C] flags of the clusters that may be a vehicle or a person on the ground; and of those small enough."""
        groups = self.groups
        width, height, length = (-groups.least(-x) - groups.least(x) for x in self.source.points.T)
        small = (np.hypot(width, length) <= self.spec.max_size) & (height <= MAX_HEIGHT)
        stands = (groups.least(heights) <= MAX_CLEARANCE) & (-groups.least(-heights) >= 2 * GROUND_THICKNESS)
        return small & stands & (groups.sizes >= MIN_POINTS) & (height >= MIN_HEIGHT), small

    def searched(self, probes: Probes) -> tuple[np.ndarray, np.ndarray]:
        """[H] clusters of which a part has no counterpart where it stands, and [H, 3] shifts that may explain that."""
        spec, is_lost = self.spec, self.target.match(probes.points)[0] > self.spec.reach / 2
        if not (suspect := Groups(probes.owners, self.groups.count).mean(is_lost) > 0.05).any():
            return np.zeros(0, int), np.zeros((0, 3))
        probes = probes.some(np.flatnonzero(suspect[probes.owners]))
        # What another cluster explains by standing still is not there to be moved onto.
        distances, rows = self.source.matches_of(self.target)
        free = self.target.points[(distances > spec.reach / 2) | suspect[self.groups.owners[rows]]]
        groups = Groups((suspect.cumsum() - 1)[probes.owners], int(suspect.sum()))
        shifts = best_shifts(probes.points, groups, free, spec.max_motion, STARTS)
        return np.flatnonzero(suspect).repeat(STARTS), shifts.reshape(-1, 3)

    def guessed(self, flow: np.ndarray, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[H] clusters of which an [N, 3] flow moves a third or more, and their [H, 3] mean shifts by it."""
        shares = self.groups.mean(moved := np.linalg.norm(flow, axis=1) >= MOVING)
        chosen = np.flatnonzero(free & (shares > 1 / 3))
        return chosen, self.groups.mean(flow * moved[:, None])[chosen] / shares[chosen, None]

    def best_of(self, probes: Probes, clusters: np.ndarray, shifts: np.ndarray) -> tuple[Motions, np.ndarray]:
        """Fit from each of the [H, 3] shifts of the [H] clusters. Returns each cluster's best, and its [C] costs."""
        count, middles = self.groups.count, self.groups.mean(self.source.points)
        tried, groups = probes.for_each(clusters, count)
        fitted = fit(Motions(middles[clusters], np.pad(shifts, [(0, 0), (0, 1)])), [tried], min(self.spec.steps, 6))
        # Of two motions that fit about alike, the shorter is likelier.
        costs = groups.mean(tried.costs(fitted)) + 0.3 * fitted.distances / np.sqrt(groups.sizes)
        values, least, order = np.zeros((count, 4)), np.full(count, np.inf), np.argsort(-costs, kind="stable")
        values[clusters[order]], least[clusters[order]] = fitted.values[order], costs[order]
        return Motions(middles, values), least

    def polished(self, motions: Motions, wanted: np.ndarray) -> tuple[Motions, list[Probes]]:
        """Fitted both ways, on many points; and those points."""
        both = [self.probes(MANY_PROBES, wanted), self._landed_on(motions, wanted)]
        return fit(motions, both, self.spec.steps), both

    def merged(self, motions: Motions, fast: np.ndarray) -> tuple[np.ndarray, Motions]:
        """[C] parents, and motions, after each two `fast` clusters that are neighbours have tried one motion together.

        Two LiDARs that look out of step, as Argoverse 2's do, see a fast thing twice. Alone, each image of it fits
        either of the next sweep's.
        """
        count, pairs = self.groups.count, self._neighbours(fast, fast)
        pairs, parents = pairs[:, pairs[0] < pairs[1]], np.arange(count)
        starts = motions.values[pairs, :3]  # [2, H, 3]
        starts, pairs = np.pad(np.vstack([*starts, starts.mean(axis=0)]), [(0, 0), (0, 1)]), np.tile(pairs, 3)
        probes = self.probes(PROBES, np.isin(parents, pairs))
        tried = [probes.for_each(members, count) for members in pairs]
        joint = fit(Motions(motions.middles[pairs[0]], starts), [x for x, _ in tried], min(self.spec.steps, 6))
        together = np.array([groups.mean(x.costs(joint)) for x, groups in tried])
        allowed = _hardly_worse(Groups(probes.owners, count).mean(probes.costs(motions)))[pairs]
        agreeing, values, taken = np.flatnonzero((together < allowed).all(axis=0)), motions.values.copy(), set[int]()
        for index in agreeing[np.argsort((together - allowed).sum(axis=0)[agreeing], kind="stable")]:
            if taken.isdisjoint(members := pairs[:, index].tolist()):
                taken.update(members)
                parents[members], values[members[0]] = members[0], joint.values[index]
        return parents, Motions(motions.middles, values)

    def joined(self, motions: Motions, moves: np.ndarray, small: np.ndarray) -> np.ndarray:
        """[C] for each cluster, itself or the larger moving one nearby whose motion suits it: a part of one thing."""
        sizes, parents = self.groups.sizes, np.arange(count := self.groups.count)
        parts, wholes = self._neighbours(small, moves)
        parts, wholes = (x[sizes[parts] < sizes[wholes]] for x in (parts, wholes))
        probes = self.probes(PROBES, np.isin(parents, parts))
        tried, groups = probes.for_each(parts, count)
        costs, own = (
            groups.mean(tried.costs(motions.of(wholes))),
            Groups(probes.owners, count).mean(probes.costs(motions)),
        )
        suits = np.flatnonzero(costs < np.where(moves, _hardly_worse(own), 0.7 * own - 0.1)[parts])
        for index in suits[np.argsort(sizes[wholes[suits]], kind="stable")]:
            parents[parts[index]] = wholes[index]
        while (parents != parents[parents]).any():
            parents = parents[parents]
        return parents

    def _neighbours(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """[2, H] clusters flagged in `first`, each with one flagged in `second` that is NEAR it."""
        owners, points = self.groups.owners, self.source.points
        rows, others = self.groups.sample(PROBES // 2, first), np.flatnonzero(second[owners])
        if not (len(rows) and len(others)):
            return np.zeros((2, 0), int)
        others = others[np.unique(thin(points[others], NEAR / 4)[1], return_index=True)[1]]
        trees = (tree_of(points[x] * SQUASH) for x in (rows, others))
        found = next(trees).sparse_distance_matrix(next(trees), NEAR, output_type="ndarray")
        return np.stack(
            np.divmod(np.unique(owners[rows[found["i"]]] * len(first) + owners[others[found["j"]]]), len(first))
        )

    def _landed_on(self, motions: Motions, wanted: np.ndarray) -> Probes:
        """Target points that a moved thing is nearer to than any other thing is."""
        owners, chosen = self.groups.owners, wanted[self.groups.owners]
        ends = motions.apply(self.source.points[chosen], owners[chosen])
        distances, rows = nearest(tree_of(ends * SQUASH), self.target.points * SQUASH, self.spec.reach)
        gaps, others = self.source.matches_of(self.target)
        near = np.flatnonzero((distances < np.inf) & ((distances < gaps) | chosen[others]))
        found = Groups(owners[chosen][rows[near]], self.groups.count)
        kept = found.sample(MANY_PROBES, wanted)
        points, metrics = self.target.points[near[kept]], self.target.metrics(near[kept])
        return Probes(points, metrics, found.owners[kept], self.source, backward=True)


def _hardly_worse(costs: np.ndarray) -> np.ndarray:
    return 1.3 * costs + 0.1
