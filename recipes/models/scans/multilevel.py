"""A Gaussian process on an octree: a field is the sum of the details that each grid adds, and those are Gaussian."""

from typing import TYPE_CHECKING

import numpy as np

from recipes.models.scans.octree import Octree

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Equations:
    def __init__(self, rows: "csr_array", targets: np.ndarray, precisions: np.ndarray) -> None:
        """`rows` times the field should be the `targets`, with errors of 1 over the `precisions`."""
        self.rows = rows
        self.columns = rows.T
        self.targets = targets.astype(np.float32)
        self.weights = np.square(precisions, dtype=np.float32)


class Grids:
    def __init__(self, octree: Octree) -> None:
        parts = [slice(level.start, level.start + len(level.nodes)) for level in octree.levels]
        self.coarsest = parts[0]
        self.steps = [(parts[k - 1], parts[k], octree.subdivision(k)) for k in range(1, len(parts))]
        self.widths = np.zeros(octree.size, np.float32)
        """Of the grid of each node, or 0 if the node adds no detail."""
        for level in octree.levels:
            self.widths[level.start + np.searchsorted(level.nodes, level.free)] = level.width

    def summed(self, details: np.ndarray) -> np.ndarray:
        field = details.copy()
        for coarse, fine, step in self.steps:
            field[fine] += step @ field[coarse]
        return field

    def gathered(self, values: np.ndarray) -> np.ndarray:
        """The transpose of `summed`, in place."""
        for coarse, fine, step in reversed(self.steps):
            values[coarse] += step.T @ values[fine]
        return values

    def spreads(self, values: "csr_array", normals: np.ndarray, least: float) -> np.ndarray:
        """Each detail's standard deviation: its grid's width times the spread of the normals around it, or `least`.

        So flat parts are kept smooth, and edges sharp. `values` takes a field to the points that have the normals.
        """
        sums = self.gathered(values.T @ np.column_stack([normals, np.ones(len(normals), np.float32)]))
        means = sums[:, :3] / sums[:, 3:].clip(min=1e-12)
        bends = np.sqrt((1 - np.einsum("nd,nd->n", means, means)).clip(min=least**2))
        bends[self.coarsest] = 1
        return self.widths * bends

    def likeliest(self, equations: list[Equations], spreads: np.ndarray, start: np.ndarray, steps: int) -> np.ndarray:
        """The details, by conjugate gradients. The first equations are of values, and the others of slopes."""
        from scipy.sparse.linalg import LinearOperator, cg

        free = np.flatnonzero(spreads)
        spreads = spreads[free]
        of_values, *of_slopes = equations

        def details_of(unknowns: np.ndarray) -> np.ndarray:
            details = np.zeros_like(start)
            details[free] = unknowns * spreads
            return details

        def transposed(errors: list[np.ndarray]) -> np.ndarray:
            total = of_values.columns @ (of_values.weights * errors[0])
            for part, own in zip(of_slopes, errors[1:], strict=True):
                total += part.columns @ (part.weights * own)
            return self.gathered(total)[free] * spreads

        def product(unknowns: np.ndarray) -> np.ndarray:
            field = self.summed(details_of(unknowns))
            return transposed([part.rows @ field for part in equations]) + unknowns

        # About the diagonal. Without it the coarse grids would take all the steps.
        weights = np.column_stack([of_values.weights, of_slopes[0].weights])
        stiffness = self.gathered(of_values.columns @ weights)[free]
        diagonal = 1 + 0.3 * spreads**2 * (stiffness[:, 0] + stiffness[:, 1] / self.widths[free] ** 2)
        system = LinearOperator((len(free),) * 2, product, dtype=np.float32)
        scaling = LinearOperator(system.shape, lambda x: x / diagonal, dtype=np.float32)
        wanted = transposed([part.targets for part in equations])
        return details_of(cg(system, wanted, start[free] / spreads, rtol=1e-7, maxiter=steps, M=scaling)[0])
