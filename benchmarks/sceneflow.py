"""HPLFlowNet's full network in float32, beside the plain version.

python -m benchmarks.sceneflow [PAIR.npz]

Without a pair, a street is generated. The plain version's lattices are made beforehand, outside its time.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.plain_sceneflow import PlainFlow
from benchmarks.timing import alone, seconds, show, side_by_side
from recipes.data.sweeps.pairs import TO_MODEL_AXES, Pair, guess_up, read_pair
from recipes.data.sweeps.toy_streets import toy_street
from recipes.models.flow.hplflownet import HPLFlowNet, NetworkSpec
from recipes.models.flow.lattice import build_levels, link, offsets

POINTS = 8192
DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def clouds(file: Path | None, count: int) -> list[torch.Tensor]:
    """Source, target and flow. More points than a pair has are further copies of it, side by side."""
    pair: Pair = read_pair((file,)) if file else toy_street(0, beams=32, columns=1024, length=35)
    pair = pair.turned(TO_MODEL_AXES[guess_up(file, pair.source)]) if file else pair
    random = np.random.default_rng(0)
    pair = pair.rows(*(random.permutation(len(cloud))[:POINTS] for cloud in (pair.source, pair.target)))
    shifts = np.array([[500 * (k % 4), 0, 500 * (k // 4)] for k in range(-(-count // POINTS))], np.float32)[:, None]
    arrays = pair.source + shifts, pair.target + shifts, np.asarray(pair.flow) + 0 * shifts
    return [torch.from_numpy(x.reshape(-1, 3)[:count]).to(DEVICE) for x in arrays]


def training_step(file: Path | None, count: int, plain: bool = False, size: str = "full") -> Callable[[], None]:
    source, target, truth = clouds(file, count)
    model = HPLFlowNet(NetworkSpec.model_validate({"size": size})).to(DEVICE)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pair", nargs="?", type=Path)
    file = parser.parse_args().pair
    print(f"HPLFlowNet on {DEVICE}, {torch.get_num_threads()} threads")
    times = side_by_side({"ours": training_step(file, POINTS), "plain": training_step(file, POINTS, True)}, rounds=3)
    ours, plain = (alone(partial(training_step, file, POINTS, plain))[1] for plain in (False, True))
    show(f"training step, {POINTS} points", times["ours"], times["plain"], f"{ours:.2f} and {plain:.2f} GiB")
    spent = seconds(partial(lattices, *clouds(file, POINTS)[:2]))
    print(f"both lattices: {spent:.3f} s, {spent / times['ours']:.1%} of our step")
    for count in (4 * POINTS, 100_000):
        spent, memory = alone(partial(training_step, file, count))
        print(f"training step, {count} points: {spent:.1f} s, {memory:.2f} GiB", flush=True)


if __name__ == "__main__":
    main()
