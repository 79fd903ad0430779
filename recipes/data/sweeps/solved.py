"""Labels for real sweeps: the solver's flow, and the motions that we give to objects that stood still.

Few points of a real drive move. From the solver's flow alone, a network would learn that nothing does.
"""

# Axes: N points of the source and then of the target, K clusters.

from dataclasses import dataclass, replace

import numpy as np

from recipes.data.sweeps.tasks import register
from recipes.models.flow import label_free
from recipes.models.flow.objects import LabelFreeSpec
from recipes.models.flow.pair import Pair
from recipes.models.flow.sweep import clusters_of
from recipes.synthetic.simulated import window_around

LEAST_OVERLAP = 0.5
"""Where fewer of the source's points are found in the target, the solver's flow is not trusted."""
LONGEST, HEIGHTS, CLEARANCE, FEWEST_POINTS = 7.0, (0.4, 3.0), 0.9, 16
"""Of a cluster that might be a vehicle or a person, in metres; and its points in each cloud."""
MOVED_SHARE, LENGTHWISE_SHARE = 0.4, 0.7
SLOWEST, WALKING, DRIVING = 0.06, 0.3, 2.0
"""Metres a sweep."""
VEHICLE_LENGTH = 1.3


@dataclass
class SolvedPair:
    pair: Pair
    """Its points above the ground, with the solver's flow."""
    clusters: np.ndarray
    """[N]"""
    middles: np.ndarray
    """[K, 3] in the target's frame."""
    lengths: np.ndarray
    headings: np.ndarray
    """[K] angles of the long axes, from x towards z."""
    sizes: np.ndarray
    """[K] numbers of source points; 0 for a cluster that is not to be moved."""

    @classmethod
    def of(cls, pair: Pair, spec: LabelFreeSpec) -> "SolvedPair | None":
        """None if the clouds have too little in common. The pair's own labels are not read."""
        if pair.is_empty:
            return None
        outcome = label_free.outcome(pair.source, pair.target, spec, pair.has_ground, pair.ego_motion)
        if outcome.overlap < LEAST_OVERLAP:
            return None
        flow = outcome.flow.astype(np.float32)
        pair = Pair(pair.source, pair.target, flow, has_ground=pair.has_ground, ego_motion=outcome.scene.ego_motion)
        registration = register(pair, refine=False)
        above = registration.non_ground
        if not all(map(np.any, above)):
            return None
        heights = np.r_[registration.source_heights[above[0]], registration.target_heights[above[1]]]
        points = np.vstack([(pair.source + flow)[above[0]], pair.target[above[1]]])
        clusters = clusters_of(points, spec.link)

        order = np.argsort(clusters)
        starts = np.flatnonzero(np.diff(clusters[order], prepend=-1))
        low, high = (bound.reduceat(points[order], starts) for bound in (np.minimum, np.maximum))
        lengths = np.hypot(*(high - low).T[::2])
        tall = (high - low)[:, 1]
        counts = [np.bincount(x, minlength=len(starts)) for x in np.split(clusters, [above[0].sum()])]
        movable = (lengths < LONGEST) & (tall > HEIGHTS[0]) & (tall < HEIGHTS[1])
        movable &= (np.minimum(*counts) >= FEWEST_POINTS) & (np.minimum.reduceat(heights[order], starts) < CLEARANCE)
        middles = np.add.reduceat(points[order].astype(float), starts) / np.add(*counts)[:, None]
        x, _, z = (points - middles[clusters]).T
        headings = np.arctan2(np.bincount(clusters, 2 * x * z), np.bincount(clusters, x * x - z * z)) / 2
        return cls(
            replace(pair, has_ground=False).rows(*above), clusters, middles, lengths, headings, counts[0] * movable
        )

    def window(self, random: np.random.Generator) -> Pair:
        """The surroundings of one object. Some objects have moved on in the target, and their flow says so."""
        count = len(self.sizes)
        lengthwise = self.headings + np.pi * random.integers(2, size=count) + random.normal(0, 0.1, count)
        angles = np.where(random.random(count) < LENGTHWISE_SHARE, lengthwise, random.uniform(0, 2 * np.pi, count))
        fastest = np.where(self.lengths > VEHICLE_LENGTH, DRIVING, WALKING)
        speeds = np.exp(random.uniform(np.log(SLOWEST), np.log(fastest)))
        speeds *= (self.sizes > 0) & (random.random(count) < MOVED_SHARE)
        motions = (speeds * [np.cos(angles), 0 * angles, np.sin(angles)]).T.astype(np.float32)
        of_source, of_target = np.split(motions[self.clusters], [len(self.pair.source)])
        pair = replace(self.pair, target=self.pair.target + of_target, flow=self.pair.flow + of_source)
        weights = np.sqrt(self.sizes) + 1e-6
        return window_around(pair, random.choice(self.middles, p=weights / weights.sum()), random)
