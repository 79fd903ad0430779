"""Ellipses to pixels, front to back, and the gradient's way back. The lanes are a block of 4×4 pixels.

The image is cut into bands of rows, and each band is a task. Within it, each splat is drawn over its own blocks. The
backward pass goes front to back again, taking each splat's light off the final colour, so nothing is kept per pixel.
"""

from typing import Any

import numpy as np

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
from recipes.models.splats.formulas import FAINTEST, HIDDEN, STRONGEST

BAND = 32
SIDE = 4
AHEAD = 4
"""Splats come in the order of depth, which is none in memory, so each is asked for this many turns early."""
CENTERS = (np.array(np.divmod(np.arange(WIDTH), SIDE)) + 0.5).astype(np.float32)
"""[2, 16] y and x of a block's pixels."""
HALF = np.float32(0.5)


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
def _columns(ellipses: np.ndarray, n: int, y: float, row: int, count: int) -> Any:
    """The blocks of a row that lie both in the ellipse's box and in the slanted strip around it."""
    x = ellipses[n, 0]
    half_width = ellipses[n, 10]
    slant = ellipses[n, 12]
    half_strip = ellipses[n, 13]
    middle = slant * (np.float32(row * SIDE + 2) - y)
    half = half_strip + np.float32(1.5) * abs(slant)
    return _blocks(x + max(middle - half, -half_width), x + min(middle + half, half_width), count)


