"""Drawing training samples of many shapes, from memory or from disk."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from common.console import log
from recipes.data.prepared import Shape, check_samples

DISK_READERS = 8


class SampleStore:
    """The samples of a list of shapes. What is drawn does not depend on where they are kept."""

    def __init__(self, shapes: list[Shape], memory_gb: float, device: torch.device) -> None:
        self.shapes, self.device = shapes, device
        self._rows: Tensor | None = None
        gigabytes = sum(check_samples(shape.file("SdfSamples")) for shape in shapes) / 2**30
        if gigabytes > memory_gb:
            log.info(f"The samples take {gigabytes:.1f} GiB, more than memory_gb, and are read from disk.")
            return
        halves = [torch.from_numpy(rows).to(device) for shape in shapes for rows in shape.samples()]
        self._counts = torch.tensor([len(rows) for rows in halves], device=device).view(-1, 2)
        self._starts = self._counts.flatten().cumsum(0).view(-1, 2) - self._counts
        self._rows = torch.empty(int(self._counts.sum()), 4, device=device)
        for start in reversed(self._starts.flatten().tolist()):  # Unlike `cat`, this never holds them twice.
            self._rows[start:][: len(halves[-1])] = halves[-1]
            halves.pop()

    def draw(self, shape_ids: Tensor, keys: Tensor) -> Tensor:
        """[B, N, 4] rows of x, y, z and distance, half outside and half inside, chosen by [B, N] random integers."""
        inside = torch.arange(keys.shape[1], device=keys.device) % 2  # [N]
        if self._rows is not None:
            index = self._starts[shape_ids][:, inside] + keys % self._counts[shape_ids][:, inside]
            return self._rows.index_select(0, index.flatten()).unflatten(0, keys.shape)
        with ThreadPoolExecutor(DISK_READERS) as readers:
            rows = list(readers.map(self._draw_from_disk, shape_ids.tolist(), keys.cpu().numpy()))
        return torch.from_numpy(np.stack(rows)).to(self.device)

    def _draw_from_disk(self, shape_id: int, keys: np.ndarray) -> np.ndarray:
        drawn = np.empty((len(keys), 4), np.float32)
        for side, rows in enumerate(self.shapes[shape_id].samples()):
            drawn[side::2] = rows[keys[side::2] % len(rows)]
        return drawn
