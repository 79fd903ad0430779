"""Ellipses to pixels, front to back, and the gradient's way back. The lanes are a block of 4×4 pixels.

The image is cut into bands of rows, and each band is a task. Within it, each splat is drawn over its own blocks. The
backward pass goes front to back again, taking each splat's light off the final colour, so nothing is kept per pixel.
"""

from typing import Any

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from recipes.models.kernels import kernel
from recipes.models.splats.cpu.lanes import (
    WIDTH,
    Lanes,
    absolute,
    any_of,
    at_least,
    at_most,
    exp2,
    inlined,
    lanes,
    load,
    prefetch,
    store,
    sums,
    where,
)
from recipes.models.splats.cpu.vectors import dot, plus, times
from recipes.models.splats.formulas import STRONGEST

BAND = 32
SIDE = 4
AHEAD = 4
"""Splats come in the order of depth, which is none in memory, so each is asked for this many turns early."""
CENTERS = (np.array(np.divmod(np.arange(WIDTH), SIDE)) + 0.5).astype(np.float32)
"""[2, 16] y and x of a block's pixels."""
HALF = np.float32(0.5)
X, Y, PER_X, PER_Y, SLANT, OPACITY, COLOR, DEPTH, HALF_WIDTH, HALF_HEIGHT, NEARNESS, PLANE = *range(7), *range(9, 14)
"""The columns of an ellipse; `COLOR` and `PLANE` take three. At an offset (dx, dy) from its centre, its alpha is
OPACITY · 2^(−across² − down²), with across = PER_X · (dx − SLANT · dy) and down = PER_Y · dy."""
LIGHT, NEAR, LAST, PLANES = 3, 4, 5, 6
"""The channels of a block, after the colour's. `LAST` is the median depth, or in the backward pass what is to come."""
TWO_LN_2 = np.float32(2 * np.log(2))


@inlined
def _bands(spans: np.ndarray, n: int) -> tuple[int, int]:
    """The first band with the middle of a pixel in the splat's span, and the one after the last."""
    first = int(spans[0, n] + HALF)
    end = int(spans[1, n] + HALF)
    return first // BAND, (end - 1) // BAND + 1 if end > first else first // BAND


