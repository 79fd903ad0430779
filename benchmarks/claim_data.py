"""Labelled pairs for the claims of scene flow."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from scipy.spatial import cKDTree

from recipes.io.clouds import read_rows
from recipes.models.flow.pair import Pair
from recipes.synthetic.simulated import write_pair

EVERY = 4
"""Of a drive's pairs, since neighbours show much the same."""


def with_reversed_motions(pair: Pair) -> Pair:
    """A control, with the same labels: in its target, each object has gone the other way.

    Another scene's target would be a weaker one, as even ICP fails on that.
    """
    assert pair.flow is not None and pair.moving is not None
    places = np.pad(pair.source, [(0, 0), (0, 1)], constant_values=1)
    rigid = places @ np.linalg.lstsq(places[~pair.moving], pair.flow[~pair.moving])[0]
    own = (pair.flow - rigid) * pair.moving[:, None]
    distances, nearest = cKDTree(pair.source + pair.flow).query(pair.target)
    return replace(pair, target=(pair.target - 2 * own[nearest] * (distances < 1)[:, None]).astype(np.float32))


def labelled_pairs(drive: Path, folder: Path) -> Path:
    """Write pairs of a drive with labels as `benchmarks.odometry` reads them. Only what moves has its true flow."""
    folder.mkdir(exist_ok=True)
    for first, second in list(pairwise(sorted((drive / "sweeps").iterdir())))[::EVERY]:
        labels = np.load(drive / "labels" / f"{first.stem}.npz")
        source, target = (read_rows(file).astype(np.float32) for file in (first, second))
        flow = np.zeros_like(source)
        flow[labels["moving"]] = labels["moving_flow"]
        pair = Pair(source, target, flow, labels["moving"] & labels["valid"], has_ground=True)
        write_pair(folder / f"{first.stem}.npz", pair)
    return folder
