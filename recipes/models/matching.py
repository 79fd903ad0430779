"""Which pairs of photos COLMAP matches. A photo is its place in the order of the names."""

from collections import defaultdict
from itertools import combinations

import numpy as np

MAX_EXHAUSTIVE = 200
"""More photos than this are taken for a video."""
OFFSETS = (1, 2, 3, 4, 6, 9, 14)
"""A video's frame is matched with those so far after it."""
NUM_KEYFRAMES = 30
"""So many frames, evenly spaced, are all matched with each other. That closes loops."""
NUM_NEIGHBOURS = 8
NUM_CANDIDATES = 60

Pair = tuple[int, int]


def first_pairs(count: int, in_order: bool) -> list[Pair]:
    """All pairs, or for frames that are `in_order`, a number that grows only as `count` does."""
    if not in_order and count <= MAX_EXHAUSTIVE:
        return list(combinations(range(count), 2))
    pairs = {(first, first + offset) for offset in OFFSETS for first in range(count - offset)}
    keyframes = _spread(count, max(NUM_KEYFRAMES, round(2 * count**0.5)))
    return sorted(pairs.union(combinations(keyframes, 2)))


def second_pairs(count: int, in_order: bool, lost: set[int], inliers: list[list[int]]) -> list[Pair]:
    """For another attempt: each photo with those that it matched best, and the `lost` ones with many more.

    Args:
        inliers: two photos and the number of their matches, for the pairs that matched in the first attempt.
    """
    matched = defaultdict(list)
    for first, second, number in inliers:
        matched[first].append((-number, second))
        matched[second].append((-number, first))
    pairs = {(photo, other) for photo, found in matched.items() for _, other in sorted(found)[:NUM_NEIGHBOURS]}
    pairs |= {pair for pair in first_pairs(count, in_order) if not lost.isdisjoint(pair)}
    if len(lost) <= count / 4:  # With more, this would come near to matching all pairs.
        pairs |= {(photo, other) for photo in lost for other in _spread(count, NUM_CANDIDATES)}
    return sorted({(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]})


def _spread(count: int, most: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()
