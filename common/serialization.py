"""Nested state as JSON and a flat dictionary of tensors, so that it can be stored without pickle."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}
MAPPINGS: dict[str, Any] = {"dict": dict, "Counter": Counter}


def pack(value: Any, tensors: dict[str, Tensor], where: str = "") -> Any:
    """`value` as JSON, with its tensors and arrays moved into `tensors`. Raises TypeError, naming the place."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor | np.ndarray):
        name = str(len(tensors))
        tensors[name] = value if isinstance(value, Tensor) else torch.from_numpy(value.copy())
        return {"tensor" if isinstance(value, Tensor) else "array": name}
    if isinstance(value, dict):
        pairs = [[pack(key, tensors, where), pack(x, tensors, f"{where}[{key!r}]")] for key, x in value.items()]
        return {"Counter" if isinstance(value, Counter) else "dict": pairs}
    for kind, container in CONTAINERS.items():
        if isinstance(value, container):
            return {kind: [pack(x, tensors, f"{where}[{index}]") for index, x in enumerate(value)]}
    if is_dataclass(value):
        return {type(value).__name__: pack({x.name: getattr(value, x.name) for x in fields(value)}, tensors, where)}
    raise TypeError(f"{where} is a {type(value).__name__}")


def unpack(packed: Any, tensors: dict[str, Tensor], dataclasses: Sequence[type] = ()) -> Any:
    """The reverse. Of dataclasses, only the given ones are built."""
    if not isinstance(packed, dict):
        return packed
    ((kind, content),) = packed.items()
    if kind in ("tensor", "array"):
        return tensors[content] if kind == "tensor" else tensors[content].numpy()
    if kind in MAPPINGS:
        return MAPPINGS[kind]({unpack(key, tensors): unpack(x, tensors, dataclasses) for key, x in content})
    if kind in CONTAINERS:
        return CONTAINERS[kind](unpack(x, tensors, dataclasses) for x in content)
    members = unpack(content, tensors, dataclasses)
    return next((known(**members) for known in dataclasses if known.__name__ == kind), members)


def to_safetensors(tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """Tied weights are written once for each of their names."""
    seen = set()
    own = {}
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        own[name] = tensor.clone() if tensor.untyped_storage().data_ptr() in seen else tensor
        seen.add(tensor.untyped_storage().data_ptr())
    return safetensors.torch.save(own, metadata)
