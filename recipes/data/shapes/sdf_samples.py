"""Drawing training samples of many shapes, from memory or from disk."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from common.console import log
from recipes.data.shapes.prepared import Shape

DISK_READERS = 8
CPU_GB = 2.0

Array = TypeVar("Array", np.ndarray, Tensor)


class SampleStore:
    """The samples of a list of shapes. What is drawn does not depend on where they are kept."""

    def __init__(
        self,
        shapes: list[Shape],
        memory_gb: float | None,
        device: torch.device,
        read: Callable[[Shape], Sequence[np.ndarray]] = Shape.samples,
    ) -> None:
        """`read` gives a shape's groups of [·, 4] rows, by default those outside and those inside."""
        self.shapes = shapes
        self.device = device
        self.read = read
        self._rows: Tensor | None = None
        gigabytes = sum(shape.check() for shape in shapes) / 2**30
        room = torch.cuda.mem_get_info(device)[0] / 2**30 / 3 if device.type == "cuda" else CPU_GB
        if gigabytes > (room if memory_gb is None else memory_gb):
            log.info(f"{len(shapes)} shapes take {gigabytes:.1f} GiB, more than memory_gb, and are read from disk.")
            return
        groups = [torch.from_numpy(rows) for shape in shapes for rows in read(shape)]
        home = device if gigabytes <= room else torch.device("cpu")
        self._counts = torch.tensor([len(rows) for rows in groups], device=home).view(len(shapes), -1)
        self._starts = self._counts.flatten().cumsum(0).view_as(self._counts) - self._counts
        size = int(self._counts.sum()), 4
        if home.type == "cpu":  # NumPy asks for huge pages, in which a random row is found sooner.
            self._rows = torch.from_numpy(np.empty(size, np.float32))
        else:
            self._rows = torch.empty(size, device=home)
        for start in reversed(self._starts.flatten().tolist()):  # Unlike `cat`, this never holds them twice.
            self._rows[start:][: len(groups[-1])] = groups[-1]
            groups.pop()

    def draw(self, shape_ids: Tensor, keys: Tensor) -> Tensor:
        """[B, N, 4] rows of x, y, z and distance, from each group in turn, chosen by [B, N] random integers."""
        if self._rows is None:
            with ThreadPoolExecutor(DISK_READERS) as readers:
                drawn = np.stack(list(readers.map(self._draw_from_disk, shape_ids.tolist(), keys.cpu().numpy())))
        elif self._rows.is_cpu:  # For so few numbers, NumPy's calls take a third of the time.
            tables = (x.cpu().numpy() for x in (self._starts, self._counts, shape_ids, keys))
            drawn = self._rows.numpy().take(_places(*tables), axis=0)
        else:
            return self._rows[_places(self._starts, self._counts, shape_ids, keys)]
        return torch.from_numpy(drawn).to(self.device)

    def _draw_from_disk(self, shape_id: int, keys: np.ndarray) -> np.ndarray:
        drawn = np.empty((len(keys), 4), np.float32)
        groups = self.read(self.shapes[shape_id])
        for index, rows in enumerate(groups):
            drawn[index :: len(groups)] = rows[keys[index :: len(groups)] % len(rows)]
        return drawn


def _places(starts: Array, counts: Array, shape_ids: Array, keys: Array) -> Array:
    """[B, N] rows of the store, given where each group of each shape starts and how many rows it has."""
    places = keys + 0
    num_groups = counts.shape[1]
    starts = starts[shape_ids]
    counts = counts[shape_ids]
    for group in range(num_groups):
        places[:, group::num_groups] = keys[:, group::num_groups] % counts[:, group, None] + starts[:, group, None]
    return places
