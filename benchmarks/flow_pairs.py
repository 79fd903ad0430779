"""The table of docs/sceneflow.md: zero flow, ICP, the solver and trained networks on real pairs.

    python -m benchmarks.flow_pairs [RUN]... --pairs PATH...

A PATH is an archive of a pair, or a folder whose first pair has labels. One with poses gets a row with and one without.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from recipes import sceneflow
from recipes.data.sweeps.drives import open_drives
from recipes.evaluation.flow import flow_scores
from recipes.models.flow.pair import Pair
from recipes.models.flow.rigid import icp_flow


def cell(method: Callable[[Pair], np.ndarray], pair: Pair) -> str:
    """The EPE of all, of still and of moving points; and the processor time of a second call."""
    scores = flow_scores(pair, method(pair))
    began = time.process_time()
    method(pair)
    figures = (f"{scores[name]:.3f}" if name in scores else "–" for name in ("epe3d", "epe3d_still", "epe3d_moving"))
    return f"{' / '.join(figures)}, {time.process_time() - began:.2f} s"


def rows(paths: list[Path], runs: list[Path]) -> Iterator[str]:
    solver = sceneflow.Spec(method="label_free")
    methods: dict[str, Callable[[Pair], np.ndarray]] = {
        "Zero flow": lambda pair: 0 * pair.source,
        "ICP": lambda pair: icp_flow(pair.source, pair.target),
        "Solver": partial(sceneflow.estimate, solver, None),
        **{run.name: partial(sceneflow.estimate, *sceneflow.load_run(run)) for run in runs},
    }
    yield f"| Pair | Points | {' | '.join(methods)} |\n|{'---|' * (2 + len(methods))}"
    for path in paths:
        drive = open_drives([path], solver)[0][0]
        pair = drive.labelled(0, next(scans := drive.scans_from(0)), next(scans))
        assert pair, f"{path} has no labels"
        for posed in [False] + [True] * (pair.ego_motion is not None):
            given = pair if posed else replace(pair, ego_motion=None)
            cells = " | ".join(cell(method, given) for method in methods.values())
            yield f"| {path.name}{', with poses' * posed} | {len(pair.source):,} | {cells} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path)
    parser.add_argument("--pairs", nargs="+", type=Path, required=True)
    args = parser.parse_args()
    print(*rows(args.pairs, args.runs), sep="\n")
