"""Whether every model computes on this machine's accelerator what it does on the CPU, and how fast.

Each is trained for a few steps, resumed, evaluated and applied through its recipe's command line, on generated data.
"""

import argparse
import contextlib
import io
import json
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from itertools import pairwise
from pathlib import Path

import joblib
import numpy as np
import torch
from torch import Tensor

from common.checkpoints import CheckpointFolder
from common.metrics import read_rows
from recipes.models.splats.backends import gsplat_problem

STEPS = 8
RESUMED_FROM = 4
SHORTENED = {
    "deepsdf": "batch_size=4 eikonal_weight=0.002 decoder.dropout=[1] fit.steps=4 resolution=24",
    "metasdf": "val_share=0 pretrain=null noise=0.005 lr=1e-4 resolution=16",
    "nerf": "generated_views=8 max_image_side=24 batch_size=512 grid.resolution=48 grid.growth_steps=6 lr=1e-3 "
    "video_frames=2 resolution=0",
    "splats": "generated_views=8 max_image_side=24 batch_size=3 splats.sketch_steps=10 lr=1e-3 "
    "video_frames=2 resolution=0",
    "sceneflow": "generated_pairs=5 val_share=0.2 batch_size=2 points=256 lr=1e-5",
}
"""Changes to each `demo`."""
SHAPES = "generated_shapes=5 prepared_samples=20000 test_share=0.2"
MODELS = {
    "deepsdf": "",
    "deepsdf-siren": "decoder.family=siren decoder.nonlinearity=sine decoder_lr=1e-5",
    "metasdf": "",
    "metasdf-plain": "encoder.kind=none decoder.kind=pe inner.lr=0.1",
    "nerf-grid": "",
    "nerf-classic": "model=nerf roughness_weight=0 nerf.width=64 nerf.fine_width=64 nerf.samples=16 "
    "nerf.fine_samples=16 loss=[Color_L2,CoarseColor_L2] lr=1e-4",
    "nerf-spheres": "model=spheres roughness_weight=0 spheres.width=64 near=5 far=9 lr=1e-4",
    "splats": "",
    "splats-refined": "splats.rates.cameras=0.1 splats.normal_weight=0.02",
    "sceneflow-shallow": "",
    "sceneflow-full": "network.size=full network.levels=[]",
    "sceneflow-pillars": "network.kind=pillars",
}
SCORES = {"deepsdf": "sdf_error", "metasdf": "chamfer_l1", "nerf": "psnr", "splats": "psnr", "sceneflow": "epe3d"}
LIMITS = {"Loss": 1e-3, "Gradients": 1e-2, "Resume": 2e-2, "Score": 2e-2}
"""Of relative differences. A rounding can switch a ReLU or a sample's cell, which moves more than the last digit."""


class CommandFailed(Exception):
    """With what the command printed."""


class Worker(ProcessPoolExecutor):
    """Runs commands in a process of its own, since Accelerate keeps to the device that a process first used."""

    def __init__(self, device: str, folder: Path) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        self.device = device
        self.folder = folder

    def run(self, model: str, name: str, *arguments: object) -> Path:
        """A command on the run of this name. Returns its folder."""
        recipe = model.split("-")[0]
        run = self.folder / model / name
        settings = f"{SHORTENED[recipe]} {MODELS[model]} steps={STEPS} eval_every=null device={self.device}"
        words = [f"--set={x}" for x in f"{settings} snapshots=[1,{RESUMED_FROM}]".split()]
        if recipe in ("deepsdf", "metasdf"):
            words.append(f"--set=data={self._shapes()}")
        self.submit(_command, recipe, ["--spec=demo", f"--run={run}", *words, *map(str, arguments)]).result()
        return run

    def _shapes(self) -> Path:
        """Prepared once, for both workers."""
        if not (shapes := self.folder.with_name("shapes")).exists():
            words = ["prepare", "--spec=demo", f"--run={self.folder / 'preparing'}", f"--output={shapes}"]
            words += [f"--set={x}" for x in f"{SHAPES} device={self.device}".split()]
            self.submit(_command, "deepsdf", words).result()
        return shapes


def _command(recipe: str, arguments: list[str]) -> None:
    with (
        contextlib.redirect_stdout(printed := io.StringIO()),
        contextlib.redirect_stderr(printed),
        joblib.parallel_config(backend="sequential"),  # Idle workers would keep this process alive for minutes.
    ):
        try:
            import_module(f"recipes.{recipe}").main(arguments)
        except SystemExit as stop:
            if isinstance(stop.code, int) and stop.code > 128:  # A signal. Nobody may be left to end this worker.
                os._exit(stop.code)
            if stop.code not in (None, 0, 3):  # After so few steps, a result may well fail its check.
                raise CommandFailed(f"{printed.getvalue()}Exit: {stop.code}") from None


@dataclass
class Comparison:
    differences: dict[str, float]
    """By the names of `LIMITS`."""
    cpu_seconds: float
    device_seconds: float

    @property
    def mismatches(self) -> list[str]:
        return [name for name, limit in LIMITS.items() if not self.differences[name] <= limit]

    def cells(self) -> list[str]:
        times = [f"{1000 * x:.1f} ms" for x in (self.cpu_seconds, self.device_seconds)]
        verdict = f"MISMATCH: {', '.join(self.mismatches)}" if self.mismatches else "ok"
        speed = f"{self.cpu_seconds / self.device_seconds:.1f}×"
        return [*(f"{self.differences[name]:.0e}" for name in LIMITS), *times, speed, verdict]


