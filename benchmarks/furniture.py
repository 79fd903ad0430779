"""Generated tables, chairs, shelves and lamps: shapes with thin parts, as ShapeNet has, in any number."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import trimesh
from numpy.typing import ArrayLike
from trimesh import Trimesh, creation

from common import draws
from recipes.io.ply import write_ply


def write_furniture(folder: Path, count: int) -> None:
    """Write those of the first `count` meshes that are not there yet. Their parts overlap, and z is up."""
    kinds = table, chair, shelves, lamp
    for index in range(count):
        kind = kinds[index % len(kinds)]
        if not (path := folder / f"{kind.__name__}-{index:04}.ply").exists():
            mesh = trimesh.util.concatenate(list(kind(draws.generator("furniture", index))))
            write_ply(path, mesh.vertices, mesh.faces)


def board(centre: ArrayLike, sides: ArrayLike) -> Trimesh:
    return creation.box(sides).apply_translation(centre)


def rod(start: ArrayLike, end: ArrayLike, radius: float, corners: int = 16) -> Trimesh:
    return creation.cylinder(radius, segment=np.array([start, end], float), sections=corners)


def stand(random: np.random.Generator, x: float, y: float, height: float) -> Iterator[Trimesh]:
    """A top with half sides `x` and `y`, on a pedestal, on panels or on four legs."""
    thickness = random.uniform(0.03, 0.12)
    radius = random.uniform(0.02, 0.06)
    if random.random() < 0.3:
        yield rod((0, 0, height - thickness), (0, 0, height), 1.0, 32).apply_scale((x, y, 1))
        yield rod((0, 0, 0.01), (0, 0, height - 0.01), 1.5 * radius)
        yield rod((0, 0, 0), (0, 0, random.uniform(0.03, 0.1)), random.uniform(0.5, 0.9) * min(x, y), 24)
        return
    yield board((0, 0, height - thickness / 2), (2 * x, 2 * y, thickness))
    inset = random.uniform(0.65, 0.85)
    splay = random.uniform(1, 1.3)
    has_panels = random.random() < 0.25
    rail = random.uniform(0.2, 0.6) * height if random.random() < 0.4 else None
    corners = random.choice([4, 16])
    for side in (-inset * x, inset * x):
        if has_panels:
            yield board((side, 0, height / 2 - 0.01), (2 * radius, 2 * inset * y, height - 0.01))
            continue
        for end in (-inset * y, inset * y):
            yield rod((splay * side, end, 0), (side, end, height - 0.02), radius, corners)
        if rail:
            across = side * (splay + (1 - splay) * rail / height)
            yield rod((across, -inset * y, rail), (across, inset * y, rail), 0.7 * radius, corners)


def table(random: np.random.Generator) -> Iterator[Trimesh]:
    yield from stand(random, random.uniform(0.3, 0.6), random.uniform(0.2, 0.45), random.uniform(0.35, 0.9))


def chair(random: np.random.Generator) -> Iterator[Trimesh]:
    x, y = random.uniform(0.2, 0.32, 2)
    seat = random.uniform(0.3, 0.55)
    top = seat + random.uniform(0.25, 0.55)
    thickness = random.uniform(0.03, 0.1)
    back = 0.65 * y
    yield from stand(random, x, y, seat)
    lowest = seat - 0.02 if random.random() < 0.5 else top - random.uniform(0.08, 0.2)
    yield board((0, back, (lowest + top) / 2), (1.8 * x, thickness, top - lowest))
    for across in np.linspace(-0.7 * x, 0.7 * x, random.integers(2, 5)):
        yield rod((across, back, seat - 0.02), (across, back, top - 0.02), 0.45 * thickness + 0.005)
    if random.random() < 0.4:
        arm = seat + random.uniform(0.12, 0.22)
        for side in (-0.7 * x, 0.7 * x):
            yield board((side, 0, arm), (0.06, 1.5 * y, 0.04))
            yield rod((side, -0.6 * y, seat - 0.02), (side, -0.6 * y, arm), 0.02)


def shelves(random: np.random.Generator) -> Iterator[Trimesh]:
    x, y, height = random.uniform((0.2, 0.1, 0.5), (0.5, 0.22, 1.1))
    thickness = random.uniform(0.03, 0.07)
    for side in (-x, x):
        yield board((side, 0, height / 2), (thickness, 2 * y + 0.01, height))
    for level in np.linspace(thickness, height - thickness, random.integers(2, 6)):
        yield board((0, 0, level), (2 * x, 2 * y, thickness))
    if random.random() < 0.5:
        yield board((0, y, height / 2), (2 * x, thickness, height - thickness))


def lamp(random: np.random.Generator) -> Iterator[Trimesh]:
    height = random.uniform(0.5, 0.9)
    joint = (random.uniform(-0.2, 0.2), 0, random.uniform(0.3, 0.7) * height)
    head = (random.uniform(-0.25, 0.25), 0, height)
    radius = random.uniform(0.02, 0.045)
    yield rod((0, 0, 0), (0, 0, random.uniform(0.04, 0.15)), random.uniform(0.1, 0.25), random.choice([4, 24]))
    yield rod((0, 0, 0.02), joint, radius)
    yield creation.icosphere(1, random.uniform(1.3, 2.5) * radius).apply_translation(joint)
    yield rod(joint, head, radius)
    size = random.uniform(0.1, 0.25)
    shade = (
        creation.cone(size, random.uniform(1, 2) * size, 24) if random.random() < 0.5 else creation.icosphere(2, size)
    )
    yield shade.apply_scale((1, 1, random.uniform(0.5, 1))).apply_translation(np.subtract(head, (0, 0, 0.03)))
