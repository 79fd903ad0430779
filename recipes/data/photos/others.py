"""Another method's renders, matched with held-out views by stem."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from common.errors import UserError, some
from recipes.data.photos.captures import PhotoSpec
from recipes.data.photos.images import Fitted
from recipes.data.photos.views import IMAGE_SUFFIXES, View, without_suffix
from recipes.io.images import image_size
from recipes.io.inputs import list_inputs
from recipes.io.naming import short_names


def match_renders(inputs: list[Path], views: list[View], spec: PhotoSpec) -> dict[str, Fitted]:
    """By each view's name, its render, reduced as the photo is. Of files with one stem, the least nested counts."""
    by_stem = defaultdict(list)
    for path in dict.fromkeys(list_inputs(inputs, IMAGE_SUFFIXES)):
        by_stem[without_suffix(path.stem).casefold()].append(path)
    matches = dict[str, Fitted]()
    missing = []
    for view, stem in zip(views, short_names([without_suffix(view.name) for view in views]), strict=True):
        if not (files := by_stem[stem.casefold()]):
            missing.append(stem)
            continue
        files = [file for file in files if len(file.parts) == min(len(x.parts) for x in files)]
        if len(files) > 1:
            raise UserError(f"It is unclear which of {some(files)} is the render of {view.name}. Keep one of them.")
        matches[view.name] = _fitted(files[0], view, spec)
    if missing:  # Scoring the others alone would reward a method for its failures.
        raise UserError(
            f"--input has no render for {len(missing)} of the {len(views)} held-out views: {some(missing)}. "
            "Name each image as its photo is named."
        )
    return matches


def _fitted(file: Path, view: View, spec: PhotoSpec) -> Fitted:
    scored = Fitted.of(view, *spec.reduction)
    full = Fitted.of(view, 1, None).camera
    factors = {(full.width, full.height): scored.factor, (scored.camera.width, scored.camera.height): 1}
    if (size := image_size(file)) not in factors:
        raise UserError(
            f"{file} is {size[0]}×{size[1]}, and {view.name} is scored at {scored.camera.width}×{scored.camera.height}."
            f" Render at that size or at {full.width}×{full.height}, or set downscale and max_image_side to suit."
        )
    return Fitted(replace(view, image=file, stretch=False), scored.camera, 0, factors[size])


def read_render(render: Fitted) -> Tensor:
    """[H, W, 4] RGBA in [0, 1]."""
    return torch.from_numpy(render.pixels()) / 255
