"""Random numbers that are functions of what they are for, never of a process or of earlier draws.

There is thus no random state to save, and no way of cutting a batch can change a draw.
"""

import hashlib
import random

import numpy as np
import torch
from torch import Tensor

MAX_FOR_NUMPY = 1 << 16
"""For up to so many numbers, NumPy takes less time than calling PyTorch does."""


def key(*labels: int | str) -> int:
    """A 63-bit seed for labels such as `(seed, "samples", step)`."""
    return int.from_bytes(hashlib.blake2b(repr(labels).encode(), digest_size=8).digest(), "little") >> 1


def generator(*labels: int | str) -> np.random.Generator:
    """A NumPy generator of its own for these labels."""
    return np.random.default_rng(key(*labels))


def integers(places: Tensor, count: int, *labels: int | str) -> Tensor:
    """[B, count] uniform integers in [0, 2⁶²) for [B] places in a batch, the same on every device.

    This is SplitMix64 (Steele et al. 2014), whose n-th output needs none of the earlier ones.
    """
    if places.is_cpu and len(places) * count <= MAX_FOR_NUMPY and not torch.compiler.is_compiling():
        return torch.from_numpy(_integers_in_numpy(places.numpy(), count, key(*labels)))
    counters = places[:, None] * count + torch.arange(count, device=places.device)
    state = counters * _signed(0x9E3779B97F4A7C15) + key(*labels)
    state = (state ^ _shift(state, 30)) * _signed(0xBF58476D1CE4E5B9)
    state = (state ^ _shift(state, 27)) * _signed(0x94D049BB133111EB)
    return _shift(state ^ _shift(state, 31), 2)


def uniform(places: Tensor, count: int, *labels: int | str) -> Tensor:
    """[B, count] uniform numbers strictly between 0 and 1."""
    return ((integers(places, count, *labels) >> 39) + 0.5) / 2**23


def normal(places: Tensor, count: int, *labels: int | str) -> Tensor:
    """[B, count] standard normal numbers."""
    return to_normal(uniform(places, count, *labels))


def to_normal(numbers: Tensor) -> Tensor:
    """Uniform numbers between 0 and 1 as standard normal ones. MPS has no `ndtri`."""
    return torch.special.ndtri(numbers.cpu()).to(numbers.device) if numbers.is_mps else torch.special.ndtri(numbers)


def seed_global_generators(device: torch.device, *labels: int | str) -> None:
    """For `torch.rand`, `nn.Dropout`, `np.random` and `random`, which then resume exactly with no state saved.

    They still give an item other numbers when its batch is split in another way. `torch.manual_seed` is far slower.
    """
    seed = key(*labels)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def shuffled(positions: np.ndarray, count: int, *labels: int | str) -> np.ndarray:
    """What stands at these positions in a random order of `range(count)`, without making the whole order.

    A Feistel network permutes a power of two; a result past `count` is put through it again (Black and Rogaway 2002).
    """
    bits = max(2, (count - 1).bit_length())
    high = np.uint64(bits // 2)
    low = np.uint64(bits - bits // 2)
    keys = generator(*labels).integers(2**64, size=6, dtype=np.uint64)
    items = positions.astype(np.uint64)
    pending = np.arange(len(positions))
    while len(pending):
        left, right = np.divmod(items[pending], np.uint64(1) << low)
        for salt in keys:
            mixed = (right + salt) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right, high, low = right, left ^ (mixed >> (np.uint64(64) - high)), low, high
        items[pending] = (left << low) | right
        pending = pending[items[pending] >= count]
    return items.astype(np.int64)


def _integers_in_numpy(places: np.ndarray, count: int, seed: int) -> np.ndarray:
    counters = places.astype(np.uint64)[:, None] * count + np.arange(count, dtype=np.uint64)
    state: np.ndarray = counters * 0x9E3779B97F4A7C15 + seed
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return ((state ^ (state >> 31)) >> 2).view(np.int64)


def _signed(value: int) -> int:
    return value - (1 << 64)


def _shift(value: Tensor, bits: int) -> Tensor:
    """Shift right as if unsigned."""
    return (value >> bits) & ((1 << (64 - bits)) - 1)
