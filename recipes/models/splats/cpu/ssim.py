"""SSIM and its gradient, a row at a time. The lanes are neighbouring pixels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from recipes.models.kernels import kernel
from recipes.models.splats.cpu.lanes import WIDTH, inlined, lanes, load, store
from recipes.models.splats.cpu.threads import in_parallel
from recipes.models.splats.formulas import C1, C2, TAPS, WINDOW

ROWS = 96
"""Of a task."""
EDGE = TAPS - 1


@inlined
def _along(line: np.ndarray, plane: int, j: int) -> Any:
    total = lanes(0)
    for k in range(TAPS):
        total += WINDOW[k] * load(line, (plane, j + k))
    return total


@kernel
def _windows(x: np.ndarray, y: np.ndarray, maps: np.ndarray, top: int) -> None:
    """Fill rows of the [4, H − 10, W − 10] maps: SSIM, and its slopes by the windows' means of x, x² + y² and xy."""
    line = np.zeros((4, x.shape[1] + WIDTH), np.float32)
    for i in range(top, min(top + ROWS, maps.shape[1])):
        for j in range(0, x.shape[1], WIDTH):
            of_x = of_y = squares = products = lanes(0)
            for k in range(TAPS):
                a, b = load(x, (i + k, j)), load(y, (i + k, j))
                wa, wb = WINDOW[k] * a, WINDOW[k] * b
                of_x = of_x + wa
                of_y = of_y + wb
                squares = squares + wa * a + wb * b
                products = products + wa * b
            for plane, value in enumerate((of_x, of_y, squares, products)):
                store(line, (plane, j), value)
        for j in range(0, maps.shape[2], WIDTH):
            a, b = _along(line, 0, j), _along(line, 1, j)
            likeness = 2 * a * b + C1
            match = 2 * (_along(line, 3, j) - a * b) + C2
            per_power = 1 / (a * a + b * b + C1)
            per_spread = 1 / (_along(line, 2, j) - a * a - b * b + C2)
            ssim = likeness * match * per_power * per_spread
            by_mean = b * (match - likeness) * per_power * per_spread + a * ssim * (per_spread - per_power)
            for plane, value in enumerate(
                (ssim, 2 * by_mean, 0 - ssim * per_spread, 2 * likeness * per_power * per_spread)
            ):
                store(maps, (plane, i, j), value)


@kernel
def _pixels(x: np.ndarray, y: np.ndarray, maps: np.ndarray, scale: float, gradient: np.ndarray, top: int) -> None:
    line = np.zeros((3, x.shape[1] + EDGE + WIDTH), np.float32)
    for i in range(top, min(top + ROWS, len(x))):
        for plane in range(3):
            for j in range(0, maps.shape[2], WIDTH):
                total = lanes(0)
                for k in range(max(0, i + 1 - maps.shape[1]), min(TAPS, i + 1)):
                    total += WINDOW[k] * load(maps, (plane + 1, i - k, j))
                store(line, (plane, EDGE + j), total)
        for j in range(0, x.shape[1], WIDTH):
            slope = _along(line, 0, j) + 2 * load(x, (i, j)) * _along(line, 1, j) + load(y, (i, j)) * _along(line, 2, j)
            store(gradient, (i, j), scale * slope)


class Similarity(torch.autograd.Function):
    """As `similarity.plain_ssim`. Only the first image gets a gradient."""

    @staticmethod
    def forward(context: Any, image: Tensor, truth: Tensor) -> Tensor:
        x, y = (tensor.detach().contiguous().numpy() for tensor in (image, truth))
        maps = np.empty((len(x), 4, x.shape[1] - EDGE, x.shape[2] - EDGE), np.float32)
        tasks = [(channel, top) for top in range(0, x.shape[1], ROWS) for channel in range(len(x))]
        in_parallel(lambda task: _windows(x[task[0]], y[task[0]], maps[task[0]], task[1]), tasks)
        context.kept = x, y, maps, tasks
        return torch.tensor(maps[:, 0].mean())

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        x, y, maps, tasks = context.kept
        scale = gradients[0].item() / maps[:, 0].size
        out = np.empty_like(x)
        in_parallel(lambda task: _pixels(x[task[0]], y[task[0]], maps[task[0]], scale, out[task[0]], task[1]), tasks)
        return torch.from_numpy(out), None
