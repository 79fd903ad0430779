"""Kill each recipe again and again with SIGKILL, and check that every run still ends as an unbroken one does.

python -m benchmarks.kills [--kills 100] [RECIPE...]

Half of the kills come after a random time, and half at a random write to the run's folder. A quarter are in runs
on two processes, of which one is killed and the other is left to notice.
"""

import argparse
import json
import logging
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.processes import Job
from common.checkpoints import CheckpointFolder

SMALL = {
    "deepsdf": "generated_shapes=4 prepared_samples=20000 test_share=0.25 batch_size=3 samples_per_shape=256 "
    "fit.steps=4 resolution=16 eval_every=null",
    "metasdf": "generated_shapes=4 prepared_samples=20000 val_share=0.25 test_share=0 batch_size=3 queries=128 "
    "pretrain=12 encoder.voxels=16 encoder.width=0.125 eval_every=8",
    "nerf": "generated_views=4 batch_size=256 grid.resolution=48 grid.growth_steps=20 max_image_side=24 eval_every=8",
    "splats": "generated_views=4 max_image_side=24 splats.sketch_steps=10 splats.grow_every=4 eval_every=8",
    "sceneflow": "generated_pairs=8 batch_size=3 points=64 network.width=0.125 eval_every=8",
}
"""Changes to each `demo`, so that preparing, training, saving and scoring each take a fair share of a few seconds."""
WRITES = ("os.rename", "os.mkdir", "os.remove", "os.rmdir", "shutil.rmtree")


def arm(victim: int, run: str, writes: int, seconds: float, rank: int) -> None:
    """Have a process killed `seconds` after it has made this many changes to the folder `run`."""
    fuse = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGKILL))
    left = [writes]
    fuse.daemon = True

    def count(event: str, details: tuple[Any, ...]) -> None:
        writing = event in WRITES or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR))
        if writing and left[0] and run in str(details[0]):
            left[0] -= 1
            if not left[0]:
                fuse.start()

    if rank == victim:
        sys.addaudithook(count)


def outcome(run: Path) -> dict[str, Any]:
    """All that must not depend on interruptions."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    shelf = CheckpointFolder(run / "checkpoints")
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return {
        "tensors": [file.read_bytes() for file in sorted(shelf.path(shelf.steps()[-1]).glob("*.safetensors"))],
        "metrics.jsonl": [{name: x for name, x in row.items() if not name.endswith("seconds")} for row in rows],
        "tensorboard": {tag: [event.step for event in board.Scalars(tag)] for tag in board.Tags()["scalars"]},
        "results.json": json.loads((run / "results.json").read_bytes())["metrics"],
    }


def kill_and_continue(
    script: Path | str, arguments: Sequence[str], folder: Path, kills: int, size: int = 1, seed: int = 0
) -> Counter[str]:
    """Run a command to its end, as often as it takes to kill it `kills` times. Returns what was hit, and `runs`."""
    run = folder / "killed"
    lots = random.Random(seed)
    tally = Counter[str]()
    arguments = [*arguments, "--run", str(run)]
    began = time.monotonic()
    with Job(script, arguments, size) as job:
        if any(job.wait()):
            raise RuntimeError(job.printed)
    duration = time.monotonic() - began
    expected = outcome(run)
    while tally["kills"] < kills:
        shutil.rmtree(run)
        statuses: list[int | None] = [-signal.SIGKILL]
        while any(statuses):
            if lots.random() < 0.5:
                trap = partial(arm, 0, run.name, lots.randint(1, 40), lots.uniform(0, 0.001))
            else:  # Its first write comes after it has joined the others, who would wait for it.
                trap = partial(arm, lots.randrange(size), run.name, 1, lots.uniform(0, duration / 2))
            with Job(script, arguments, size, trap if tally["kills"] < kills else None) as job:
                statuses = job.wait()
                if any(statuses) and (-signal.SIGKILL not in statuses or "Traceback" in job.printed):
                    raise RuntimeError(f"{statuses}: {job.printed}")
            if any(statuses):
                tally.update(["kills", _phase(run)])
        if different := [name for name, found in outcome(run).items() if found != expected[name]]:
            raise AssertionError(f"{run} differs from an unbroken run in {different}.")
        tally["runs"] += 1
    return tally


def _phase(run: Path) -> str:
    shelf = CheckpointFolder(run / "checkpoints")
    if any(shelf.folder.glob(".*")):
        return "in a checkpoint"
    if not (run / "metrics.jsonl").exists():
        return "preparing"
    finished = shelf.steps() and json.loads((shelf.path(shelf.steps()[-1]) / "state.json").read_bytes())["finished"]
    return "evaluating" if finished else "training"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(SMALL))
    parser.add_argument("--kills", type=int, default=100)
    args = parser.parse_args()
    logging.getLogger("tensorboard").disabled = True  # It remarks on every restart.
    for recipe in args.recipes:
        script = Path(__file__).parents[1] / "recipes" / f"{recipe}.py"
        tally = Counter[str]()
        settings = [f"--set={setting}" for setting in f"{SMALL[recipe]} steps=30 checkpoint_every=3".split()]
        for size, kills in ((1, args.kills - args.kills // 4), (2, args.kills // 4)):
            with tempfile.TemporaryDirectory() as folder:
                tally += kill_and_continue(script, ["--spec=demo", *settings], Path(folder), kills, size, seed=size)
        print(f"{recipe}: every run ended as an unbroken one. {dict(sorted(tally.items()))}", flush=True)


if __name__ == "__main__":
    main()
