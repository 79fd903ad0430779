"""Where rays first meet a street's parts. Numba compiles it on first use, so import it only when it is needed."""

# Axes: C columns of a sweep, B beams, P parts.

import math

import numpy as np

from recipes.models.kernels import kernel


@kernel
def cast(
    origin: np.ndarray,
    rays: np.ndarray,
    delays: np.ndarray,
    parts: np.ndarray,
    headings: np.ndarray,
    velocities: np.ndarray,
    seed: int,
) -> tuple[np.ndarray, np.ndarray]:
    """[C, B] distances, infinite for the sky; and the parts that were met, -1 for the road.

    Args:
        rays: [C, B, 3] unit vectors. Those of a column point about the same way, seen from above.
        delays: [C] when each column is measured, in sweeps. The parts move on meanwhile.
        parts: [P, 10] as in `streets.Part`, with their centres in the world's frame.
    """
    np.random.seed(seed)
    num_columns, num_beams, _ = rays.shape
    distances = np.empty((num_columns, num_beams))
    met = np.empty((num_columns, num_beams), np.int64)
    for column in range(num_columns):
        for beam in range(num_beams):
            down = -rays[column, beam, 1]
            distances[column, beam] = origin[1] / down if down > 0 else np.inf
            met[column, beam] = -1
    for index in range(len(parts)):
        half_x = parts[index, 3]
        half_y = parts[index, 4]
        half_z = parts[index, 5]
        squareness = parts[index, 6]
        gaps = parts[index, 7]
        depth = parts[index, 8]
        cos = math.cos(headings[index])
        sin = math.sin(headings[index])
        radius = math.hypot(half_x, half_z)
        for column in range(num_columns):
            x = origin[0] - parts[index, 0] - delays[column] * velocities[index, 0]
            z = origin[2] - parts[index, 2] - delays[column] * velocities[index, 2]
            aim_x = rays[column, num_beams // 2, 0]
            aim_z = rays[column, num_beams // 2, 2]
            ahead = -x * aim_x - z * aim_z
            if ahead < -radius or abs(x * aim_z - z * aim_x) > radius + 0.02 * abs(ahead):
                continue
            # In these coordinates the box reaches from -1 to 1.
            start = (cos * x - sin * z) / half_x, (origin[1] - parts[index, 1]) / half_y, (sin * x + cos * z) / half_z
            for beam in range(num_beams):
                u = rays[column, beam, 0]
                v = rays[column, beam, 1]
                w = rays[column, beam, 2]
                step = (cos * u - sin * w) / half_x, v / half_y, (sin * u + cos * w) / half_z
                enter = -np.inf
                leave = distances[column, beam]
                a = 0.0
                b = 0.0
                c = -(squareness**2)
                for axis in range(3):
                    inverse = 1 / (step[axis] + 1e-15)
                    enter = max(enter, -start[axis] * inverse - abs(inverse))
                    leave = min(leave, -start[axis] * inverse + abs(inverse))
                    a = a + step[axis] ** 2
                    b = b + start[axis] * step[axis]
                    c = c + start[axis] ** 2
                if enter >= leave or b * b <= a * c:
                    continue
                root = math.sqrt(b * b - a * c)
                enter = max(enter, (-b - root) / a) - depth * math.log(1 - np.random.random())
                if 0 < enter < min(leave, (root - b) / a) and np.random.random() >= gaps:
                    distances[column, beam] = enter
                    met[column, beam] = index
    return distances, met
