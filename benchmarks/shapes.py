"""Generated shapes to time things on."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from recipes.data.shapes.prepared import Shape
from recipes.synthetic.toy_shapes import write_toy_shapes


@contextmanager
def toy_shapes(count: int) -> Iterator[list[Shape]]:
    with tempfile.TemporaryDirectory() as name:
        write_toy_shapes(Path(name), count)
        shapes = [Shape(f"toy/all/{path.stem}", Path(name), path) for path in sorted(Path(name).glob("*.ply"))]
        for shape in shapes:
            shape.prepare(100_000)
        yield shapes
