"""Depths that a sensor measured along the camera's axis, in the files that `depth_file_path` names."""

# Axes: h rows and w columns of a small map.

from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from common.console import log
from common.errors import UserError
from recipes.data.photos.images import Fitted, same_shape
from recipes.data.photos.views import Capture, View
from recipes.io.images import read_depths, read_header
from recipes.models.cameras import Camera, spread
from recipes.models.depth_scale import find_scale

SIDE = 120
"""Of the maps from which the unit and the box are found."""
MOST_VIEWS = 96
LEAST_AGREEMENT = 0.4
OUTSIDE = 0.2
"""Per cent of the measured points that may lie beyond each wall of the box."""


def read_map(view: View, camera: Camera) -> Tensor:
    """[h, w] depths for the view's upright `camera`, in that one's unit. They are 0 where nothing was measured."""
    if view.depth_file is None:
        return torch.zeros(camera.height, camera.width)
    header = read_header(view.image)
    image = Image.fromarray(read_depths(view.depth_file))
    if not same_shape(image.size, header.size):
        raise UserError(f"{view.depth_file} has another shape than {view.image}. Export the depths again.")
    upright = header.orientation.of_image(image)
    small = upright.resize((camera.width, camera.height), Image.Resampling.NEAREST)  # A mean would blur the edges.
    return torch.from_numpy(np.array(small)) * view.depth_scale


def with_measured_depths(capture: Capture) -> Capture:
    """With the unit of the training views' depths, and the bounds that they give. Held-out ones are not read."""
    measured = [view for view in capture.train if view.depth_file]
    views = [measured[index] for index in spread(len(measured), MOST_VIEWS)]
    cameras = [Fitted.of(view, 1, SIDE).camera for view in views]
    try:
        found = [(view, camera, read_map(view, camera)) for view, camera in zip(views, cameras, strict=True)]
    except UserError as error:
        raise UserError(f"{error} Or set measured_depths=false.") from None
    found = [(view, camera, depths) for view, camera, depths in found if depths.any()]
    if len(found) < 2:
        return without_measured_depths(capture)
    scale, agreement = find_scale([camera for _, camera, _ in found], [depths for _, _, depths in found])
    if agreement < LEAST_AGREEMENT:
        log.warning(
            f"{found[0][0].depth_file} and its like are not used: in the best unit, only {agreement:.0%} of their "
            "depths agree between neighbouring views. They must be dense, along the camera's axis and in one unit."
        )
        return without_measured_depths(capture)
    log.info(f"{len(measured)} training views have measured depths, in steps of {scale:.3g} of the cameras' unit.")

    origin = cameras[0].position
    ranges = {}
    points = []
    for view, camera, depths in found:
        depths = scale * depths.flatten()
        ranges[view.name] = tuple(np.percentile(depths[depths > 0], [1, 50, 99]).tolist())
        points.append(camera.relative_to(origin.tolist()).rays().at(depths[:, None])[depths > 0, 0])
    box = np.percentile(torch.cat(points), [OUTSIDE, 100 - OUTSIDE], axis=0) + origin
    train = [replace(x, depth_scale=scale, depths=x.depths or ranges.get(x.name)) for x in capture.train]
    return replace(capture, train=train, box=box)


def without_measured_depths(capture: Capture) -> Capture:
    return replace(capture, train=[replace(view, depth_file=None) for view in capture.train])
