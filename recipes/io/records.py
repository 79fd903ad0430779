"""What a file says of each of its points."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Self

import numpy as np


@dataclass
class Surface:
    """[N, 3] points spread evenly over a surface, with unit normals where they are known."""

    points: np.ndarray
    normals: np.ndarray | None = None


@dataclass
class Cloud(Surface):
    colours: np.ndarray | None = None
    """[N, 3] red, green and blue, from 0 to 255."""
    sensors: np.ndarray | None = None
    """[N, 3] where each point was seen from. Files name the origin when they do not know."""

    times: np.ndarray | None = None
    """[N] when each was measured, in any unit."""

    @classmethod
    def of_table(cls, rows: np.ndarray) -> "Cloud":
        """Of a table without names. After x, y and z may come unit normals, and colours as whole numbers."""
        if rows.size == 0:
            raise ValueError("it has no points")
        if rows.ndim != 2 or rows.shape[1] < 3 or rows.shape[1] > max(16, len(rows)) or rows.dtype.kind not in "fiu":
            raise ValueError(f"it holds {rows.dtype} of shape {list(rows.shape)}, not a row of x, y, z for each point")
        cloud = Cloud(rows[:, :3])
        width = rows.shape[1]
        if width < 6:
            return cloud
        sample = rows[:: -(-len(rows) // 10_000)]
        sample = sample[np.isfinite(sample[:, :3]).all(axis=1) & sample[:, :3].any(axis=1)].astype(float)
        for start in {6: (3,), 7: (4, 3), 9: (3, 6), 10: (4, 7, 3)}.get(width, (3,) * (width > 6)):
            values = sample[:, start : start + 3]
            is_unit = np.allclose(np.linalg.norm(values, axis=1), 1, atol=0.02)
            if is_unit and cloud.normals is None:
                cloud.normals = rows[:, start : start + 3]
            elif cloud.colours is None and (values >= 0).all() and _are_colours(values):
                cloud.colours = colour_bytes(rows[:, start : start + 3])
        return cloud

    def __getitem__(self, rows: np.ndarray) -> Self:
        columns = {x.name: getattr(self, x.name) for x in fields(Cloud)}
        return type(self)(**vars(self) | {name: x[rows] for name, x in columns.items() if x is not None})


def time_field(names: Collection[str]) -> str | None:
    """Of a file's fields, in lower case, the one with each point's time, as LiDARs' drivers name it."""
    known = "time", "t", "timestamp", "time_stamp", "times", "timestamps", "offset_time", "time_offset", "gps_time"
    return next((name for name in known if name in names), None)


def colour_bytes(colours: np.ndarray) -> np.ndarray | None:
    """Of shares, bytes or 16 bits, which LAS and PLY all use. Black alone stands for no colours."""
    if not (top := np.nan_to_num(colours).max(initial=0)):
        return None
    factor = 255 if top <= 1 and colours.dtype.kind == "f" else 1 if top <= 255 else 1 / 257
    return np.nan_to_num(colours * np.float32(factor)).round().clip(0, 255).astype(np.uint8)


def _are_colours(values: np.ndarray) -> bool:
    return bool((values <= 1).all() or ((values % 1 == 0).all() and (values <= 65535).all()))