def compare(model: str, cpu: Worker, device: Worker) -> Comparison:
    recipe = model.split("-")[0]
    if recipe == "splats" and device.device == "cuda" and (problem := device.submit(gsplat_problem).result()):
        raise CommandFailed(f"{problem}, so the CPU's kernels would be compared with themselves.")
    expected = cpu.run(model, "trained")
    found = device.run(model, "trained")
    resumed = device.run(model, "resumed", "--resume", found / "checkpoints" / f"step-{RESUMED_FROM}")
    scored = device.run(model, "scored", "evaluate", "--resume", expected)
    _predict(model, cpu, device)
    scores = [json.loads((x / "results.json").read_bytes())["metrics"][SCORES[recipe]] for x in (scored, expected)]
    losses = [pair for x in (found, resumed) for pair in zip(_logged(x), _logged(expected), strict=True)]
    differences = {
        "Loss": _largest(abs(ours / theirs - 1) for ours, theirs in losses),
        # After one step, Adam's first moment is a fixed multiple of the gradient.
        "Gradients": difference(_moments(found, 1, "exp_avg"), _moments(expected, 1, "exp_avg")),
        # Its second moment at the end tells of every step's gradient, before the checkpoint and after it.
        "Resume": difference(_moments(resumed, STEPS, "exp_avg_sq"), _moments(expected, STEPS, "exp_avg_sq")),
        "Score": abs(scores[0] / scores[1] - 1),
    }
    return Comparison(differences, _step_seconds(expected), _step_seconds(found))


def _predict(model: str, cpu: Worker, device: Worker) -> None:
    arguments = "predict", *_inputs(model.split("-")[0], device.folder)
    try:
        device.run(model, "trained", *arguments)
    except CommandFailed as failure:
        if "No surface was found" not in str(failure):
            raise
        try:  # After so few steps a field may have none, but then it has none on the CPU either.
            cpu.run(model, "trained", *arguments)
        except CommandFailed:
            return
        raise


def difference(found: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    """The largest of any tensor, relative to its norm, or to a hundredth of the largest norm if that is more."""
    if not expected or found.keys() != expected.keys() or any(found[x].shape != expected[x].shape for x in found):
        return math.inf
    floor = torch.stack([x.norm() for x in expected.values()]).max() / 100
    return _largest(((found[name] - x).norm() / x.norm().maximum(floor)).item() for name, x in expected.items())


def _largest(values: Iterable[float]) -> float:
    return float(np.max(list(values)))  # Unlike `max`, it never passes over a NaN.


def _moments(run: Path, step: int, kind: str) -> dict[str, Tensor]:
    moments = CheckpointFolder(run / "checkpoints").at(step).optimizer
    return {name: x.double() for name, x in moments.items() if name.endswith(f"/{kind}")}


def _logged(run: Path, name: str = "loss") -> list[float]:
    return [row[name] for row in read_rows(run) if "loss" in row]


def _step_seconds(run: Path) -> float:
    """The median, without the first step, in which kernels are loaded."""
    return statistics.median(after - before for before, after in pairwise(_logged(run, "seconds")))


def _inputs(recipe: str, folder: Path) -> list[object]:
    """Arguments for `predict`: points on a sphere, and the same moved a little. A scene is filmed."""
    points = np.random.default_rng(0).normal(size=(500, 3))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    files = [folder / f"{index}.xyz" for index in range({"nerf": 0, "splats": 0, "sceneflow": 2}.get(recipe, 1))]
    for index, file in enumerate(files):
        np.savetxt(file, points + np.array([0.1 * index, 0, 5]))
    return ["--input", *files] if files else []


def _print_row(*cells: str) -> None:
    print(f"| {cells[0]:<17} | {' | '.join(f'{cell:<9}' for cell in cells[1:])} |", flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status: 1 if a model differs or fails."""
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"by default all: {' '.join(MODELS)}")
    parser.add_argument("--device", choices=("cuda", "mps", "xpu", "cpu"), help="default: this machine's accelerator")
    args = parser.parse_args(argv)
    if unknown := set(args.models) - MODELS.keys():
        parser.error(f"there is no model {', '.join(sorted(unknown))}")
    present = torch.accelerator.current_accelerator(check_available=True)
    kind = args.device or (present and present.type)
    if kind != "cpu" and (present is None or kind != present.type):
        parser.error(
            f"PyTorch {torch.__version__} finds no {args.device or 'GPU'} here. Check the driver and that this is a "
            "build for it. --device cpu compares the CPU with itself."
        )

    print(f"{torch.cuda.get_device_name() if kind == 'cuda' else kind} beside the CPU, PyTorch {torch.__version__}.")
    print(f"Relative differences. Limits: {', '.join(f'{name} {x:g}' for name, x in LIMITS.items())}.\n")
    header = ["Model", *LIMITS, "CPU step", "Its step", "Speed", "Result"]
    _print_row(*header)
    _print_row(*["---"] * len(header))
    failed = False
    errors = []
    with (
        tempfile.TemporaryDirectory() as folder,
        Worker("cpu", Path(folder, "cpu")) as cpu,
        Worker(str(kind), Path(folder, "device")) as device,
    ):
        for model in dict.fromkeys(args.models):
            try:
                comparison = compare(model, cpu, device)
            except Exception as error:  # Whatever one model lacks on this device, the others are still checked.
                errors.append(f"\n{model}: {error.__cause__ or repr(error)}")
                _print_row(model, *[""] * (len(header) - 2), "FAILED")
            else:
                failed |= bool(comparison.mismatches)
                _print_row(model, *comparison.cells())
    print(*errors, sep="\n", end="", file=sys.stderr)
    return int(failed or bool(errors))


if __name__ == "__main__":
    sys.exit(main())
