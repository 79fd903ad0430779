"""HPLFlowNet's full network in float32, beside the plain version, whose lattices are made outside its time.

`python -m benchmarks.sceneflow [PAIR]` gives only the step on a large cloud, beside that on a usual one.
"""

import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.plain_sceneflow import PlainFlow
from benchmarks.timing import DEVICE, Row, Turns, race, side_by_side
from recipes.data.sweeps.pairs import TO_MODEL_AXES, guess_up, read_pair
from recipes.models.flow.hplflownet import HPLFlowNet, NetworkSpec
from recipes.models.flow.lattice import build_levels, link, offsets
from recipes.models.flow.pair import Pair
from recipes.synthetic.toy_streets import toy_street

POINTS = 8192
MANY_POINTS = 100_000


def clouds(file: Path | None, count: int) -> list[torch.Tensor]:
    """Source, target and flow. More points than a pair has are further copies of it, side by side."""
    pair: Pair = read_pair((file,)) if file else toy_street(0, beams=32, columns=1024, length=35)
    pair = pair.turned(TO_MODEL_AXES[guess_up(file, pair.source)]) if file else pair
    random = np.random.default_rng(0)
    pair = pair.rows(*(random.permutation(len(cloud))[:POINTS] for cloud in (pair.source, pair.target)))
    shifts = np.array([[500 * (k % 4), 0, 500 * (k // 4)] for k in range(-(-count // POINTS))], np.float32)[:, None]
    arrays = pair.source + shifts, pair.target + shifts, np.asarray(pair.flow) + 0 * shifts
    return [torch.from_numpy(x.reshape(-1, 3)[:count]).to(DEVICE) for x in arrays]


def training_step(file: Path | None, count: int, plain: bool = False) -> Callable[[], None]:
    source, target, truth = clouds(file, count)
    model = HPLFlowNet(NetworkSpec()).to(DEVICE)
    flow = PlainFlow(model, source, target) if plain else lambda: model([source], [target])[0]
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, fused=None if plain else True)

    def step() -> None:
        optimizer.zero_grad()
        (flow() - truth).norm(dim=1).mean().backward()
        optimizer.step()

    return step


def lattices(source: torch.Tensor, target: torch.Tensor) -> None:
    """Both clouds' levels, with every search for neighbours that a step makes and more."""
    numbers = torch.arange(2, device=DEVICE).repeat_interleave(len(source))
    for index, level in enumerate(build_levels(torch.cat([source, target]), numbers, NetworkSpec().scales)):
        for _ in range(2):
            link(level.keys, level.keys, 1)
        if index >= 2:
            link((level.keys[: len(level.keys) // 2, None] + offsets(1, DEVICE)).unique(), level.keys, 1)


def building(file: Path | None) -> Callable[[], None]:
    return partial(lattices, *clouds(file, POINTS)[:2])


def rows(file: Path | None) -> Iterator[Row]:
    steps = (partial(training_step, file, POINTS, plain) for plain in (False, True))
    ours, plain, built = side_by_side(*steps, partial(building, file), rounds=3, multiplies=True)
    remark = f"both lattices are {built.seconds / ours.seconds:.1%} of ours"
    yield Row(f"Scene flow training step, {POINTS:,} points", ours, plain, remark)


def large_cloud(file: Path | None) -> Iterator[Row]:
    """Both are timed on their second step. Processor time is given too, as a busy machine hardly changes it."""
    many, usual = race({str(count): partial(_steps, file, count) for count in (MANY_POINTS, POINTS)}, rounds=1).values()
    spent = f"{many.notes['processor']:.0f} s and {usual.notes['processor']:.1f} s of processor time"
    remark = f"baseline: {POINTS:,}; {spent}, for {MANY_POINTS / POINTS:.1f}× the points"
    yield Row(f"`sceneflow` step of the full network, {MANY_POINTS:,} points", many, usual, remark)


def _steps(file: Path | None, count: int, turns: Turns) -> None:
    step = training_step(file, count)
    while turns.next():
        began = time.process_time()
        step()
        turns.notes["processor"] = time.process_time() - began


if __name__ == "__main__":
    print(Row.HEADER, *large_cloud(Path(sys.argv[1]) if sys.argv[1:] else None), sep="\n")
