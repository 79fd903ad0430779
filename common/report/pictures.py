"""Plots for reports and TensorBoard, drawn without a screen. A picture is [H, W, 3] uint8."""

import base64
import io
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BONE = (226, 214, 190)
BLUE = (120, 165, 220)


def new_figure(width: float = 5.0, height: float = 3.2) -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def png_text(picture: np.ndarray) -> str:
    """As a PNG file in Base64."""
    from PIL import Image

    Image.fromarray(picture).save(png := io.BytesIO(), "png")
    return base64.b64encode(png.getvalue()).decode()


def rasterize(figure: "Figure") -> np.ndarray:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()
