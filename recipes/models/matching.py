"""Which pairs of photos COLMAP matches. A photo is its place in the order of the names."""

from collections import defaultdict
from itertools import combinations

import numpy as np

MAX_EXHAUSTIVE = 24
NUM_SIMILAR = 10
"""With more photos than that, each is also matched with so many that look most like it."""
OFFSETS = (1, 2, 3, 4, 6, 9, 14)
"""A video's frame is matched with those so far after it, and a photo with the first two."""
NUM_NEIGHBOURS = 8
NUM_CANDIDATES = 60

Pair = tuple[int, int]


def first_pairs(count: int, in_order: bool) -> list[Pair]:
    """All pairs of a few photos. Of more, those that are close in the order; the similar ones then close loops."""
    if count <= MAX_EXHAUSTIVE:
        return list(combinations(range(count), 2))
    offsets = OFFSETS if in_order else OFFSETS[:2]
    return sorted((first, first + offset) for offset in offsets for first in range(count - offset))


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
