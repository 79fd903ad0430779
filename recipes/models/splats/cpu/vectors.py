"""Vectors in space, as tuples of three lanes."""

from recipes.models.splats.cpu.lanes import Lanes, inlined

Vector = tuple[Lanes, Lanes, Lanes]


@inlined
def dot(a: Vector, b: Vector) -> Lanes:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inlined
def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@inlined
def times(s: Lanes, a: Vector) -> Vector:
    return s * a[0], s * a[1], s * a[2]


@inlined
def plus(a: Vector, b: Vector) -> Vector:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


@inlined
def mix(weights: Vector, vectors: tuple[Vector, Vector, Vector]) -> Vector:
    return plus(plus(times(weights[0], vectors[0]), times(weights[1], vectors[1])), times(weights[2], vectors[2]))


@inlined
def dots(a: Vector, vectors: tuple[Vector, Vector, Vector]) -> Vector:
    return dot(a, vectors[0]), dot(a, vectors[1]), dot(a, vectors[2])