@kernel
def list_by_band(spans: np.ndarray, num_bands: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Keys that sort by depth and end in a splat's number; where each band's begin; and each splat's first slot.

    A slot is a pair of a splat and a band. Each has a gradient of its own, so threads never add to the same one.
    """
    count = spans.shape[1]
    depths = spans[2].view(np.uint32)
    starts = np.zeros(num_bands + 1, np.int64)
    first_slots = np.zeros(count + 1, np.int64)
    changes = np.zeros(num_bands + 2, np.int64)
    for n in range(count):
        first, end = _bands(spans, n)
        first_slots[n + 1] = first_slots[n] + end - first
        changes[first] += 1
        changes[end] -= 1
    present = 0
    for band in range(num_bands):
        present += changes[band]
        starts[band + 1] = starts[band] + present
    keys = np.empty(starts[-1], np.int64)
    filled = starts.copy()
    for n in range(count):
        first, end = _bands(spans, n)
        for band in range(first, end):
            keys[filled[band]] = np.int64(depths[n]) << 32 | n
            filled[band] += 1
    return keys, starts, first_slots


@inlined
def _next(ellipses: np.ndarray, keys: np.ndarray, k: int) -> int:
    prefetch(ellipses, (keys[min(k + AHEAD, len(keys) - 1)] & 0xFFFFFFFF,))
    return keys[k] & 0xFFFFFFFF


@inlined
def _blocks(low: Any, high: Any, count: int) -> Any:
    """Those of `count` that have the middle of a pixel between two places."""
    end = np.float32(count * SIDE)
    low = min(max(low + HALF, np.float32(0)), end)
    high = min(max(high + np.float32(SIDE - 0.5), np.float32(0)), end)
    return range(int(low) >> 2, int(high) >> 2)


@inlined
def _copied(ellipses: np.ndarray, n: int) -> Any:
    """An ellipse as a tuple. The compiler would read an array again after each store."""
    return to_fixed_tuple(ellipses[n], WIDTH)


@inlined
def _three(ellipse: Any, first: int) -> Any:
    return ellipse[first], ellipse[first + 1], ellipse[first + 2]


@inlined
def _row(ellipse: Any, y: float, row: int, count: int) -> Any:
    """The blocks of a row that lie both in the ellipse's box and in the slanted strip around it.

    With them come `across` for the block before the first, and `down`.
    """
    x = ellipse[X]
    slant = ellipse[SLANT]
    half_width = ellipse[HALF_WIDTH]
    middle = slant * (np.float32(row * SIDE + 2) - y)
    half = ellipse[HALF_HEIGHT] * ellipse[PER_Y] / ellipse[PER_X] + np.float32(1.5) * abs(slant)
    columns = _blocks(x + max(middle - half, -half_width), x + min(middle + half, half_width), count)
    dx = load(CENTERS, (1,)) + (np.float32((columns.start - 1) * SIDE) - x)
    dy = load(CENTERS, (0,)) + (np.float32(row * SIDE) - y)
    return columns, ellipse[PER_X] * (dx - slant * dy), ellipse[PER_Y] * dy


@inlined
def _alpha(opacity: float, across: Lanes, down: Lanes, light: Lanes, faintest: float, hidden: float) -> Lanes:
    """It is not yet capped."""
    alpha = exp2(at_least((0 - down * down) - across * across, -20), where(light > hidden, opacity, 0))
    return where(alpha > faintest, alpha, 0)


@inlined
def _add(blocks: np.ndarray, row: int, column: int, first: int, weight: Lanes, values: Any) -> None:
    for k in range(3):
        store(blocks, (row, column, first + k), load(blocks, (row, column, first + k)) + weight * values[k])


@inlined
def _channels(blocks: np.ndarray, row: int, column: int, first: int) -> Any:
    place = row, column
    return load(blocks, (*place, first)), load(blocks, (*place, first + 1)), load(blocks, (*place, first + 2))


@inlined
def _new_blocks(rows: int, width: int, channels: int) -> np.ndarray:
    """Zeros, starting on a cache line."""
    shape = (rows + SIDE - 1) // SIDE, (width + SIDE - 1) // SIDE, channels, WIDTH
    size = shape[0] * shape[1] * channels * WIDTH
    memory = np.zeros(size + WIDTH, np.float32)
    skipped = -np.int64(memory.ctypes.data) % 64 // 4
    return memory[skipped : skipped + size].reshape(shape)


@kernel
def blend(ellipses: np.ndarray, keys: np.ndarray, band: int, cutoffs: np.ndarray, image: np.ndarray) -> None:
    """Fill a band of the [6, H, W] image, or of a [9, H, W] one with planes. It has the channels of a block."""
    top = band * BAND
    faintest, hidden = cutoffs
    channels, height, width = image.shape
    rows = min(BAND, height - top)
    blocks = _new_blocks(rows, width, channels)
    blocks[:, :, LIGHT] = 1
    for k in range(len(keys)):
        ellipse = _copied(ellipses, _next(ellipses, keys, k))
        y = ellipse[Y] - np.float32(top)
        for row in _blocks(y - ellipse[HALF_HEIGHT], y + ellipse[HALF_HEIGHT], blocks.shape[0]):
            columns, across, down = _row(ellipse, y, row, blocks.shape[1])
            for column in columns:
                across = across + np.float32(SIDE) * ellipse[PER_X]
                light = load(blocks, (row, column, LIGHT))
                if not any_of(light > hidden):
                    continue
                weight = at_most(_alpha(ellipse[OPACITY], across, down, light, faintest, hidden), STRONGEST) * light
                store(blocks, (row, column, LIGHT), light - weight)
                # This adds, since a choice between the old and the new would become a slow masked store.
                crossing = where(light > 0.5, ellipse[DEPTH], 0) - where(light - weight > 0.5, ellipse[DEPTH], 0)
                store(blocks, (row, column, LAST), load(blocks, (row, column, LAST)) + crossing)
                store(blocks, (row, column, NEAR), load(blocks, (row, column, NEAR)) + weight * ellipse[NEARNESS])
                _add(blocks, row, column, 0, weight, _three(ellipse, COLOR))
                if channels > PLANES:
                    _add(blocks, row, column, PLANES, weight, _three(ellipse, PLANE))
    for channel in range(channels):
        for i in range(rows):
            for j in range(width):
                image[channel, top + i, j] = blocks[i >> 2, j >> 2, channel, (i & 3) << 2 | j & 3]


@kernel
def blend_backward(
    ellipses: np.ndarray,
    spans: np.ndarray,
    keys: np.ndarray,
    band: int,
    cutoffs: np.ndarray,
    image: np.ndarray,
    gradient: np.ndarray,
    first_slots: np.ndarray,
    slots: np.ndarray,
) -> None:
    """From the image's `gradient`, fill the band's [S, 16] slots.

    A slot has the gradients of the centre (2), twice those of the covariance (3), those of the exponent and the colour
    (3); the sum over pixels of the size of the centre's gradient; and the gradients of the inverse distance and of the
    plane (3).
    """
    top = band * BAND
    faintest, hidden = cutoffs
    channels, height, width = image.shape
    rows = min(BAND, height - top)
    blocks = _new_blocks(rows, width, channels)
    for channel in range(channels):  # The gradients, and the loss's share of all that is yet to come.
        for i in range(rows * (channel != LAST)):
            for j in range(width):
                lane = (i & 3) << 2 | j & 3
                slope = gradient[channel, top + i, j]
                blocks[i >> 2, j >> 2, channel, lane] = 1 if channel == LIGHT else slope
                blocks[i >> 2, j >> 2, LAST, lane] += slope * image[channel, top + i, j]
    for k in range(len(keys)):
        n = _next(ellipses, keys, k)
        ellipse = _copied(ellipses, n)
        y = ellipse[Y] - np.float32(top)
        of_x = of_y = of_xx = of_xy = of_yy = of_power = probe = of_near = zero = lanes(0)
        of_color = of_plane = zero, zero, zero
        for row in _blocks(y - ellipse[HALF_HEIGHT], y + ellipse[HALF_HEIGHT], blocks.shape[0]):
            columns, across, down = _row(ellipse, y, row, blocks.shape[1])
            for column in columns:
                across = across + np.float32(SIDE) * ellipse[PER_X]
                light = load(blocks, (row, column, LIGHT))
                if not any_of(light > hidden):
                    continue
                alpha = _alpha(ellipse[OPACITY], across, down, light, faintest, hidden)
                weight = at_most(alpha, STRONGEST) * light
                store(blocks, (row, column, LIGHT), light - weight)
                near = load(blocks, (row, column, NEAR))
                color = _channels(blocks, row, column, 0)
                worth = near * ellipse[NEARNESS] + dot(color, _three(ellipse, COLOR))
                of_near = of_near + weight * near
                of_color = plus(of_color, times(weight, color))
                if channels > PLANES:
                    plane = _channels(blocks, row, column, PLANES)
                    worth = worth + dot(plane, _three(ellipse, PLANE))
                    of_plane = plus(of_plane, times(weight, plane))
                to_come = load(blocks, (row, column, LAST))
                store(blocks, (row, column, LAST), to_come - weight * worth)
                power = where(alpha < STRONGEST, alpha / (1 - alpha) * (light * worth - to_come), 0)
                kx = (TWO_LN_2 * ellipse[PER_X]) * across  # The inverse covariance times the offset.
                ky = (TWO_LN_2 * ellipse[PER_Y]) * down - ellipse[SLANT] * kx
                along_x = power * kx
                along_y = power * ky
                of_x = of_x + along_x
                of_y = of_y + along_y
                of_power = of_power + power
                of_xx = of_xx + along_x * kx
                of_xy = of_xy + along_x * ky
                of_yy = of_yy + along_y * ky
                probe = probe + (absolute(along_x) + absolute(along_y))
        totals = of_x, of_y, of_xx, of_xy, of_yy, of_power, *of_color, probe, of_near, *of_plane
        store(slots, (first_slots[n] + band - _bands(spans, n)[0],), sums(totals))
