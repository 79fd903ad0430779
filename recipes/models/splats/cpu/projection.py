"""From splats in space to ellipses on the screen, and the gradient's way back. Each lane is a splat."""

# `view` is a `Viewpoint` as a flat array; see `flat`. `splats` are the arrays of `Gaussians`, and then what
# `through_lens` gives.

from typing import Any

import numpy as np
import torch
from torch import Tensor

from recipes.models.kernels import kernel
from recipes.models.splats import formulas, plain
from recipes.models.splats.cpu.lanes import (
    WIDTH,
    Lanes,
    absolute,
    at_least,
    at_most,
    exp,
    inlined,
    lanes,
    load,
    log_or_more,
    sqrt,
    store,
    transposed,
    where,
)
from recipes.models.splats.cpu.vectors import Vector, cross, dot, dots, mix, plus, times
from recipes.models.splats.formulas import FLAT, Viewpoint

Arrays = tuple[np.ndarray, ...]

POSITION = 9
LENS = 12
WIDE = 22
LIMITS = 23
RADIUS = 27
NEAR = 28
SIZE = 29
BLUR = 31
THINNEST = 32
HAS_PLANES = 33
FAINTEST = 34
PER_SQUARE = 0.7213475204
"""e^(−x²/2) is 2 to the power of minus this times x²."""

_axes, _distort, _harmonics = map(inlined, (formulas.axes, formulas.distort, formulas.spherical_harmonics))


def flat(view: Viewpoint) -> np.ndarray:
    numbers = [*view.world_to_camera.flat, *view.position, *view.pinhole, *view.distortion, view.lens.is_wide]
    numbers += [*view.limits, view.field[4], view.near, view.width, view.height]
    return np.array([*numbers, view.blur, view.thinnest, view.has_planes, view.faintest], np.float32)


def through_lens(view: Viewpoint, positions: Tensor) -> np.ndarray:
    """[8, N] pixels and their Jacobians in the world's axes. No rows for a usual lens, which the kernels know."""
    if view.lens.is_usual:
        return np.empty((0, 0), np.float32)
    turn = positions.new_tensor(view.world_to_camera)
    pixels, slopes = plain.through_any_lens(view, (turn @ (positions - positions.new_tensor(view.position)[:, None])).T)
    return torch.cat([pixels.T, (turn.T @ slopes.permute(1, 2, 0)).flatten(0, 1)]).numpy()


@inlined
def _vector(view: np.ndarray, at: int) -> Vector:
    return lanes(view[at]), lanes(view[at + 1]), lanes(view[at + 2])


@inlined
def _rows(array: np.ndarray, n: int, first: int) -> Vector:
    return load(array, (first, n)), load(array, (first + 1, n)), load(array, (first + 2, n))


@inlined
def _through_usual_lens(view: np.ndarray, u: Lanes, v: Lanes) -> Any:
    """The pixel of (u, v), and the two rows of its Jacobian. Outside the field the lens goes on in a straight line."""
    radius = sqrt(u * u + v * v + 1e-12)
    inward = at_most(view[RADIUS] / radius, 1)
    k = LENS + 4
    fx = view[LENS]
    fy = view[LENS + 1]
    x, y, xx, xy, yy = _distort(
        u * inward, v * inward, view[k], view[k + 1], view[k + 2], view[k + 3], view[k + 4], view[k + 5]
    )
    xu, xv, yu, yv = fx * xx, fx * xy, fy * xy, fy * yy
    x = fx * x + view[LENS + 2] + (1 - inward) * (xu * u + xv * v)
    y = fy * y + view[LENS + 3] + (1 - inward) * (yu * u + yv * v)
    return x, y, (xu, xv, yu, yv)


@inlined
def _geometry(splats: Arrays, view: np.ndarray, n: int) -> Any:
    """What both passes need to know of the splats from `n` on."""
    turn = _vector(view, 0), _vector(view, 3), _vector(view, 6)
    offset = plus(_rows(splats[0], n, 0), times(lanes(-1), _vector(view, POSITION)))
    point = dots(offset, turn)
    inverse_distance = 1 / at_least(point[2], view[NEAR])
    u, v = point[0] * inverse_distance, point[1] * inverse_distance
    x, y, slopes = _through_usual_lens(view, u, v)
    held_u = at_most(at_least(u, view[LIMITS]), view[LIMITS + 1])
    held_v = at_most(at_least(v, view[LIMITS + 2]), view[LIMITS + 3])
    xu, xv, yu, yv = slopes
    # How x and y on the screen change with a step in the world.
    to_x = mix(times(inverse_distance, (xu, xv, 0 - xu * held_u - xv * held_v)), turn)
    to_y = mix(times(inverse_distance, (yu, yv, 0 - yu * held_u - yv * held_v)), turn)
    if len(splats[6]):
        x, y = load(splats[6], (0, n)), load(splats[6], (1, n))
        to_x = _rows(splats[6], n, 2)
        to_y = _rows(splats[6], n, 5)

    real = load(splats[2], (0, n))
    imaginary = _rows(splats[2], n, 1)
    shrink = 1 / sqrt(real * real + dot(imaginary, imaginary) + 1e-24)
    real = shrink * real
    imaginary = times(shrink, imaginary)
    scales = _rows(splats[1], n, 0)
    axes = _axes(real, *imaginary)
    sizes = exp(scales[0]), exp(scales[1]), exp(scales[2])
    arms = times(sizes[0], axes[0]), times(sizes[1], axes[1]), times(sizes[2], axes[2])
    distance = sqrt(dot(offset, offset) + 1e-24)
    basis = _harmonics(*times(1 / distance, offset))
    opacity = 1 / (1 + exp(0 - load(splats[3], (0, n))))
    place = x, y, point[2], distance
    lens = turn, inverse_distance, u, v, slopes
    return place, (to_x, to_y, arms), basis, opacity, lens, (real, imaginary, shrink), (offset, axes, sizes)


