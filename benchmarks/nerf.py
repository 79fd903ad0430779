"""The fast grid beside classic NeRF, and our classic step beside the plain version.

python -m benchmarks.nerf [BLENDER_FOLDER] [--minutes 30] [--output DIR]

Without a folder, the scene is generated. Classic NeRF's curve is kept in DIR, and is not measured again if it is there.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from accelerate import Accelerator

from benchmarks import plain_nerf
from benchmarks.timing import seconds, show, side_by_side
from common.batches import Cut
from common.clock import Clock
from common.files import write_json
from common.pictures import new_figure
from common.profiling import Stopwatch
from common.spec import make_spec, read_settings
from recipes import nerf
from recipes.data.photos.bounds import find_scene
from recipes.data.photos.pixels import Pixels, blend
from recipes.data.photos.toy_scene import write_toy_scene
from recipes.data.photos.transforms import read_blender
from recipes.models.radiance.classic import ClassicField

CHANGES = {"paper": ["precrop_steps=40", "rays_from=all"], "fast": []}
"""On a CPU, `paper` would spend all of its time on the centre crop, and score far worse on whole views."""
SCORED_PIXELS = 8192
"""Of the held-out views. Classic NeRF would take minutes to render them all at each point of its curve."""


class Trainer:
    """A bundled spec's model, trained a step at a time as the recipe does it."""

    def __init__(self, name: str, data: Path, accelerator: Accelerator) -> None:
        file = Path(nerf.__file__).with_name("specs") / "nerf" / f"{name}.yaml"
        self.spec = spec = make_spec(nerf.Spec, read_settings(file), CHANGES[name], file)
        capture = read_blender({split: data / f"transforms_{split}.json" for split in ("train", "test")}, 1)
        self.pixels, self.held_out = (
            Pixels(views, spec, accelerator.device) for views in (capture.train, capture.test)
        )
        self.model = nerf.new_model(spec, find_scene(self.pixels, capture.bounds)).to(accelerator.device)
        self.optimizer, self.clock = nerf.new_optimizer(self.model), Clock(spec, len(self.pixels))
        self.cut = Cut(accelerator, max_items=self.model.rays_on_a_cpu if accelerator.device.type == "cpu" else None)

    def step(self) -> None:
        values = nerf.train_step(self.spec, self.model, self.optimizer, self.pixels, self.clock, self.cut, Stopwatch())
        self.clock.advance(values["loss"])

    @torch.no_grad()
    def psnr(self) -> float:
        """The mean over held-out views, on the same random pixels of each for every model."""
        num_views, errors = len(self.held_out.views), []
        area, random = len(self.held_out) // num_views, torch.Generator().manual_seed(0)
        ids = torch.randint(area, (num_views, SCORED_PIXELS // num_views), generator=random)
        ids = (ids + area * torch.arange(num_views)[:, None]).flatten().to(self.cut.accelerator.device)
        for part in ids.split(self.model.rays_on_a_cpu):
            rays, rgba, _ = self.held_out[part]
            errors.append((self.model(rays).on(1.0) - blend(rgba, 1.0)).square())
        return -10 * torch.cat(errors).view(num_views, -1).mean(dim=1).log10().mean().item()

    def curve(self, limit: float, next_score: Callable[[float], float]) -> list[tuple[float, float, int]]:
        """(seconds of training, PSNR, steps) until `limit` seconds. `next_score` says when to score again."""
        points, spent = [], 0.0
        while spent < limit and not self.clock.finished:
            due = min(limit, next_score(spent))
            while spent < due and not self.clock.finished:
                spent += seconds(self.step)
            points.append((spent, self.psnr(), self.clock.step))
            print(
                f"  {self.spec.model}: {points[-1][1]:.2f} dB after {spent:.1f} s, {self.clock.step} steps", flush=True
            )
        return points


def time_to_equal_psnr(data: Path, accelerator: Accelerator, minutes: float, output: Path) -> Trainer:
    kept = output / f"classic-{data.name}-{minutes:g}-minutes.json"
    if not kept.exists():
        classic = Trainer("paper", data, accelerator)
        write_json(kept, classic.curve(60 * minutes, lambda spent: spent + min(spent + 30, 300)))
    grid = Trainer("fast", data, accelerator)
    curves = {"classic NeRF": json.loads(kept.read_bytes()), "grid": grid.curve(60, lambda spent: 1.2 * spent + 0.3)}
    total, best = curves["classic NeRF"][-1][0], max(psnr for _, psnr, _ in curves["classic NeRF"])
    reached = next((spent for spent, psnr, _ in curves["grid"] if psnr >= best), torch.inf)
    show(f"time to classic NeRF's best, {best:.1f} dB", reached, total)

    figure = new_figure(6, 3.4)
    axes = figure.subplots()
    for name, points in curves.items():
        axes.semilogx([point[0] for point in points], [point[1] for point in points], ".-", label=name)
    axes.axhline(best, color="grey", linewidth=0.8, linestyle="--")
    axes.set(xlabel="seconds of training", ylabel="held-out PSNR (dB)")
    axes.legend()
    figure.savefig(output / "nerf-speed.png")
    return grid


def classic_step_and_render(data: Path, accelerator: Accelerator, grid: Trainer) -> None:
    ours, model = Trainer("paper", data, accelerator), Trainer("paper", data, accelerator).model
    assert isinstance(model, ClassicField) and model.fine
    coarse, fine, optimizer = model.coarse, model.fine, torch.optim.Adam(model.parameters(), lr=5e-4)
    rays, rgba, _ = ours.pixels[ours.pixels.from_one_view(ours.spec.batch_size, 1, 0).to(accelerator.device)]

    def plain_step() -> None:
        optimizer.zero_grad()
        plain_nerf.loss(coarse, fine, rays.origins, rays.directions, blend(rgba, 1.0), jitter=True).backward()
        optimizer.step()

    times = side_by_side({"ours": ours.step, "plain": plain_step}, rounds=3)
    show("classic training step, 1024 rays", times["ours"], times["plain"])

    camera, part = grid.held_out.cameras[0], rays[:256]
    plain_part = torch.no_grad()(lambda: plain_nerf.render(coarse, fine, part.origins, part.directions, False))
    times = side_by_side({"ours": lambda: nerf.render(grid.spec, grid.model, camera), "part": plain_part}, rounds=3)
    plain = times["part"] * camera.width * camera.height / len(part)
    show(f"rendering {camera.width}×{camera.height} with the grid", times["ours"], plain, "plain timed on 256 rays")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument("--minutes", type=float, default=30, help="of classic NeRF's training")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"))
    args, accelerator = parser.parse_args(), Accelerator()
    print(f"NeRF on {accelerator.device}, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as folder:
        data = args.data or Path(folder, "generated")
        if not args.data:
            write_toy_scene(data, 100, side=200)
        classic_step_and_render(data, accelerator, time_to_equal_psnr(data, accelerator, args.minutes, args.output))


if __name__ == "__main__":
    main()
