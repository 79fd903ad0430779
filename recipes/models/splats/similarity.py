"""SSIM (Wang et al. 2004) as a loss: the same windows as the score has, and a gradient."""

import torch
import torch.nn.functional as F
from torch import Tensor

from recipes.models.splats.formulas import C1, C2, TAPS, WINDOW
from recipes.models.transfers import send


def ssim(image: Tensor, truth: Tensor) -> Tensor:
    """The mean over two [C, H, W] images. One that is smaller than a window is widened with black."""
    if min(image.shape[1:]) < TAPS:
        image, truth = (F.pad(x, (TAPS // 2,) * 4) for x in (image, truth))
    if not image.is_cpu:
        return plain_ssim(image, truth)
    from recipes.models.splats.cpu.ssim import Similarity

    return Similarity.apply(image, truth)


def plain_ssim(image: Tensor, truth: Tensor) -> Tensor:
    window = send(WINDOW, image).expand(4 * len(image), 1, 1, TAPS)
    maps = torch.cat([image, truth, image.square() + truth.square(), image * truth])
    maps = F.conv2d(F.conv2d(maps, window, groups=len(maps)), window.mT, groups=len(maps))
    x, y, squares, products = maps.chunk(4)
    power = x.square() + y.square()
    return ((2 * x * y + C1) * (2 * (products - x * y) + C2) / ((power + C1) * (squares - power + C2))).mean()
