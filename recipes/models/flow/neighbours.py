"""Voxel thinning, nearest neighbours and clustering, quick enough for a LiDAR's rate. The kernels are Numba's."""

# Axes: N points, Q places that are asked about, K neighbours.

import math

import numpy as np

from recipes.models.kernels import kernel


def thin(points: np.ndarray, cell: float) -> tuple[np.ndarray, np.ndarray]:
    """The mean of the [N, 3] points in each voxel, ordered by x, y and z; and for each point the row of its voxel."""
    keys, means, rows = _voxels(np.ascontiguousarray(points, float), float(cell))
    order = np.argsort(keys)
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order))
    return means.take(order, axis=0), ranks.take(rows)


def evenly(rows: np.ndarray, most: int) -> np.ndarray:
    """At `most` so many of the rows, evenly spread."""
    return rows if len(rows) <= most else rows[np.arange(most) * len(rows) // most]


def groups_of(numbers: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
    """The rows, parted by their numbers."""
    rows = rows[np.argsort(numbers[rows], kind="stable")]
    return np.split(rows, np.flatnonzero(np.diff(numbers[rows])) + 1) if len(rows) else []


class Grid:
    """Points in upright columns, each sorted by height. The table of columns wraps round, so a scene has any size."""

    def __init__(self, points: np.ndarray, cell: float) -> None:
        """A search may reach 30 times `cell`, and is quickest at two or three times."""
        self.points = np.ascontiguousarray(points, float)
        side = 1 << min(10, max(6, math.ceil(math.log2(len(points) + 1) / 2)))
        order, starts = _columns(self.points, np.argsort(self.points[:, 1]), float(cell), side)
        self._table = self.points.take(order, axis=0), order, starts, float(cell), side

    def nearest(self, places: np.ndarray, reach: float) -> tuple[np.ndarray, np.ndarray]:
        """[Q] distances and rows. Where nothing is in `reach`, the distance is infinite and the row is -1."""
        distances, rows = _nearest(*self._table, np.ascontiguousarray(places, float), float(reach), 1)
        return distances[:, 0], rows[:, 0]

    def neighbours(self, places: np.ndarray, reach: float, count: int) -> np.ndarray:
        """[Q, K] rows of the `count` nearest points in `reach`, the nearest first, filled up with -1."""
        return _nearest(*self._table, np.ascontiguousarray(places, float), float(reach), count)[1]

    def shapes(self, places: np.ndarray, reach: float, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Of the `count` nearest points: [Q, 3] variances, the least first, and [Q, 3, 3] their axes, as columns."""
        return _principal_axes(self.points, self.neighbours(places, reach, count))

    def clusters(self, links: np.ndarray) -> np.ndarray:
        """[N] numbers, from 0, of the connected pieces. Two points are joined by the link of either, of the [N]."""
        return np.unique(_components(*self._table, np.ascontiguousarray(links, float)), return_inverse=True)[1]


@kernel
def _voxels(points: np.ndarray, cell: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    low = np.full(3, np.inf)
    for row in range(len(points)):
        for axis in range(3):
            low[axis] = min(low[axis], points[row, axis])
    size = 16
    while size < 2 * len(points):
        size *= 2
    table = np.full(size, -1, np.int32)
    keys = np.empty(len(points), np.int64)
    rows = np.empty(len(points), np.int64)
    sums = np.empty((len(points), 4))
    count = 0
    for row in range(len(points)):
        key = 0
        for axis in range(3):
            key = (key << 21) + int((points[row, axis] - low[axis]) / cell)
        slot = (key * 0x2545F4914F6CDD1D >> 36) & (size - 1)
        while table[slot] >= 0 and keys[table[slot]] != key:
            slot = (slot + 1) & (size - 1)
        if table[slot] < 0:
            table[slot] = count
            keys[count] = key
            for axis in range(4):
                sums[count, axis] = 0
            count += 1
        rows[row] = voxel = table[slot]
        for axis in range(3):
            sums[voxel, axis] += points[row, axis]
        sums[voxel, 3] += 1
    means = np.empty((count, 3))
    for voxel in range(count):
        for axis in range(3):
            means[voxel, axis] = sums[voxel, axis] / sums[voxel, 3]
    return keys[:count], means, rows


@kernel
def _column(i: int, j: int, side: int) -> int:
    return (i & (side - 1)) * side + (j & (side - 1))


@kernel
def _columns(points: np.ndarray, by_height: np.ndarray, cell: float, side: int) -> tuple[np.ndarray, np.ndarray]:
    columns = np.empty(len(points), np.int64)
    starts = np.zeros(side * side + 2, np.int32)
    for row in range(len(points)):
        columns[row] = _column(math.floor(points[row, 0] / cell), math.floor(points[row, 2] / cell), side)
        starts[columns[row] + 2] += 1
    for column in range(2, len(starts)):
        starts[column] += starts[column - 1]
    order = np.empty(len(points), np.int64)
    for row in by_height:
        order[starts[columns[row] + 1]] = row
        starts[columns[row] + 1] += 1
    return order, starts


@kernel
def _nearest(
    points: np.ndarray,
    order: np.ndarray,
    starts: np.ndarray,
    cell: float,
    side: int,
    places: np.ndarray,
    reach: float,
    count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Columns are visited in growing squares, and each is read up and down from the place's height."""
    squares = np.full((len(places), count), np.inf)
    rows = np.full((len(places), count), -1, np.int64)
    for query in range(len(places)):
        x, y, z = places[query, 0], places[query, 1], places[query, 2]
        home_i = math.floor(x / cell)
        home_j = math.floor(z / cell)
        bound = reach * reach
        to_edge = cell / 2 - max(abs(x - (home_i + 0.5) * cell), abs(z - (home_j + 0.5) * cell))
        for ring in range(side // 2):
            if ring and ((ring - 1) * cell + to_edge) ** 2 >= bound:
                break
            for i in range(home_i - ring, home_i + ring + 1):
                across = max(i * cell - x, x - (i + 1) * cell, 0.0) ** 2
                if across >= bound:
                    continue
                j = home_j - ring
                stride = 1 if abs(i - home_i) == ring else 2 * ring
                while j <= home_j + ring:
                    aside = across + max(j * cell - z, z - (j + 1) * cell, 0.0) ** 2
                    column = _column(i, j, side)
                    j += stride
                    first = starts[column]
                    end = starts[column + 1]
                    if first == end or aside >= bound:
                        continue
                    low, high = first, end
                    while low < high:
                        middle = (low + high) >> 1
                        low, high = (middle + 1, high) if points[middle, 1] < y else (low, middle)
                    for way in (1, -1):
                        at = low if way > 0 else low - 1
                        while first <= at < end and aside + (points[at, 1] - y) ** 2 < bound:
                            square = (points[at, 0] - x) ** 2 + (points[at, 1] - y) ** 2 + (points[at, 2] - z) ** 2
                            if square < bound:
                                rank = count - 1
                                while rank and squares[query, rank - 1] > square:
                                    squares[query, rank] = squares[query, rank - 1]
                                    rows[query, rank] = rows[query, rank - 1]
                                    rank -= 1
                                squares[query, rank] = square
                                rows[query, rank] = order[at]
                                bound = min(bound, squares[query, count - 1])
                            at += way
        for rank in range(count):
            squares[query, rank] = math.sqrt(squares[query, rank])
    return squares, rows


@kernel
def _principal_axes(points: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By Jacobi's rotations, which take a tenth of LAPACK's time on so small a matrix."""
    variances = np.zeros((len(rows), 3))
    axes = np.zeros((len(rows), 3, 3))
    sums = np.empty(3)
    matrix = np.empty((3, 3))
    for query in range(len(rows)):
        sums.fill(0)
        matrix.fill(0)
        count = 0
        origin = rows[query, 0]
        while count < rows.shape[1] and rows[query, count] >= 0:
            row = rows[query, count]
            for a in range(3):
                sums[a] += points[row, a] - points[origin, a]
                for b in range(3):
                    matrix[a, b] += (points[row, a] - points[origin, a]) * (points[row, b] - points[origin, b])
            count += 1
        for a in range(3):
            axes[query, a, a] = 1
            for b in range(3):
                matrix[a, b] = (matrix[a, b] - sums[a] * sums[b] / max(count, 1)) / max(count, 1)
        for turn in range(15):
            a = turn % 3
            b = (turn + 1) % 3
            if abs(matrix[a, b]) <= 1e-9 * (abs(matrix[a, a]) + abs(matrix[b, b])):
                continue
            ratio = (matrix[b, b] - matrix[a, a]) / (2 * matrix[a, b])
            tan = math.copysign(1, ratio) / (abs(ratio) + math.sqrt(ratio * ratio + 1))
            cos = 1 / math.sqrt(tan * tan + 1)
            c = 3 - a - b
            matrix[a, a] -= tan * matrix[a, b]
            matrix[b, b] += tan * matrix[a, b]
            matrix[a, b] = matrix[b, a] = 0
            first = matrix[c, a]
            second = matrix[c, b]
            matrix[c, a] = matrix[a, c] = cos * (first - tan * second)
            matrix[c, b] = matrix[b, c] = cos * (second + tan * first)
            for c in range(3):
                first = axes[query, c, a]
                second = axes[query, c, b]
                axes[query, c, a] = cos * (first - tan * second)
                axes[query, c, b] = cos * (second + tan * first)
        for a in range(3):
            variances[query, a] = max(matrix[a, a], 0)
        for a in (0, 1, 0):
            if variances[query, a] > variances[query, a + 1]:
                variances[query, a], variances[query, a + 1] = variances[query, a + 1], variances[query, a]
                for c in range(3):
                    axes[query, c, a], axes[query, c, a + 1] = axes[query, c, a + 1], axes[query, c, a]
    return variances, axes


@kernel
def _root(parents: np.ndarray, at: int) -> int:
    while parents[at] != at:
        parents[at] = parents[parents[at]]
        at = parents[at]
    return at


@kernel
def _components(
    points: np.ndarray, order: np.ndarray, starts: np.ndarray, cell: float, side: int, links: np.ndarray
) -> np.ndarray:
    parents = np.arange(len(points))
    for own in range(len(points)):
        x = points[own, 0]
        y = points[own, 1]
        z = points[own, 2]
        link = links[order[own]]
        root = _root(parents, order[own])
        for i in range(math.floor((x - link) / cell), math.floor((x + link) / cell) + 1):
            for j in range(math.floor((z - link) / cell), math.floor((z + link) / cell) + 1):
                column = _column(i, j, side)
                for at in range(max(starts[column], own + 1), starts[column + 1]):
                    if (points[at, 0] - x) ** 2 + (points[at, 1] - y) ** 2 + (points[at, 2] - z) ** 2 <= link * link:
                        other = _root(parents, order[at])
                        parents[max(root, other)] = root = min(root, other)
    for row in range(len(points)):
        parents[row] = _root(parents, row)
    return parents
