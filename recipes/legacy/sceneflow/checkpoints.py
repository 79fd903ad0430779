"""The originals' checkpoints, to ours and back."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from common.checkpoints import Checkpoint
from common.console import log
from common.errors import UserError, reading, some
from common.files import names_a_file
from common.ownership import require_writable
from recipes.legacy import pickles
from recipes.models.flow.hplflownet import FIRST_CORRELATED, HPLFlowNet, NetworkSpec
from recipes.models.flow.layers import Stack

SIZES = {"HPLFlowNet": "full", "HPLFlowNetShallow": "shallow"}
LATEST = "checkpoint.pth.tar"

Slot = tuple[str, str | int, tuple[int, ...]]
"""Their name of a tensor; ours, or the length of a counter that only they keep; and their shape for it."""


def layout(spec: NetworkSpec) -> list[Slot]:
    """The original's state dict, in its order."""
    with torch.device("meta"):
        model = HPLFlowNet(spec)
    shapes = {name: tuple(x.shape) for name, x in model.named_parameters()}

    def stack(ours: str, theirs: str | list[str], axes: int) -> Iterator[Slot]:
        """Theirs are convolutions with this many axes, and a kernel lies along the last but one."""
        layers = model.get_submodule(ours)
        assert isinstance(layers, Stack)
        for index in range(len(layers)):
            name = theirs[index] if isinstance(theirs, list) else f"{theirs}.{index}"
            name += ".composed_module.0" * (layers.closed or index < len(layers) - 1)
            *kernel, outputs, inputs = shapes[f"{ours}.{index}.weight"]
            extent = (1,) * (axes - 2) + (*kernel, 1) if kernel else (1,) * axes
            yield f"{name}.weight", f"{ours}.{index}.weight", (outputs, inputs, *extent)
            yield f"{name}.bias", f"{ours}.{index}.bias", (outputs,)

    slots = list(stack("embed", "conv1", 1))
    for index in range(len(spec.rows)):
        ours = f"stages.{index}"
        bcn = f"bcn{index + 1}"
        corr = f"corr{index + 1 - FIRST_CORRELATED}"
        _, width, inputs = shapes[f"{ours}.up.0.weight"]
        slots += [(f"{bcn}.feat_indices", 68, ()), *stack(f"{ours}.down", f"{bcn}.blur_conv", 2)]
        slots += [(f"{bcn}_.bias", f"{ours}.bias", (width,))] * spec.slice_bias
        slots += [(f"{bcn}_.feat_indices", inputs, ()), (f"{bcn}_.out_indices", width, ())]
        slots += stack(f"{ours}.up", f"{bcn}_.blur_conv", 2)
        if index >= FIRST_CORRELATED:
            slots += [(f"{corr}.feat_indices", 64, ())] + [(f"{corr}.feat1_indices", 128, ())] * (
                index > FIRST_CORRELATED
            )
            slots += [(f"{corr}.out_indices", 64 if spec.size == "full" else 32, ())]
            slots += stack(f"{ours}.correlation.match", f"{corr}.corr_conv", 3)
            slots += stack(f"{ours}.correlation.blur", f"{corr}.blur_conv", 2)
            slots += stack(f"{ours}.refine", f"{corr}_refine", 1) if spec.size == "shallow" else ()
    return [*slots, *stack("head", ["conv2", "conv3", "conv4"], 1)]


def checkpoint_file(path: Path) -> Path:
    return path / LATEST if path.is_dir() else path


def read_checkpoint(path: Path) -> Checkpoint:
    path = checkpoint_file(path)
    with reading(path, "a checkpoint of HPLFlowNet"):
        content = pickles.load(path)
        theirs = {name.removeprefix("module."): x for name, x in content["state_dict"].items()}
        theirs = {name: x for name, x in theirs.items() if not name.endswith("_indices")}
        size = "shallow" if any("_refine" in name for name in theirs) else "full"
        closed = f"bcn1.blur_conv.{int(size == 'full')}.weight" not in theirs
        network = {"size": size, "width": 1.0, "last_activation": closed, "slice_bias": "bcn1_.bias" in theirs}
        names = {name: ours for name, ours, _ in layout(NetworkSpec.model_validate(network)) if isinstance(ours, str)}
        if odd := names.keys() ^ theirs.keys():
            raise ValueError(f"these tensors are missing or unknown: {some(sorted(odd))}")
        weights = {names[name]: x for name, x in theirs.items()}
        moments = pickles.moments_by_name(content["optimizer"], weights) if content.get("optimizer") else {}
        epoch = int(content.get("epoch", 0))
    step = pickles.num_updates(moments) or epoch
    state = {
        "step": step,
        "clock": {"step": step, "epochs_done": epoch, "items_done": 0},
        "spec": {"network": network, "rigid_first": False},
    }
    weights, moments = ({name: _to_ours(name, x) for name, x in tensors.items()} for tensors in (weights, moments))
    return Checkpoint(weights, moments, state, path)


def _to_ours(name: str, tensor: Tensor) -> Tensor:
    if tensor.ndim < 3:
        return tensor
    is_kernel = tensor.ndim > 3 and ".0.weight" in name
    return tensor.flatten(2).permute(2, 0, 1).contiguous() if is_kernel else tensor.flatten(1)


def write_checkpoint(output: Path, checkpoint: Checkpoint, network: NetworkSpec, first_rate: float) -> Path:
    """Write a checkpoint to a `.tar` file or into a folder. Returns the file."""
    output = output if names_a_file(output, (".tar", ".pth")) else output / LATEST
    require_writable(output)
    if network.kind != "hplflownet":
        raise UserError(f"network.kind is {network.kind}, which the originals lack. To share it, set format=hub.")
    if network.width != 1:
        raise UserError(f"network.width is {network.width:g}, and the originals have only 1, so it cannot be exported.")
    if checkpoint.state["spec"].get("rigid_first"):
        log.info("This network learnt with rigid_first. In the originals, give it aligned clouds without ground.")
    slots = layout(network)
    shapes = {ours: shape for _, ours, shape in slots if isinstance(ours, str)}

    def to_theirs(name: str, tensor: Tensor) -> Tensor:
        tensor = tensor.permute(1, 2, 0) if tensor.ndim == 3 else tensor
        return tensor.reshape(shapes[name.partition("/")[0]]).contiguous() if tensor.ndim else tensor

    state = {
        f"module.{name}": to_theirs(ours, checkpoint.model[ours]) if isinstance(ours, str) else torch.arange(ours)
        for name, ours, _ in slots
    }
    rows = checkpoint.rows()
    moments = {name: to_theirs(name, x) for name, x in checkpoint.optimizer.items()}
    rate = next((row["lr"] for row in reversed(rows) if "lr" in row), first_rate)
    content = {
        "epoch": checkpoint.state["clock"]["epochs_done"],
        "arch": next(arch for arch, size in SIZES.items() if size == network.size),
        "state_dict": state,
        "min_loss": min((row["val/loss"] for row in rows if "val/loss" in row), default=None),
        "optimizer": pickles.adam_state(moments, [(list(shapes), rate)]),
    }
    pickles.save(output, content)
    return output
