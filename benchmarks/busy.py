"""A step of each demo on a quiet machine, and beside as many endless loops as there are cores."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from statistics import fmean, median

import psutil

from benchmarks.timing import Result, Row
from common.workers import cores_per_process

DEMOS = {
    "deepsdf": ("generated_shapes=16 test_share=0 prepared_samples=2000", 40),
    "metasdf": ("generated_shapes=4 prepared_samples=4000 pretrain=60", 15),
    "nerf": ("generated_views=8", 30),
    "splats": ("generated_views=8", 30),
    "sceneflow": ("generated_pairs=20", 8),
}
"""Less data, which does not change a step; and the steps in a turn."""
SPINNING = {"GOMP_SPINCOUNT": "300000", "KMP_BLOCKTIME": "200", "OMP_NUM_THREADS": str(cores_per_process())}
"""OpenMP on all cores, waiting as it does if it is left alone."""
IN_TURNS = """
import runpy, sys, time
import common.threads, common.checkpointer

save_if_due, steps, began, sys.argv = common.checkpointer.Checkpointer.save_if_due, int(sys.argv[1]), 0, sys.argv[2:]

def save_and_wait(checkpointer):
    global began
    save_if_due(checkpointer)
    if checkpointer.state.step % steps == 1:
        print("turn", (time.perf_counter() - began) / steps, flush=True)
        sys.stdin.readline() or sys.exit()
        began = time.perf_counter()

common.checkpointer.Checkpointer.save_if_due = save_and_wait
runpy.run_module(sys.argv[0], run_name="__main__")
"""


def step_times(recipe: str, contestants: list[tuple[dict[str, str], bool]], rounds: int) -> list[list[float]]:
    """The mean step in each turn, for processes with these environments that are, or are not, disturbed."""
    settings, steps = DEMOS[recipe]
    inherited = {name: x for name, x in os.environ.items() if not name.startswith(("OMP_", "GOMP_", "KMP_"))}

    def wait(process: subprocess.Popen[str]) -> float:
        return next(float(line.split()[1]) for line in process.stdout or () if line.startswith("turn"))

    with ExitStack() as opened:
        loops = []
        processes = []
        for _ in range(cores_per_process()):
            loops.append(opened.enter_context(psutil.Popen([sys.executable, "-c", "while True: pass"])))
            opened.callback(loops[-1].kill)
            loops[-1].suspend()
        for environment, _ in contestants:
            run = opened.enter_context(tempfile.TemporaryDirectory())
            command = [sys.executable, "-c", IN_TURNS, str(steps), f"recipes.{recipe}", "--spec=demo", f"--run={run}"]
            command += [f"--set={setting}" for setting in f"{settings} eval_every=null device=cpu".split()]
            process = subprocess.Popen(
                command, env=inherited | environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
            processes.append(opened.enter_context(process))
            wait(process)
        times: list[list[float]] = [[] for _ in contestants]
        for _ in range(rounds):
            for process, (_, disturbed), own in zip(processes, contestants, times, strict=True):
                for loop in loops if disturbed else ():
                    loop.resume()
                print(file=process.stdin, flush=True)
                own.append(wait(process))
                for loop in loops:
                    loop.suspend()
    return times


def rows(recipes: Iterable[str] = DEMOS, rounds: int = 7) -> Iterator[Row]:
    for recipe in recipes:
        calm = [({}, False), (SPINNING, False), (SPINNING, False), ({}, False)]  # Processes differ by chance too.
        quiet, *spinning, again, busy = step_times(recipe, [*calm, ({}, True)], rounds)
        loss = (median(quiet) + median(again)) / sum(map(median, spinning)) - 1
        remark = f"{fmean(busy) / fmean(quiet):.2f} times its quiet time, which is {loss:+.1%} on threads that spin"
        yield Row(f"`{recipe}` step of `demo`, busy", Result(fmean(busy), 0), Result(fmean(quiet), 0), remark)
