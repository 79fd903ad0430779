"""Timing versions of a job side by side. Each has a process of its own, and they take turns at the machine."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from statistics import median

import torch
from torch.utils.flop_counter import FlopCounterMode

from common.memory import keep_freed_memory
from recipes.models.linear import linear

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")

Prepare = Callable[[], Callable[[], object]]
"""Sets a job up and returns it. It is sent to another process, so it must be a plain function or a `partial`."""


@dataclass
class Result:
    seconds: float
    gib: float
    """Peak memory: of the whole process on a CPU, of its tensors on an accelerator."""
    notes: dict[str, float] = field(default_factory=dict)

    @property
    def cells(self) -> list[str]:
        return [
            f"{self.seconds:,.0f} s" if self.seconds >= 100 else f"{self.seconds:#.3g} s",
            f"{self.gib:.1f}" * (self.gib > 0),
        ]


@dataclass
class Row:
    job: str
    ours: Result
    plain: Result | None = None
    remark: str = ""

    HEADER = "| Job | Ours | GiB | Baseline | GiB | Ratio | Of the multiply rate | |\n|---|---|---|---|---|---|---|---|"

    def __str__(self) -> str:
        ours = self.ours
        plain = self.plain
        share = self.ours.notes.get("share")
        cells = [*ours.cells, *(plain.cells if plain else ["", ""])]
        ratio = plain.seconds / ours.seconds if plain else 0
        cells += [f"{ratio:,.{2 * (ratio < 10)}f}×" if plain else "", f"{share:.0%}" if share else ""]
        return f"| {' | '.join([self.job, *cells, self.remark])} |"


def now() -> float:
    if DEVICE.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def seconds(job: Callable[[], object]) -> float:
    began = now()
    job()
    return now() - began


class Turns:
    """A contestant's end of a race: `while turns.next(): work()`."""

    def __init__(self, connection: Connection) -> None:
        self.notes: dict[str, float] = {}
        self._connection = connection
        self._began = now()

    def next(self) -> bool:
        """End a turn and wait for the next. False once the race is over."""
        if DEVICE.type == "cpu":
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        else:
            peak = torch.accelerator.max_memory_allocated()
        self._connection.send((now() - self._began, peak / 2**30))
        goes_on = self._connection.recv()
        self._began = now()
        return goes_on


def race(contestants: dict[str, Callable[[Turns], None]], rounds: int = 5, warm_ups: int = 1) -> dict[str, Result]:
    """The median seconds of each contestant's turns. Taking turns lets a busy spell hit them alike."""
    context = multiprocessing.get_context("forkserver")
    results = {}
    connections: dict[str, Connection] = {}

    def turn(name: str) -> tuple[float, float]:
        connections[name].send(True)
        return connections[name].recv()

    with ExitStack() as pipes:  # If one contestant fails, closing these ends the others.
        for name, contestant in contestants.items():
            ours, theirs = context.Pipe()
            connections[name] = pipes.enter_context(ours)
            context.Process(target=_compete, args=(contestant, theirs)).start()
            theirs.close()
            ours.recv()  # It is set up.
        turns = [{name: turn(name) for name in contestants} for _ in range(warm_ups + rounds)][warm_ups:]
        for name, connection in connections.items():
            connection.send(False)
            results[name] = Result(median(x[name][0] for x in turns), turns[-1][name][1], connection.recv())
    return results


def side_by_side(
    ours: Prepare, *others: Prepare, rounds: int = 5, warm_ups: int = 1, multiplies: bool = False
) -> list[Result]:
    """A result for each job. If ours `multiplies` most of the time, its share of the machine's rate is noted."""
    contestants = {"ours": partial(_repeat, ours, multiplies)}
    contestants |= {str(index): partial(_repeat, job, False) for index, job in enumerate(others)}
    results = race(contestants | ({"limit": partial(_repeat, products, True)} if multiplies else {}), rounds, warm_ups)
    if limit := results.pop("limit", None):
        own = results["ours"]
        own.notes["share"] = own.notes["flops"] / own.seconds / (limit.notes["flops"] / limit.seconds)
    return list(results.values())


def products() -> Callable[[], object]:
    """Large float32 matrix products by the quickest way that it has, the measure of a machine."""
    first, second = torch.randn(2, *[2048 if DEVICE.type == "cpu" else 8192] * 2, device=DEVICE)
    return lambda: [len(linear(first, second)) for _ in range(8)]


def _compete(contestant: Callable[[Turns], None], connection: Connection) -> None:
    keep_freed_memory()  # As a recipe's command does. Baselines get it too.
    contestant(turns := Turns(connection))
    connection.send(turns.notes)


def _repeat(prepare: Prepare, mask: bool, turns: Turns) -> None:
    job = prepare()
    while turns.next():
        job()
    if mask:
        in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
        with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
            job()
        turns.notes["flops"] = counter.get_total_flops()
