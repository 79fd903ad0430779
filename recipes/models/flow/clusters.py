"""Which points belong to one thing."""

# Axes: N points.

import numpy as np

from recipes.models.flow.rigid import thin
from recipes.models.flow.surfaces import tree_of

SQUASH = np.array([1.0, 0.5, 1.0], np.float32)
"""Heights count for less in a gap, as two sweeps cut a thing at different heights."""
SPREAD = 0.01
"""The share of its distance from the sensor by which a point's link is longer, as beams spread."""


def connected(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[count] numbers of the connected pieces of a graph, whose edges join `first` to `second`."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def cluster(points: np.ndarray, link: float) -> np.ndarray:
    """[N] numbers of the pieces in which points are a `link` apart at most."""
    cells, rows = thin(points * SQUASH, link / 2)
    ranges = np.hypot(cells[:, 0], cells[:, 2])
    edges = []
    for near, far in ((0, 10), (10, 20), (20, 35), (35, 60), (60, np.inf)):
        reach = link + SPREAD * min((near + far) / 2, 80)
        ring = np.flatnonzero((ranges >= near) & (ranges < far + reach))
        edges.append(ring[tree_of(cells[ring]).query_pairs(reach, output_type="ndarray")])
    return connected(len(cells), *np.vstack(edges).T)[rows]


class Groups:
    """Rows that each belong to one of `count` groups."""

    def __init__(self, owners: np.ndarray, count: int) -> None:
        self.owners, self.count, self.sizes = owners, count, np.bincount(owners, minlength=count)

    def sum(self, values: np.ndarray) -> np.ndarray:
        """[count, ...] of [N, ...]."""
        columns = values.reshape(len(values), int(np.prod(values.shape[1:]))).T
        sums = np.stack([np.bincount(self.owners, column, self.count) for column in columns], axis=1)
        return sums.reshape(self.count, *values.shape[1:])

    def mean(self, values: np.ndarray) -> np.ndarray:
        return (self.sum(values).T / self.sizes.clip(min=1)).T

    def least(self, values: np.ndarray) -> np.ndarray:
        """[count] of [N]; infinite for an empty group."""
        found = np.full(self.count, np.inf)
        np.minimum.at(found, self.owners, values)
        return found

    def sample(self, most: int, wanted: np.ndarray) -> np.ndarray:
        """Rows, group by group: so many at `most`, evenly spread, of each group that is flagged as `wanted`."""
        rows = np.flatnonzero(wanted[self.owners])
        rows = rows[np.argsort(self.owners[rows], kind="stable")]
        sizes = self.sizes * wanted
        ranks, totals = np.arange(len(rows)) - (sizes.cumsum() - sizes)[self.owners[rows]], sizes[self.owners[rows]]
        return rows[ranks * most % totals < most]
