"""Sets of cells of an unbounded grid, as sorted arrays of keys. A key holds a cell's three whole coordinates."""

import numpy as np

BITS = 21
MIDDLE = 1 << (BITS - 1)
STRIDES = np.array([1 << 2 * BITS, 1 << BITS, 1])
"""Added to a key, each gives the next cell along its axis."""
CORNERS = np.indices((2, 2, 2)).reshape(3, -1).T


def keys_of(coordinates: np.ndarray) -> np.ndarray:
    """[N] keys of the cells that hold [N, 3] places, which are measured in cells."""
    return (np.floor(coordinates).clip(8 - MIDDLE, MIDDLE - 8).astype(np.int64) + MIDDLE) @ STRIDES


def side_by_side(points: np.ndarray) -> np.ndarray:
    """An order of points in about the unit sphere in which neighbours follow each other, and so share the cache."""
    return np.argsort(keys_of(points * len(points) ** 0.5 / 16), kind="stable")


def coordinates_of(keys: np.ndarray) -> np.ndarray:
    return ((keys[..., None] >> np.array([2 * BITS, BITS, 0])) & (2 * MIDDLE - 1)) - MIDDLE


def parents_of(keys: np.ndarray) -> np.ndarray:
    """The cells of twice the width that hold them."""
    return ((keys & ~STRIDES.sum()) >> 1) + MIDDLE // 2 * STRIDES.sum()


def children_of(keys: np.ndarray) -> np.ndarray:
    first = (keys - MIDDLE // 2 * STRIDES.sum()) << 1
    return np.sort((first + (CORNERS @ STRIDES)[:, None]).ravel(), kind="stable")


def distinct(keys: np.ndarray) -> np.ndarray:
    """As `np.unique`, and several times as fast on keys that come in sorted runs."""
    keys = np.sort(keys, axis=None, kind="stable")
    return keys[np.diff(keys, prepend=-1) > 0]


def grown(cells: np.ndarray, steps: tuple[int, ...] = (-1, 0, 1)) -> np.ndarray:
    """With the cells that lie so many steps away along each axis."""
    for stride in STRIDES[::-1]:
        cells = distinct(cells + stride * np.array(steps)[:, None])
    return cells


def find(cells: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Where each key is among the cells, or -1."""
    if not len(cells):
        return np.full(keys.shape, -1)
    places = np.searchsorted(cells, keys).clip(max=len(cells) - 1)
    return np.where(cells[places] == keys, places, -1)
