"""Held-out PSNR against time for splats, the grid and classic NeRF; and the rasteriser beside the plain one."""

import argparse
import contextlib
import json
import resource
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.timing import DEVICE, Result, Row, side_by_side
from common.checkpointer import Checkpointer
from common.files import write_json
from common.report.pictures import new_figure
from recipes import nerf, splats
from recipes.commands.scenes import SceneSpec
from recipes.data.photos.captures import read_capture
from recipes.data.photos.pixels import Pixels
from recipes.evaluation.images import image_scores
from recipes.models.cameras import Camera
from recipes.models.radiance.rendering import Scene, blend
from recipes.models.splats import plain
from recipes.models.splats.model import Splats, balls
from recipes.synthetic.toy_scene import write_toy_scene

MODELS = {
    "splats": "--spec=fast",
    "grid": "--spec=fast",
    "classic": "--spec=paper --set=precrop_steps=0 --set=rays_from=all --set=pixel_center=0.5 --set=max_image_side=480",
}
LATTICE = 24
"""The curves score so many rows and columns of each held-out view. Classic NeRF would need hours for all."""
NUM_SPLATS = 50_000
WIDTH = 480
HEIGHT = 360


class TimeIsUp(BaseException):
    """Not an error, so the recipe lets it pass."""


@torch.no_grad()
def sampled_psnr(spec: SceneSpec, model: torch.nn.Module, pixels: Pixels) -> float:
    """`psnr_matched` on the lattice."""
    scores = []
    start = 0
    background = spec.background_level
    for camera in pixels.cameras:
        rows, columns = (((torch.arange(LATTICE) + 0.5) * x / LATTICE).long() for x in (camera.height, camera.width))
        ids = (rows[:, None] * camera.width + columns).flatten()
        rays, rgba, mask = pixels[(start + ids).to(pixels.device)]
        if isinstance(model, Splats) and isinstance(spec, splats.Spec):
            colors = splats.render(spec, model, camera).color.flatten(0, 1)[ids]
        else:
            colors = model(rays).on(background)
        image, truth = (x.cpu().numpy().reshape(LATTICE, LATTICE, 3) for x in (colors, blend(rgba, background)))
        scores.append(image_scores(image, truth, mask.cpu().numpy().reshape(LATTICE, -1) > 0)["psnr_matched"])
        start += camera.width * camera.height
    return float(np.mean(scores))


def train(name: str, data: Path, run: Path, minutes: float, clock: Callable[[], float]) -> dict[str, Any]:
    """Run the recipe to its end or for so long. The time counts from reading the photos, without that of the curve."""
    shutil.rmtree(run, ignore_errors=True)
    curve: list[tuple[float, float]] = []
    began = clock()
    save_if_due = Checkpointer.save_if_due

    def score_if_due(checkpointer: Checkpointer) -> None:
        nonlocal began
        save_if_due(checkpointer)
        spent = clock() - began
        spec = checkpointer.run.spec
        if spent > min(60 * minutes, 1.3 * curve[-1][0] if curve else 0) or checkpointer.state.finished:
            capture = read_capture(spec, checkpointer.run.folder)
            held_out = Pixels(capture.test or capture.val, spec, DEVICE)
            curve.append((spent, sampled_psnr(spec, checkpointer.model, held_out)))
            began = clock() - spent
            if spent > 60 * minutes and not checkpointer.state.finished:
                raise TimeIsUp

    with (
        patch.object(Checkpointer, "save_if_due", score_if_due),
        contextlib.redirect_stdout(sys.stderr),
    ):
        with contextlib.suppress(TimeIsUp):
            recipe = splats if name == "splats" else nerf
            recipe.main([*MODELS[name].split(), f"--run={run}", f"--set=data={data}", "--set=eval_every=null"])
        scores = json.loads(file.read_bytes())["metrics"] if (file := run / "results.json").exists() else {}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)
    return {"curve": curve, "scores": scores, "gib": peak}


