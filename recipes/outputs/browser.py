"""What the viewer and a saved page ask of viser.

viser's keys move at a fixed speed, and it stores a splat's covariance in float16. So the browser gets a scene about
its centre and at a standard size.
"""

import io
import socket
from contextlib import redirect_stdout
from typing import Any

import numpy as np

from recipes.models.cameras import Camera

HOST = "127.0.0.1"
DEPTH = 5.0
"""In the browser, what the photos look at is typically so far away."""
MAX_VARIANCE = 6e4
"""float16 ends just above it."""


def local_server(port: int, title: str) -> Any:
    """If the port is taken, or 0, any free one is used."""
    import viser

    class LocalServer(viser.ViserServer):
        def request_share_url(self, verbose: bool = True) -> None:
            """viser would open a tunnel from the internet."""

        def close(self) -> None:
            with redirect_stdout(io.StringIO()):
                self.stop()

    try:
        socket.create_server((HOST, port)).close()
    except OSError:
        port = 0
    with redirect_stdout(io.StringIO()):  # Its banner.
        server = LocalServer(HOST, port, title, verbose=False)
    server.initial_camera.far = 2000 * DEPTH
    return server


def add_splats(
    server: Any, centers: np.ndarray, covariances: np.ndarray, colors: np.ndarray, opacities: np.ndarray
) -> Any:
    """They replace any that were there. Returns viser's handle."""
    covariances = covariances / (np.abs(covariances).max(axis=(1, 2), keepdims=True) / MAX_VARIANCE).clip(min=1)
    return server.scene.add_gaussian_splats("/splats", centers, covariances, colors.clip(0, 1), opacities)


def aim(target: Any, camera: Camera, position: np.ndarray, depth: float = DEPTH) -> None:
    """Have one of viser's cameras look as `camera` does, from `position`, and orbit what is `depth` ahead."""
    target.position = position
    target.look_at = position + depth * camera.forward
    target.fov = min(2 * float(np.arctan(camera.height / 2 / abs(camera.fy))), np.pi / 2)
