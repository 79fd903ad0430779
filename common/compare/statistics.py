"""The difference between two groups of runs, with an interval for the luck of both the seeds and the items.

Axes: S seeds, I items.
"""

import math
from dataclasses import dataclass

import numpy as np

CONFIDENCE = 0.95


@dataclass
class Difference:
    mean: float
    margin: float | None
    """Half the interval's width. None if there is nothing to resample."""
    num_items: int

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.margin is None else (self.mean - self.margin, self.mean + self.margin)


def difference(scores: np.ndarray, baseline: np.ndarray, same_seeds: bool) -> Difference:
    """Of [S, I] `scores` from the [·, I] `baseline` on the same items. With `same_seeds`, rows are pairs as well.

    The variance is that of resampling the seeds plus that of resampling the items. For a mean, each is known exactly
    over all resamples, so nothing is drawn. The percentiles of resamples would be far too narrow with three seeds;
    hence Bessel's correction, and Student's t with Satterthwaite's degrees of freedom.
    """
    from scipy.special import stdtrit

    with np.errstate(all="ignore"):
        by_item = scores.mean(axis=0) - baseline.mean(axis=0)  # [I]
        by_seed = [(scores - baseline).mean(axis=1)] if same_seeds else [scores.mean(axis=1), baseline.mean(axis=1)]
        parts = [(x.var(ddof=1) / len(x), len(x) - 1) for x in (by_item, *by_seed) if len(x) > 1]
        mean = float(by_item.mean())
        variance = float(sum(part for part, _ in parts))
    if not (parts and math.isfinite(variance)):
        return Difference(mean, None, len(by_item))
    if variance == 0:
        return Difference(mean, 0.0, len(by_item))
    freedom = 1 / sum((part / variance) ** 2 / degrees for part, degrees in parts)
    return Difference(mean, float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(variance), len(by_item))