@inlined
def _whitened(vector: Vector, shape: Any, view: np.ndarray) -> Vector:
    """The inverse of the covariance of `plain.planes` times a vector, along the splat's own axes."""
    offset, axes, sizes = shape
    least = view[THINNEST] * view[THINNEST] * dot(offset, offset) + 1e-24
    a, b, c = dots(vector, axes)
    return a / (sizes[0] * sizes[0] + least), b / (sizes[1] * sizes[1] + least), c / (sizes[2] * sizes[2] + least)


@inlined
def _plane(shape: Any, view: np.ndarray) -> Vector:
    offset, axes, _ = shape
    normal = mix(_whitened(offset, shape, view), axes)
    return times(1 / (dot(normal, offset) + 1e-24), normal)


@inlined
def _plane_backward(of_plane: Vector, shape: Any, view: np.ndarray) -> tuple[Vector, Vector, Vector]:
    """The gradients of the position and of the scales, and the torque."""
    offset, axes, sizes = shape
    own = _whitened(offset, shape, view)
    normal = mix(own, axes)
    inverse = 1 / (dot(normal, offset) + 1e-24)
    along = 0 - inverse * dot(of_plane, normal)
    of_normal = times(inverse, plus(of_plane, times(along, offset)))
    other = _whitened(of_normal, shape, view)
    back = mix(other, axes)
    of_scales = (
        -2 * sizes[0] * own[0] * sizes[0] * other[0],
        -2 * sizes[1] * own[1] * sizes[1] * other[1],
        -2 * sizes[2] * own[2] * sizes[2] * other[2],
    )
    return plus(back, times(along * inverse, normal)), of_scales, plus(cross(normal, of_normal), cross(back, offset))


@inlined
def _color(splats: Arrays, basis: Any, channel: int, n: int) -> Lanes:
    color = 0.5 + FLAT * load(splats[4], (channel, n))
    count = len(splats[5]) // 3
    for k in range(count):
        color += basis[k] * load(splats[5], (channel * count + k, n))
    return at_least(color, 0)


@kernel
def project(
    splats: Arrays, fade: np.ndarray, view: np.ndarray, ellipses: np.ndarray, spans: np.ndarray, start: int, stop: int
) -> None:
    """Fill in rows of the [N, 16] `ellipses`, and the [3, N] top, bottom and depth. What is not seen has no height."""
    blur = view[BLUR]
    for n in range(start, stop, WIDTH):
        (x, y, z, distance), (to_x, to_y, arms), basis, opacity, _, _, shape = _geometry(splats, view, n)
        in_x = dots(to_x, arms)
        in_y = dots(to_y, arms)
        xx = dot(in_x, in_x) + blur
        xy = dot(in_x, in_y)
        yy = dot(in_y, in_y) + blur
        area = cross(in_x, in_y)
        inverse = 1 / (dot(area, area) + blur * (xx + yy - blur))  # Unlike xx·yy − xy², this is exact for needles.
        opacity *= load(fade, (n,))
        reach = 2 * at_least(log_or_more(opacity * (1 / view[FAINTEST])), 0)
        half_width = sqrt(reach * xx)
        half_height = sqrt(reach * yy)
        seen = where(absolute(x - view[SIZE] / 2) < half_width + view[SIZE] / 2, half_height, 0)
        depth = distance if view[WIDE] else z
        seen = where(depth > view[NEAR], where(inverse > 0, seen, 0), 0)
        store(spans, (0, n), at_most(at_least(y - seen, 0), view[SIZE + 1]))
        store(spans, (1, n), at_most(at_least(y + seen, 0), view[SIZE + 1]))
        store(spans, (2, n), depth)
        red = _color(splats, basis, 0, n)
        green = _color(splats, basis, 1, n)
        blue = _color(splats, basis, 2, n)
        outline = sqrt(PER_SQUARE * yy * inverse), sqrt(PER_SQUARE / yy), xy / yy
        plane = _plane(shape, view) if view[HAS_PLANES] else (x, x, x)
        rows = transposed(
            (x, y, *outline, opacity, red, green, blue, depth, half_width, half_height, 1 / distance, *plane)
        )
        for lane in range(min(WIDTH, stop - n)):
            store(ellipses, (n + lane,), rows[lane])


