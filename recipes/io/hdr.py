"""The two kinds of HDR in ITU-R BT.2100, as ordinary colours."""

from collections.abc import Callable

import numpy as np

WHITE_NITS = 203
PEAK = 1000 / WHITE_NITS
"""Phones go up to 1,000 nits. With the peak fixed, all frames are mapped alike."""
KNEE = 0.3
"""Light below this share of white is left as it is."""
BT2020_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])

Transfer = Callable[[np.ndarray], np.ndarray]
"""From a signal in [0, 1] to nits."""


def perceptual_quantizer(signal: np.ndarray) -> np.ndarray:
    root = signal ** (32 / 2523)
    return 10_000 * ((root - 107 / 128).clip(min=0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)


def hybrid_log_gamma(signal: np.ndarray) -> np.ndarray:
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return 1000 * scene**1.2


TRANSFERS: dict[int, Transfer] = {16: perceptual_quantizer, 18: hybrid_log_gamma}
"""By their numbers in ITU-T H.273."""


def tone_mapped(image: np.ndarray, transfer: Transfer) -> np.ndarray:
    """[H, W, 3] bytes for [H, W, 3] 16-bit signals. Above the knee, a hyperbola takes the peak to white."""
    table = (transfer(np.linspace(0, 1, 1 << 16)) / WHITE_NITS).astype(np.float32)
    light = (table[image] @ BT2020_TO_BT709.T.astype(np.float32)).clip(min=0)
    brightest = light.max(axis=2, keepdims=True).clip(min=KNEE)
    excess = brightest - KNEE
    mapped = KNEE + excess / (1 + excess * (1 / (1 - KNEE) - 1 / (PEAK - KNEE)))
    return (255 * (light * (mapped / brightest)).clip(max=1) ** (1 / 2.4)).round().astype(np.uint8)
