"""Niantic's SPZ, version 3: Gaussian splats in about a tenth of a PLY file. Its y is up."""

# Axes: N splats, K coefficients of the harmonics for each colour.

import gzip
import struct
from pathlib import Path

import numpy as np

from common.files import write_bytes

MAGIC = b"NGSP"
VERSION = 3
DEGREES = {0: 0, 3: 1, 8: 2, 15: 3}
COLOR_SCALE = 0.15
STEPS = 8, 16
"""Of the 256 levels, harmonics of degree 1 use every eighth and the others every sixteenth, for gzip to shorten."""


def write_spz(
    path: Path,
    positions: np.ndarray,
    scales: np.ndarray,
    rotations: np.ndarray,
    opacities: np.ndarray,
    colors: np.ndarray,
    harmonics: np.ndarray,
) -> None:
    """From the values of a PLY file, with a splat in each column. The harmonics are [3·K, N], colour after colour."""
    count = positions.shape[1]
    per_color = len(harmonics) // 3
    fraction_bits = int(np.clip(22 - np.log2(np.abs(positions).max(initial=1e-9)), 0, 16))
    fixed = np.ascontiguousarray(np.round(positions.T * 2.0**fraction_bits), "<i4")
    steps = np.where(np.arange(per_color) < 3, *STEPS)[:, None]
    levels = harmonics.reshape(3, per_color, count).transpose(2, 1, 0) * 128 + 128  # [N, K, 3]
    parts = [
        struct.pack("<4sIIBBBx", MAGIC, VERSION, count, DEGREES[per_color], fraction_bits, 0),
        fixed.view(np.uint8).reshape(count, 3, 4)[..., :3].tobytes(),
        _bytes(255 * (0.5 + 0.5 * np.tanh(opacities / 2))),
        _bytes(255 * (0.5 + COLOR_SCALE * colors.T)),
        _bytes(16 * (scales.T + 10)),
        _smallest_three(np.roll(rotations.T, -1, axis=1)).tobytes(),
        _bytes(np.round(levels / steps) * steps),
    ]
    write_bytes(path, gzip.compress(b"".join(parts), compresslevel=6, mtime=0))


def _bytes(levels: np.ndarray) -> bytes:
    return np.round(levels).clip(0, 255).astype(np.uint8).tobytes()


def _smallest_three(quaternions: np.ndarray) -> np.ndarray:
    """[N] words for [N, 4] x, y, z and w: the place of the largest, then a sign and nine bits for each other."""
    quaternions = quaternions / np.linalg.norm(quaternions, axis=1, keepdims=True)
    largest = np.abs(quaternions).argmax(axis=1)
    quaternions = quaternions * np.sign(np.take_along_axis(quaternions, largest[:, None], axis=1))
    others = quaternions[np.arange(4) != largest[:, None]].reshape(-1, 3)
    fields = (others < 0) << 9 | np.round(511 * np.sqrt(2) * np.abs(others)).clip(max=511).astype(np.int64)
    return (largest << 30 | (fields << [20, 10, 0]).sum(axis=1)).astype("<u4")