@inlined
def _gathered(sums: np.ndarray, first_slots: np.ndarray, rows: np.ndarray, n: int, stop: int) -> Any:
    """Each splat's sums over its bands, as a lane of each of 16 results."""
    for lane in range(WIDTH):
        total = lanes(0)
        for slot in range(first_slots[min(n + lane, stop)], first_slots[min(n + lane + 1, stop)]):
            total += load(sums, (slot,))
        store(rows, (lane,), total)
    a = _four(rows, 0)
    b = _four(rows, 4)
    c = _four(rows, 8)
    d = _four(rows, 12)
    return transposed(a + b + c + d)


@inlined
def _four(rows: np.ndarray, k: int) -> Any:
    return load(rows, (k,)), load(rows, (k + 1,)), load(rows, (k + 2,)), load(rows, (k + 3,))


@kernel
def project_backward(
    splats: Arrays, view: np.ndarray, sums: np.ndarray, first_slots: np.ndarray, out: Arrays, start: int, stop: int
) -> None:
    """From the `sums` of `blend_backward` to the gradients of the six arrays, and the probe's as a seventh."""
    scratch = np.empty((WIDTH, WIDTH), np.float32)
    count = len(splats[5]) // 3
    for n in range(start, stop, WIDTH):
        of = _gathered(sums, first_slots, scratch, n, stop)
        of_x, of_y, of_xx, of_xy, of_yy, of_power = of[:6]
        place, (to_x, to_y, arms), basis, opacity, lens, (real, imaginary, shrink), shape = _geometry(splats, view, n)
        turn, inverse_distance, u, v, (xu, xv, yu, yv) = lens
        store(out[3], (0, n), of_power * (1 - opacity))
        for row, of_center in enumerate((of[9], of_x, of_y)):
            store(out[6], (row, n), of_center)
        for channel in range(3):
            of_color = where(_color(splats, basis, channel, n) > 0, of[6:9][channel], 0)
            store(out[4], (channel, n), FLAT * of_color)
            for k in range(count):
                store(out[5], (channel * count + k, n), basis[k] * of_color)

        in_x = dots(to_x, arms)
        in_y = dots(to_y, arms)
        of_in_x = plus(times(of_xx, in_x), times(of_xy, in_y))
        of_in_y = plus(times(of_xy, in_x), times(of_yy, in_y))
        of_to_x = mix(of_in_x, arms)
        of_to_y = mix(of_in_y, arms)
        zeros = lanes(0), lanes(0), lanes(0)
        moved, scaled, turned = _plane_backward(of[11:14], shape, view) if view[HAS_PLANES] else (zeros, zeros, zeros)
        # A small turn ω changes a unit quaternion by ½ ω q, so the torque τ gives it the gradient 2 τ q.
        torque = times(2 * shrink, plus(turned, plus(cross(of_to_x, to_x), cross(of_to_y, to_y))))
        of_imaginary = plus(times(real, torque), cross(torque, imaginary))
        store(out[2], (0, n), 0 - dot(torque, imaginary))

        # The shape on the screen depends on the position too, though the lens's own slopes count as fixed.
        lean_x = inverse_distance * dot(of_to_x, turn[2])
        lean_y = inverse_distance * dot(of_to_y, turn[2])
        lean_u = where(u > view[LIMITS], where(u < view[LIMITS + 1], xu * lean_x + yu * lean_y, 0), 0)
        lean_v = where(v > view[LIMITS + 2], where(v < view[LIMITS + 3], xv * lean_x + yv * lean_y, 0), 0)
        of_u = xu * of_x + yu * of_y - lean_u
        of_v = xv * of_x + yv * of_y - lean_v
        of_size = dot(of_in_x, in_x) + dot(of_in_y, in_y)
        of_z = 0 - of_u * u - of_v * v - of_size
        of_position = mix(times(inverse_distance, (of_u, of_v, of_z)), turn)
        back = times(lanes(-1), shape[0])
        if len(splats[6]):
            of_position = mix((of_x, of_y, of_size / at_least(place[3] * place[3], 1e-24)), (to_x, to_y, back))
        of_position = plus(of_position, times(of[10] / at_least(place[3] * place[3] * place[3], 1e-30), back))
        for k in range(3):
            store(out[0], (k, n), of_position[k] + moved[k])
            store(out[1], (k, n), of_in_x[k] * in_x[k] + of_in_y[k] * in_y[k] + scaled[k])
            store(out[2], (k + 1, n), of_imaginary[k])
