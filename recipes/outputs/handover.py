"""Splats for other people: only those that a photo saw, upright and centred, as SPZ or as a page."""

# Axes: N splats, V views.

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch

from common.errors import UserError, needing
from common.files import write_bytes
from recipes.io.spz import write_spz
from recipes.models.cameras import Camera, spread
from recipes.models.splats.editing import moved, seen_by
from recipes.models.splats.formulas import Gaussians
from recipes.models.splats.model import Splats
from recipes.outputs.browser import DEPTH, add_splats, aim, local_server
from recipes.outputs.splats import for_browser
from recipes.outputs.upright import Upright

MOST_VIEWS = 300
SIZES = 0.1, 20
"""SPZ and viewers hold a subject of about this size. Another is scaled by a power of ten."""
DATA_URL_WORKERS = """<script>{
  const make = URL.createObjectURL;
  URL.createObjectURL = (blob) => (blob.type.includes("javascript") ? "" : make(blob));
}</script>"""
"""Chromium runs no module worker from a blob in a local file, and viser's splats would stay unsorted. Given no blob's
address, viser starts its worker from a data URL."""


@dataclass
class Handover:
    splats: Gaussians
    """They are in the `frame`."""
    frame: Upright

    @classmethod
    def of(cls, model: Splats, cameras: list[Camera], turn: Sequence[float], crop: float | None) -> Self:
        """`turn` is degrees about x, y and z in turn. `crop` is a multiple of the subject's box."""
        scene = model.scene
        is_seen = seen_by(model, [cameras[index] for index in spread(len(cameras), MOST_VIEWS)]).numpy()
        splats = Gaussians(*(x.detach().cpu() for x in model.gaussians))
        offsets = splats.positions.T.numpy() - np.array(scene.local_center)  # [N, 3]
        reach = np.abs(offsets / scene.half_sides).max(axis=1)
        kept = torch.from_numpy(is_seen & (reach <= (crop or np.inf)))
        if not kept.any():
            raise UserError("No splat that a photo sees is left to write. Raise crop, or train longer.")

        frame = Upright.of(scene, cameras, offsets[is_seen & (splats.opacities[0].numpy() > 0)] + scene.center, turn)
        if not SIZES[0] <= (size := max(scene.half_sides)) <= SIZES[1]:
            frame.scale = float(10.0 ** -np.floor(np.log10(size)))
        splats = Gaussians(*(x[:, kept] for x in splats))
        return cls(moved(splats, np.array(scene.local_center), frame.rotation, frame.scale), frame)

    def write_spz(self, path: Path) -> None:
        write_spz(path, *(x.numpy() for x in self.splats))

    def write_page(self, path: Path, start: Camera, depth: float, background: float) -> None:
        """It opens where `start` stands, and looks at what is `depth` away. Both are in the cameras' frame."""
        with needing("view", "A page of splats"):
            import viser  # noqa: F401
        to_browser = DEPTH / (self.frame.scale * depth)
        centers, covariances, colors, opacities = for_browser(self.splats, [0.0] * 3)
        start = self.frame.camera(start)
        with closing(local_server(0, path.stem)) as server:
            server.scene.set_up_direction("+y")
            server.scene.set_background_image(np.full((2, 2, 3), background), "png")
            add_splats(server, to_browser * centers, to_browser**2 * covariances, colors, opacities)
            aim(server.initial_camera, start, to_browser * start.position)
            write_bytes(path, server.scene.as_html().replace("<head>", f"<head>{DATA_URL_WORKERS}", 1).encode())
