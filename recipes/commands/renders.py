"""Renders of held-out views and their scores: a model's own, or another method's by the same rules."""

# Axes: H rows and W columns of an image.

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.memory import Chunks
from common.metrics import means
from common.ownership import require_writable
from common.resumable import Results
from common.run import Run
from recipes.commands.pictured import Pictured
from recipes.commands.views import open_capture, split_views
from recipes.data.photos.others import match_renders, read_render
from recipes.data.photos.pixels import Pixels
from recipes.evaluation.alignment import aligned
from recipes.evaluation.images import fit_gains, image_scores
from recipes.evaluation.lpips import LEAST_SIDE, load_lpips
from recipes.models.cameras import Camera, Cameras, spread
from recipes.models.radiance.rendering import blend
from recipes.models.refinement import Refinement
from recipes.outputs.images import Render, render_paths, write_png

NUM_PICTURES = 8
LEAST_GAIN = 0.05
"""An aligned pose must take this share off the squared error, or the given one was as good."""
ACCELERATOR_FACTOR = 32
"""Anything but a CPU renders this many times as many rays at once, or fewer if its memory runs out."""

Renderer = Callable[..., Render]
"""A recipe's `render(spec, model, camera, pixel_center=None)`."""


@torch.no_grad()
def render_field(spec: Any, field: Any, camera: Camera, pixel_center: float | None = None) -> Render:
    """What a camera sees of a radiance field, traced as many rays at a time as the device likes."""
    device = next(field.parameters()).device
    cameras = Cameras([camera], spec.pixel_center if pixel_center is None else pixel_center, device)

    def colors_and_depths(part: slice) -> Tensor:
        ids = torch.arange(part.start, part.stop, device=device)
        rendering = field(cameras.rays(torch.zeros_like(ids), ids))
        return torch.cat([rendering.on(spec.background_level), rendering.depth[:, None]], dim=1).cpu()

    chunks = Chunks(field.rays_on_a_cpu * (1 if device.type == "cpu" else ACCELERATOR_FACTOR))
    image = torch.cat(chunks.map(colors_and_depths, camera.width * camera.height)).view(camera.height, camera.width, 4)
    return Render(camera, image[..., :3], image[..., 3])


def score_views(
    run: Run,
    model: nn.Module,
    render: Renderer,
    pixels: Pixels,
    refinement: Refinement,
    most: int | None = None,
    folder: Path | None = None,
) -> tuple[dict[str, dict[str, float]], dict[str, np.ndarray]]:
    """The scores of at `most` so many views, worst first, and pictures of a few.

    With a `folder`, the renders are saved there, and the slower scores are taken too.
    """
    paths = render_paths(folder or Path(), pixels.views)
    chosen = spread(len(pixels.views), most)
    indices = {pixels.views[index].name: index for index in chosen}
    pictured = Pictured(list(indices)[place] for place in spread(len(chosen), NUM_PICTURES))
    for path, view in zip(paths if folder else [], pixels.views, strict=False):
        require_writable(path, made_from=[view.image])
    work = Results[tuple[dict[str, float], np.ndarray | None]](
        run, "Evaluating", sorted(indices), model, [view.image for view in pixels.views], lasting=folder is not None
    )
    for name in work.remaining():
        index = indices[name]
        rendered = render(
            run.spec, model, refinement.camera(name, pixels.views[index].lens_name, pixels.cameras[index])
        )
        rgba, mask = pixels.image(index)
        photo = blend(rgba, run.spec.background_level)
        if folder:
            write_png(paths[index], rendered.image)
        scores = image_scores(rendered.color.numpy(), photo.numpy(), mask.numpy()) if mask.any() else {}
        if folder and scores:
            scores |= _lpips_score(run, rendered.color, photo, mask)
            if run.spec.aligned_scores:
                scores |= _aligned_scores(partial(render, run.spec, model), rendered, photo.numpy(), mask.numpy())
        work[name] = scores, rendered.beside(photo) if pictured.wants(name, -scores.get("psnr", np.inf)) else None
    results = work.gather()
    items = {name: results[name][0] for name in sorted(results, key=lambda x: results[x][0].get("psnr", np.inf))}
    pictures = {
        f"{paths[indices[name]].stem}: photo, render, depth": results[name][1] for name in pictured.among(items)
    }
    return items, {caption: picture for caption, picture in pictures.items() if picture is not None}


def _lpips_score(run: Run, image: Tensor, photo: Tensor, mask: Tensor) -> dict[str, float]:
    if not run.spec.lpips or min(mask.shape) < LEAST_SIDE:
        return {}
    return {"lpips": load_lpips().to(run.accelerator.device).between(image.where(mask[..., None], photo), photo)}


def _aligned_scores(
    render: Callable[[Camera], Render], rendered: Render, photo: np.ndarray, mask: np.ndarray
) -> dict[str, float]:
    """Of the right half, from the pose and with the gains that suit the left half."""
    is_left = np.arange(mask.shape[1]) < mask.shape[1] // 2
    left = mask & is_left
    camera = aligned(rendered.camera, rendered.color.numpy(), rendered.depth.numpy(), photo, left)
    images = (x.color.numpy() for x in (rendered, rendered if camera is rendered.camera else render(camera)))
    given, moved = ((x * fit_gains(x[left], photo[left])).clip(0, 1) for x in images)
    is_better = np.square(moved - photo)[left].sum() < (1 - LEAST_GAIN) * np.square(given - photo)[left].sum()
    matched = moved if is_better else given
    scores = image_scores(matched, photo, mask & ~is_left) if (mask & ~is_left).any() else {}
    return {f"{name}_aligned": scores[name] for name in ("psnr", "ssim") if name in scores}


def evaluate_views(
    run: Run,
    model: nn.Module,
    render: Renderer,
    step: int,
    pixels: Pixels | None,
    refinement: Refinement,
    is_held_out: bool,
) -> None:
    """Score every held-out view, save its render, and write the report."""
    folder = run.folder / "renders"
    items, pictures = score_views(run, model, render, pixels, refinement, folder=folder) if pixels else ({}, {})
    run.finish(step, means(items.values()), items, pictures, {"Renders": folder}, ["predict"], is_held_out)


def evaluate_renders(run: Run) -> None:
    """`evaluate --input`, on the held-out views."""
    spec = run.spec
    split = split_views(run, open_capture(run), run.past(), training=False)
    renders = match_renders(run.args.input, split.held_out, spec)
    pixels = Pixels(split.held_out, spec, "cpu")
    results = {}
    for index, view in run.share(list(enumerate(pixels.views))):
        image = blend(read_render(renders[view.name]), spec.background_level)
        rgba, mask = pixels.image(index)
        if mask.any():
            photo = blend(rgba, spec.background_level)
            results[view.name] = image_scores(image.numpy(), photo.numpy(), mask.numpy())
            results[view.name] |= _lpips_score(run, image, photo, mask)
    items = dict(sorted(run.gather(results).items(), key=lambda item: item[1]["psnr"]))
    run.finish(0, means(items.values()), items, {})
