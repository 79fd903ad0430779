"""The mean teacher, from one simulated sensor to another.

    python -m benchmarks.adaptation FOLDER [FROM TO [KEY=VALUE]...]

The keys change the adapting. The network of the first sensor is kept in FOLDER, and is trained only once.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import cast

from recipes import sceneflow
from recipes.synthetic.lidar import Drive, SensorName
from recipes.synthetic.simulated import HELD_OUT_SEEDS, write_pair

STREETS = 150
STEPS = 3000
UNLABELLED = 60
SCORED = 24


def scores(run: Path, *arguments: str) -> str:
    sceneflow.main([*arguments, "--run", str(run)])
    metrics = json.loads((run / "results.json").read_text())["metrics"]
    return ", ".join(f"{name} {metrics[name]:.4f}" for name in ("epe3d", "epe3d_still", "epe3d_moving"))


def compare(folder: Path, first: SensorName, second: SensorName, changes: list[str]) -> str:
    for part, seeds in (("scored", range(SCORED)), ("unlabelled", range(SCORED, SCORED + UNLABELLED))):
        (folder / second / part).mkdir(parents=True, exist_ok=True)
        for seed in seeds:
            pair = replace(Drive(2 * HELD_OUT_SEEDS + seed, second).pair(), ego_motion=None)
            pair = pair if part == "scored" else replace(pair, flow=None, moving=None, classes=None)
            write_pair(folder / second / part / f"{seed}.npz", pair)
    both = [f"--set=simulated.sensors=[{first}]", f"--set=val_data={folder / second / 'scored'}"]
    source = folder / f"on-{first}"
    adapted = folder / "-".join([first, "to", second, *changes])
    before = scores(source, "--spec=simulated", f"--set=simulated.streets={STREETS}", f"--set=steps={STEPS}", *both)
    changes = [f"init_from={source}", f"data={folder / second / 'unlabelled'}", *changes]
    after = scores(adapted, "--spec=adapt", *both, *(f"--set={change}" for change in changes))
    return f"On {SCORED} pairs of {second}, before: {before}\nand after: {after}"


if __name__ == "__main__":
    sensors = cast(list[SensorName], sys.argv[2:4] or ["beams64", "beams16"])
    print(compare(Path(sys.argv[1]), sensors[0], sensors[1], sys.argv[4:]))