@inlined
def _alpha(conic: Any, opacity: float, dx: Lanes, dy: Lanes, light: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Alpha, not yet capped, at these offsets from the centre; and the conic times the offsets."""
    kx = conic[0] * dx + conic[1] * dy
    ky = conic[1] * dx + conic[2] * dy
    alpha = opacity * exp2(at_least(-0.7213475204 * (dx * kx + dy * ky), -20))
    return where(alpha > FAINTEST, where(light > HIDDEN, alpha, 0), 0), kx, ky


@inlined
def _new_blocks(rows: int, width: int, planes: int) -> np.ndarray:
    """Zeros, starting on a cache line."""
    shape = (rows + SIDE - 1) // SIDE, (width + SIDE - 1) // SIDE, planes, WIDTH
    size = shape[0] * shape[1] * planes * WIDTH
    memory = np.zeros(size + WIDTH, np.float32)
    skipped = -np.int64(memory.ctypes.data) % 64 // 4
    return memory[skipped : skipped + size].reshape(shape)


@kernel
def blend(ellipses: np.ndarray, keys: np.ndarray, band: int, image: np.ndarray) -> None:
    """Fill a band of the [6, H, W] image: colour, light that gets through, nearness, and the depth where half did."""
    top = band * BAND
    width = image.shape[2]
    rows = min(BAND, image.shape[1] - top)
    blocks = _new_blocks(rows, width, 6)
    down = load(CENTERS, (0,))
    across = load(CENTERS, (1,))
    blocks[:, :, 3] = 1
    for k in range(len(keys)):
        n = _next(ellipses, keys, k)
        x = ellipses[n, 0]
        y = ellipses[n, 1] - np.float32(top)
        conic = (ellipses[n, 2], ellipses[n, 3], ellipses[n, 4])
        opacity = ellipses[n, 5]
        color = (ellipses[n, 6], ellipses[n, 7], ellipses[n, 8])
        depth = ellipses[n, 9]
        inverse_distance = ellipses[n, 14]
        for row in _blocks(y - ellipses[n, 11], y + ellipses[n, 11], blocks.shape[0]):
            dy = down + (np.float32(row * SIDE) - y)
            for column in _columns(ellipses, n, y, row, blocks.shape[1]):
                light = load(blocks, (row, column, 3))
                if not any_of(light > HIDDEN):
                    continue
                alpha, _, _ = _alpha(conic, opacity, across + (np.float32(column * SIDE) - x), dy, light)
                weight = at_most(alpha, STRONGEST) * light
                for channel in range(3):
                    store(
                        blocks, (row, column, channel), load(blocks, (row, column, channel)) + weight * color[channel]
                    )
                store(blocks, (row, column, 3), light - weight)
                store(blocks, (row, column, 4), load(blocks, (row, column, 4)) + weight * inverse_distance)
                store(blocks, (row, column, 5), where(light > 0.5, depth, load(blocks, (row, column, 5))))
    for plane in range(6):
        for i in range(rows):
            for j in range(width):
                image[plane, top + i, j] = blocks[i >> 2, j >> 2, plane, (i & 3) << 2 | j & 3]


@kernel
def blend_backward(
    ellipses: np.ndarray,
    spans: np.ndarray,
    keys: np.ndarray,
    band: int,
    image: np.ndarray,
    gradient: np.ndarray,
    first_slots: np.ndarray,
    slots: np.ndarray,
) -> None:
    """From the [5, H, W] gradient, fill the band's [S, 16] slots.

    A slot has the gradients of the centre (2), twice those of the covariance (3), those of the exponent and the colour
    (3); the screen-space gradient, which is the sum over pixels of the size of the centre's gradient; and
    that of the inverse distance.
    """
    top = band * BAND
    width = image.shape[2]
    rows = min(BAND, image.shape[1] - top)
    blocks = _new_blocks(rows, width, 6)
    down = load(CENTERS, (0,))
    across = load(CENTERS, (1,))
    for i in range(rows):  # The gradients, the light, and the loss's share of all that is yet to come.
        for j in range(width):
            lane = (i & 3) << 2 | j & 3
            to_come = np.float32(0)
            for channel in range(5):
                blocks[i >> 2, j >> 2, channel, lane] = gradient[channel, top + i, j]
                to_come += gradient[channel, top + i, j] * image[channel, top + i, j]
            blocks[i >> 2, j >> 2, 3, lane] = 1
            blocks[i >> 2, j >> 2, 5, lane] = to_come
    for k in range(len(keys)):
        n = _next(ellipses, keys, k)
        x = ellipses[n, 0]
        y = ellipses[n, 1] - np.float32(top)
        conic = (ellipses[n, 2], ellipses[n, 3], ellipses[n, 4])
        opacity = ellipses[n, 5]
        color = (ellipses[n, 6], ellipses[n, 7], ellipses[n, 8])
        inverse_distance = ellipses[n, 14]
        slot = first_slots[n] + band - _bands(spans, n)[0]
        of_x = of_y = of_xx = of_xy = of_yy = of_power = of_red = of_green = of_blue = probe = of_near = lanes(0)
        for row in _blocks(y - ellipses[n, 11], y + ellipses[n, 11], blocks.shape[0]):
            dy = down + (np.float32(row * SIDE) - y)
            for column in _columns(ellipses, n, y, row, blocks.shape[1]):
                light = load(blocks, (row, column, 3))
                if not any_of(light > HIDDEN):
                    continue
                alpha, kx, ky = _alpha(conic, opacity, across + (np.float32(column * SIDE) - x), dy, light)
                weight = at_most(alpha, STRONGEST) * light
                red = load(blocks, (row, column, 0))
                green = load(blocks, (row, column, 1))
                blue = load(blocks, (row, column, 2))
                near = load(blocks, (row, column, 4))
                own = weight * (red * color[0] + green * color[1] + blue * color[2] + near * inverse_distance)
                behind = load(blocks, (row, column, 5)) - own
                store(blocks, (row, column, 3), light - weight)
                store(blocks, (row, column, 5), behind)
                power = where(alpha < STRONGEST, own - behind * alpha / (1 - alpha), 0)
                along_x = power * kx
                along_y = power * ky
                of_x = of_x + along_x
                of_y = of_y + along_y
                of_power = of_power + power
                of_xx = of_xx + along_x * kx
                of_xy = of_xy + along_x * ky
                of_yy = of_yy + along_y * ky
                of_red = of_red + weight * red
                of_green = of_green + weight * green
                of_blue = of_blue + weight * blue
                probe = probe + absolute(along_x) + absolute(along_y)
                of_near = of_near + weight * near
        totals = of_x, of_y, of_xx, of_xy, of_yy, of_power, of_red, of_green, of_blue, probe, of_near
        store(slots, (slot,), sums(totals))
