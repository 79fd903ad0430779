"""Which photos look alike, from their features (Arandjelović and Zisserman 2013). It must not import torch."""

# Axes: V photos, K features of a photo, W words of the vocabulary, 128 numbers of a feature.

from collections.abc import Callable

import numpy as np

NUM_WORDS = 64
TAUGHT_FEATURES = 30_000


def similar_pairs(features_of: Callable[[int], np.ndarray], count: int, each: int) -> set[tuple[int, int]]:
    """Each of `count` photos with the `each` that are most like it, and the pairs that best join all into one piece.

    `features_of` gives a photo's [K, 128] features.
    """
    from scipy.cluster.vq import kmeans2, vq
    from scipy.sparse.csgraph import minimum_spanning_tree

    random = np.random.default_rng(0)
    sample = np.vstack([random.permutation(features_of(x))[: TAUGHT_FEATURES // count + 1] for x in range(count)])
    if len(sample) < 10 * NUM_WORDS:
        return set()
    words, _ = kmeans2(sample.astype(np.float32), NUM_WORDS, minit="points", rng=random)
    sums = np.zeros((count, *words.shape), np.float32)
    for photo in range(count):
        if len(features := features_of(photo).astype(np.float32)):
            nearest, _ = vq(features, words)
            np.add.at(sums[photo], nearest, features - words[nearest])
    vectors = _unit(sums).reshape(count, -1)
    vectors = _unit(vectors - vectors.mean(axis=0))
    distances = 2 - vectors @ vectors.T  # [V, V]
    np.fill_diagonal(distances, 0)
    pairs = [
        (photo, other) for photo, row in enumerate(distances) for other in row.argsort(kind="stable")[1 : each + 1]
    ]
    pairs += zip(*minimum_spanning_tree(distances).nonzero(), strict=True)
    return {(int(min(pair)), int(max(pair))) for pair in pairs}


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)
