"""`torch.save` files, read without running their code."""

import io
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.files import write_bytes

# Trainers often log NumPy numbers. These names build plain numbers and nothing else.
_NUMBER = np.float64(0).__reduce__()[0]
NUMPY_NUMBERS: list[Any] = [
    *((_NUMBER, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8")),
]


def load(path: Path, stand_ins: Sequence[Any] = ()) -> Any:
    """Tensors and plain data, on the CPU. `stand_ins` are (inert class, pickled name). Call it inside `reading`."""
    try:
        with torch.serialization.safe_globals([*NUMPY_NUMBERS, *stand_ins]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError("it is damaged, or holds Python objects, which could run code and are not loaded") from None


def save(path: Path, content: Any) -> None:
    torch.save(content, buffer := io.BytesIO())  # Given a file, it would turn a full disk into a RuntimeError.
    write_bytes(path, buffer.getvalue())


def moments_by_name(optimizer: dict[str, Any], parameters: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Adam's state as `Checkpoint.optimizer` holds it. `parameters` are in the order that Adam numbered them."""
    ids = [id_ for group in optimizer["param_groups"] for id_ in group["params"]]
    if len(ids) != len(parameters):
        raise ValueError(f"it is for {len(ids)} parameters, and the model has {len(parameters)}")
    moments = {}
    for id_, (name, parameter) in zip(ids, parameters.items(), strict=True):
        if state := optimizer["state"].get(id_):
            if state["exp_avg"].shape != parameter.shape:
                raise ValueError(f"its state for {name} has shape {list(state['exp_avg'].shape)}")
            moments[f"{name}/step"] = torch.tensor(float(state["step"]))
            moments |= {f"{name}/{moment}": state[moment] for moment in ("exp_avg", "exp_avg_sq")}
    return moments


def num_updates(moments: dict[str, torch.Tensor]) -> int:
    """The originals count epochs, but their Adam counts steps."""
    return max((int(count) for name, count in moments.items() if name.endswith("/step")), default=0)


def adam_state(moments: dict[str, torch.Tensor], groups: list[tuple[list[str], float]]) -> dict[str, Any]:
    """The reverse: Adam's state dict for groups of (parameter names, rate)."""
    optimizer = torch.optim.Adam([{"params": [torch.empty(0) for _ in names], "lr": lr} for names, lr in groups])
    names = [name for group, _ in groups for name in group]
    state = {
        index: {moment: moments[f"{name}/{moment}"] for moment in ("step", "exp_avg", "exp_avg_sq")}
        for index, name in enumerate(names)
        if f"{name}/step" in moments
    }
    return optimizer.state_dict() | {"state": state}
