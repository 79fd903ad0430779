"""Shapes that `predict` makes from codes alone: chosen training shapes, given codes, the mean, modes and samples."""

import csv
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from common import draws
from common.errors import UserError, reading, require_at_most, some
from common.spec import Location, Settings
from recipes.data.shapes.prepared import Shape
from recipes.io.arrays import read_array
from recipes.io.text import text_of
from recipes.models.geometry import Frame
from recipes.models.scans.shape_prior import ShapePrior

MAX_SHAPES = 100_000
MAX_TABLE_BYTES = 1 << 29
MODE_DEVIATIONS = 2
POSE_COLUMNS = ("scale", *(f"offset_{axis}" for axis in "xyz"), *(f"rotation_{a}{b}" for a in "xyz" for b in "xyz"))

Coded = dict[str, tuple[Tensor, Frame]]
"""By name: an [L] code, and the frame that takes the shape's own units to the unit sphere."""


class GenerateSpec(Settings):
    """Shapes that `predict` makes from codes alone. With none of these and no input: all training shapes."""

    shapes: Annotated[tuple[str, ...], BeforeValidator(lambda x: x if isinstance(x, list | tuple) else (x,))] = ()
    """Training shapes, by name."""
    codes: Location | None = None
    """A table like fits.csv, or a .npy with a code in each row."""
    mean: bool = False
    """The shape of the mean code."""
    modes: int = Field(default=0, ge=0, le=1000)
    """The main modes of variation, each at two standard deviations to either side of the mean."""
    samples: int = Field(default=0, ge=0, le=MAX_SHAPES)
    """Random shapes, from a Gaussian with the training codes' mean and covariance."""


def generated(spec: GenerateSpec, prior: ShapePrior, seed: int) -> Coded:
    """All but the training shapes."""
    if spec.modes > (available := min(len(prior.codes) - 1, len(prior.mean))):
        raise UserError(f"generate.modes is {spec.modes}, and the training codes have only {available}. Lower it.")
    codes = {"mean": prior.mean} if spec.mean else {}
    for index in range(spec.modes):
        for side, sign in (("minus", -1), ("plus", 1)):
            codes[f"mode-{index + 1}-{side}"] = prior.along_mode(index, sign * MODE_DEVIATIONS)
    codes |= {f"sample-{k + 1:03}": prior.sample(draws.generator(seed, "sample", k)) for k in range(spec.samples)}
    given = read_codes(spec.codes, len(prior.mean)) if spec.codes else {}
    if both := codes.keys() & given.keys():
        raise UserError(f"{spec.codes} has {some(sorted(both))} as well. Ask for them in separate commands.")
    return given | {name: (code, Frame()) for name, code in codes.items()}


def trained(names: tuple[str, ...], shapes: list[Shape], codes: Tensor) -> Coded:
    """The training shapes whose names end in these, or all of them."""
    chosen = [] if names else list(range(len(shapes)))
    for name in names:
        found = [k for k, shape in enumerate(shapes) if f"/{shape.name}".casefold().endswith(f"/{name.casefold()}")]
        if not found:
            known = some(shape.name.rpartition("/")[2] for shape in shapes)
            raise UserError(f"generate.shapes: no training shape is called {name}. There are {known}.")
        chosen += found
    return {shapes[k].name: (codes[k], shapes[k].frame() or Frame()) for k in chosen}


def read_codes(path: Path, length: int) -> Coded:
    with reading(path, "a table of codes, like fits.csv, or an array of them", MAX_TABLE_BYTES):
        if path.suffix.lower() == ".npy":
            codes = np.atleast_2d(read_array(path, MAX_SHAPES).squeeze())
            rows = [
                (f"{path.stem}-{k + 1:03}" if len(codes) > 1 else path.stem, x, Frame()) for k, x in enumerate(codes)
            ]
        else:
            rows = _rows_of_table(path)
        require_at_most(len(rows), MAX_SHAPES, "codes")
        if not rows:
            raise ValueError("it has no codes")
        coded: Coded = {}
        for name, code, frame in rows:
            if code.shape != (length,) or not np.isfinite(code).all():
                raise ValueError(f"the code of {name} is not {length} finite numbers, as this model's are")
            if name in coded:
                raise ValueError(f"it has two rows for {name}")
            coded[name] = torch.tensor(code).float(), frame
        return coded


def _rows_of_table(path: Path) -> list[tuple[str, np.ndarray, Frame]]:
    lines = text_of(path.read_bytes()).splitlines()
    start = next((k for k, line in enumerate(lines) if "code_0" in line.lower()), None)
    if start is None:
        raise ValueError("it has no header with the columns code_0, code_1 and so on")
    header, *table = csv.reader(lines[start:], delimiter=max(",;\t", key=lines[start].count))
    header = [name.strip().lower() for name in header]
    rows: list[tuple[str, np.ndarray, Frame]] = []
    code_columns = [f"code_{k}" for k in range(len(header)) if f"code_{k}" in header]
    for cells in (dict(zip(header, row, strict=False)) for row in table if "".join(row).strip()):
        name = cells.get("name", "").strip().removeprefix("'") or f"{path.stem}-{len(rows) + 1:03}"
        code, pose = (
            np.array([float(cells[key].replace(",", ".")) for key in keys if cells.get(key, "").strip()])
            for keys in (code_columns, POSE_COLUMNS)
        )
        frame = Frame()
        if len(pose):
            rotation = np.resize(pose[4:], (3, 3))
            whole = len(pose) == len(POSE_COLUMNS) and np.isfinite(pose).all() and pose[0] > 0
            if not (whole and np.allclose(rotation @ rotation.T, np.eye(3), atol=0.02) and np.linalg.det(rotation) > 0):
                raise ValueError(f"the pose of {name} is not a scale, an offset and a rotation; fill or empty them all")
            frame = Frame(pose[1:4], pose[0], rotation)
        rows.append((name.replace("/", "-").replace("\\", "-"), code, frame))
    return rows
