"""Numbers from the host to a device. `torch.tensor` and a plain `to` would wait until the device is idle."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def send(values: ArrayLike | Tensor, like: torch.device | Tensor) -> Tensor:
    """Onto a device, or with a tensor's device and type. It may share an array's memory."""
    return torch.as_tensor(values, dtype=like.dtype if isinstance(like, Tensor) else None).to(like, non_blocking=True)
