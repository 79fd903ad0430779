"""Opening an original's checkpoint, and telling from its tensors what model it holds."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from common.errors import UserError, some
from recipes.legacy import pickles
from recipes.legacy.metasdf.names import LEVELS

SUFFIXES = (".tar", ".pth")
# MetaSDF pickles its whole model. Each of these names is read as an empty module, so none of its code runs.
PICKLED = (
    "meta_modules.MetaSDF",
    *(f"modules.{name}" for name in ("ReLUFC", "PEFC", "BatchLinear", "Embedding")),
    *(f"curriculums.inner_maml_{name}_loss" for name in ("multitask", "l1")),
    "torchmeta.modules.container.MetaSequential",
    "torch.nn.parallel.data_parallel.DataParallel",
    "torch.nn.modules.activation.ReLU",
    *(f"torch.nn.modules.container.{name}" for name in ("ParameterList", "ModuleList", "Sequential")),
)


class _StandIn(nn.Module):
    pass


@dataclass
class Saved:
    """An original's checkpoint. Make and use it inside `reading`."""

    tensors: dict[str, Tensor]
    """By their names, less the prefixes `module.`, `encoder.` and `decoder.`."""
    optimizer: dict[str, Any] | None
    epoch: int
    step: int | None
    known: dict[str, Any]
    """Settings that the originals do not store. Only our exports have these and `step`."""
    is_occupancy: bool
    """IF-Net's own model, whose output is positive inside."""
    inner: dict[str, Any]
    """What a pickled model says of its inner loop, under our keys."""

    @classmethod
    def read(cls, path: Path) -> "Saved":
        content = pickles.load(path, [(_StandIn, name) for name in PICKLED])
        inner = {}
        if isinstance(model := content.get("model"), nn.Module):
            model = getattr(model, "module", model)
            state = model.state_dict()
            keys = {"num_meta_steps": "steps", "lr_type": "rates", "first_order": "first_order"}
            inner = {ours: getattr(model, theirs) for theirs, ours in keys.items() if hasattr(model, theirs)}
        elif (state := content.get("model_state_dict")) is None:
            raise ValueError(f"it has neither model_state_dict nor model, only {some(content)}")
        tensors = {re.sub(r"^(module\.)?(encoder\.|decoder\.)?", "", name): x.detach() for name, x in state.items()}
        optimizer = content.get("optimizer_state_dict")
        epoch = int(content["epoch"])
        extras = content.get("step"), content.get("settings", {})
        return cls(tensors, optimizer, epoch, *extras, "fc_out.bias" in state, inner)

    @property
    def encoder_kind(self) -> str:
        return next(
            kind for kind, levels in LEVELS.items() if not levels or f"{levels[0][0][0]}.weight" in self.tensors
        )

    @property
    def volume_channels(self) -> list[int]:
        return [1] + [len(self.tensors[f"{norm}.weight"]) for _, norm in LEVELS[self.encoder_kind]]

    @property
    def layers(self) -> list[str]:
        """Their names of the decoder's weights and biases, in the order of the network."""
        layers = [
            name.removesuffix(".weight")
            for name, x in self.tensors.items()
            if name.endswith(".weight") and x.ndim in (2, 3)
        ]
        if not layers:
            raise ValueError("it has no decoder of FS-SDF, IF-Net or MetaSDF")
        layers.sort(key=lambda name: int(digits[-1]) if (digits := re.findall(r"\d+", name)) else len(self.tensors))
        return [f"{layer}.{key}" for layer in layers for key in ("weight", "bias")]

    @property
    def is_meta_trained(self) -> bool:
        return "sigma" in self.tensors

    def settings(self, expected_rates: str = "") -> dict[str, Any]:
        """The settings that the file gives away. Of two kinds of rate that fit, the expected one wins."""
        *dims, num_outputs = [len(self.tensors[name]) for name in self.layers[1::2]]
        encoded = self.encoder_kind == "none" and self.tensors[self.layers[0]].shape[1] > 3
        encoder: dict[str, Any] = {"kind": self.encoder_kind, **self.known.get("encoder", {})}
        if self.encoder_kind != "none":
            encoder["width"] = self.volume_channels[-1] / 128
        decoder = {"dims": dims, "kind": "pe" if encoded else "relu", "loss": "composite" if num_outputs == 2 else "l1"}
        inner = self._inner_settings(expected_rates) | self.known.get("inner", {})
        return self.known | {"encoder": encoder, "decoder": decoder, "inner": inner}

    def _inner_settings(self, expected: str) -> dict[str, Any]:
        """The kind of rates and, where they tell it, the number of steps."""
        numbers = [name.split(".")[1:] for name in self.tensors if name.split(".")[0] == "lr"]
        if self.inner or not numbers:
            return self.inner
        if len(numbers[0]) == 2:
            return {"rates": "per_parameter", "steps": len(numbers) // len(self.layers)}
        if not numbers[0]:
            return {"rates": "static" if expected == "static" or self._optimizer_lacks_the_rate() else "global"}
        if len(numbers) == len(self.layers) and expected != "per_step":
            return {"rates": "simple_per_parameter"}
        return {"rates": "per_step", "steps": len(numbers)}

    def _optimizer_lacks_the_rate(self) -> bool:
        state = self.optimizer["state"].values() if self.optimizer else []
        outputs = len(self.tensors[self.layers[-1]])
        return bool(state) and sum(moments["exp_avg"].shape == (1,) for moments in state) == (outputs == 1)


def checkpoint_file(path: Path, epoch: int | None = None) -> Path:
    """`path` itself if it is a file; else the newest checkpoint in that run folder, or that of `epoch`."""
    if path.is_file():
        return path
    files = epochs_in(path)
    if epoch is None and (path / "latest.pth").is_file():
        return path / "latest.pth"
    if not files:
        raise UserError(
            f"{path} is no checkpoint or run, and has no checkpoints/checkpoint_epoch_N.tar. Check the path."
        )
    if epoch is not None and epoch not in files:
        raise UserError(f"{path} has no checkpoint of epoch {epoch}. It has: {some(sorted(files), 50)}.")
    return files[max(files) if epoch is None else epoch]


def epochs_in(folder: Path) -> dict[int, Path]:
    files = [*folder.glob("checkpoints/*.tar"), *folder.glob("*.tar"), *folder.glob("*.pth")]
    return {int(match[1]): file for file in files if (match := re.fullmatch(r"(?:checkpoint_epoch_)?(\d+)", file.stem))}
