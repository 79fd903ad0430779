"""One table of our time and memory beside a baseline's, on whatever device there is. Data is generated unless given."""

import argparse
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from benchmarks import (
    busy,
    claims,
    commands,
    deepsdf,
    metasdf,
    nerf,
    odometry,
    open_scans,
    runs,
    scans,
    sceneflow,
    splats,
)
from benchmarks.timing import DEVICE, Row, products, side_by_side

TABLES = ("scans", "open", "drives", "launches", "claims")
"""The groups that print tables of their own."""
USUAL = ("deepsdf", "metasdf", "nerf", "splats", "sceneflow", "overheads", "start-up", *TABLES)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "groups", nargs="*", default=USUAL, help=f"by default {' '.join(USUAL)}; also busy, switches, scale"
    )
    parser.add_argument("--mesh", type=Path, help="to prepare")
    parser.add_argument("--photos", type=Path, help="a scene in Blender's layout")
    parser.add_argument("--captures", type=Path, nargs="+", default=[], help="for the curves of splats")
    parser.add_argument("--pair", type=Path, help="an archive of two clouds and their flow")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"), help="for curves, and the claims' runs")
    parser.add_argument("--shapes", type=Path, metavar="RUN", help="a shape recipe's run, to scan its held-out meshes")
    parser.add_argument("--open-scans", type=Path, nargs="+", default=[], help="rooms, terrains and the like")
    parser.add_argument("--drives", type=Path, nargs="+", default=[], help="see benchmarks.odometry")
    args = parser.parse_args()
    groups: dict[str, Callable[[], Iterator[Row]]] = {
        "deepsdf": partial(deepsdf.rows, args.mesh),
        "metasdf": metasdf.rows,
        "nerf": partial(nerf.rows, args.photos, args.output),
        "splats": partial(splats.rows, args.captures, args.output),
        "sceneflow": partial(sceneflow.rows, args.pair),
        "overheads": runs.overheads,
        "start-up": runs.start_up,
        "busy": busy.rows,
        "switches": runs.switches,
        "scale": lambda: chain(runs.scale(args.pair), commands.rows()),
    }
    if unknown := set(args.groups) - {*groups, *TABLES}:
        parser.error(f"there is no group {', '.join(sorted(unknown))}")

    (limit,) = side_by_side(products, multiplies=True)
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{DEVICE}, {torch.get_num_threads()} threads"
    print(f"{name}: {limit.notes['flops'] / limit.seconds / 1e9:.0f} GFLOP/s in float32 matrix products\n")
    if timed := [group for group in args.groups if group in groups]:
        print(Row.HEADER, flush=True)
        for row in (row for group in timed for row in groups[group]()):
            print(row, flush=True)
        print()
    if "scans" in args.groups:
        scans.main(["--run", str(args.shapes)] if args.shapes else [])
    if "open" in args.groups:
        open_scans.main(list(map(str, args.open_scans)))
    if "drives" in args.groups:
        odometry.main(list(map(str, args.drives)))
    if "launches" in args.groups:
        subprocess.run([sys.executable, "-m", "benchmarks.launches"], check=True)  # It keeps off a real GPU.
    if "claims" in args.groups:
        claims.main([str(args.output / "claims")])


if __name__ == "__main__":
    main()
