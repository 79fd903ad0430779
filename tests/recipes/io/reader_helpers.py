"""Small writers for the readers' tests."""

from pathlib import Path

import numpy as np

INPUTS = Path(__file__).parents[2] / "inputs"
MAP_OFFSET = np.array([441547.5, 5121946.5, 345])
CLOUD = np.random.default_rng(0).normal(size=(40, 3)).round(3)


def saved(name, content):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def lines(rows, separator=" ", start=""):
    return "".join(start + separator.join(map(str, row)) + "\n" for row in np.asarray(rows).tolist())