def plot(runs: dict[str, dict[str, dict[str, Any]]], unit: str, file: Path) -> None:
    figure = new_figure(4.2 * len(runs), 3.4)
    for axes, (capture, own) in zip(figure.subplots(1, len(runs), squeeze=False)[0], runs.items(), strict=True):
        for name, run in own.items():
            axes.semilogx(*zip(*run["curve"], strict=True), ".-", label=name)
        axes.set(title=capture, xlabel=unit, ylabel="held-out PSNR, matched (dB)")
        axes.tick_params(axis="x", which="minor", labelbottom=False)
        axes.legend()
    figure.savefig(file)


def curves(
    captures: Sequence[Path], output: Path, models: Sequence[str] = (*MODELS,), minutes: float = 10, cpu: bool = False
) -> Iterator[Row]:
    """Each run is kept in `output`, and made again only if its file is deleted."""
    runs: dict[str, dict[str, dict[str, Any]]] = {}
    for data in captures:
        for name in models:
            if not (file := output / "scenes" / f"{name}-{data.name}{'-cpu' * cpu}.json").exists():
                with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                    clock = time.process_time if cpu else time.perf_counter
                    write_json(file, pool.submit(train, name, data, file.with_suffix(""), minutes, clock).result())
            run = runs.setdefault(data.name, {})[name] = json.loads(file.read_bytes())
            remark = ", ".join(f"{key} {x:.3f}" for key, x in run["scores"].items()) or "stopped early"
            yield Row(f"`{name}` on {data.name}", Result(run["curve"][-1][0], run["gib"]), None, remark)
    plot(runs, "processor seconds" if cpu else "seconds", output / "splats-speed.png")


def view_and_gradient(is_plain: bool, threads: int | None = None) -> Callable[[], object]:
    """A slab of splats of a few pixels each, about twenty deep."""
    torch.manual_seed(0)
    torch.set_num_threads(threads or torch.get_num_threads())
    places = (torch.rand(NUM_SPLATS, 3) - 0.5) * torch.tensor([4, 3, 1]) - torch.tensor([0, 0, 4])
    sizes = 0.012 * (0.5 * torch.randn(NUM_SPLATS)).exp()
    opacities = 0.05 + 0.9 * torch.rand(NUM_SPLATS)
    scene = Scene(1, 9, [0] * 3, [1] * 3, False, [WIDTH, HEIGHT], [WIDTH] * 2)
    model = Splats(scene, balls(places, sizes, torch.rand(NUM_SPLATS, 3), opacities, degree=2)).to(DEVICE)
    camera = Camera(np.eye(3, 4), WIDTH, HEIGHT, WIDTH, WIDTH, WIDTH / 2, HEIGHT / 2)
    view = model.viewpoint(camera, 0.5)

    def job() -> None:
        model.zero_grad()
        ones = torch.ones_like(model.screen_gradients)
        image = (
            plain.rasterise(model.gaussians, view, ones, ones.expand(3, -1))[:3] if is_plain else model(camera).color
        )
        image.square().mean().backward()

    return job


def rasteriser() -> Iterator[Row]:
    job = f"{NUM_SPLATS:,} splats at {WIDTH}×{HEIGHT}, forward and back"
    ours, theirs = side_by_side(*(partial(view_and_gradient, x) for x in (False, True)), rounds=3)
    yield Row(job, ours, theirs, "baseline: the same model written plainly")
    if DEVICE.type == "cpu":
        two, one = side_by_side(*(partial(view_and_gradient, False, x) for x in (2, 1)), rounds=40)
        yield Row("the same on two threads", two, one, "baseline: one thread")


def rows(captures: Sequence[Path], output: Path) -> Iterator[Row]:
    yield from rasteriser()
    if not (captures or (output / "generated").exists()):
        write_toy_scene(output / "generated", 100, side=200)
    yield from curves(captures or [output / "generated"], output)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.splats", description=__doc__)
    parser.add_argument("captures", nargs="*", type=Path, help="for the curves; without any, the rasteriser is timed")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--minutes", type=float, default=10, help="after which a run is stopped")
    parser.add_argument("--cpu-time", action="store_true", help="count processor time, as on a busy machine")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"))
    args = parser.parse_args()
    table = curves(args.captures, args.output, args.models, args.minutes, args.cpu_time)
    print(Row.HEADER, *(table if args.captures else rasteriser()), sep="\n")


if __name__ == "__main__":
    main()
