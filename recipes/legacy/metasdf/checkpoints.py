"""The originals' checkpoints, to ours and back."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.checkpoints import Checkpoint
from common.console import log
from common.errors import UserError, reading, some
from common.files import names_a_file
from common.ownership import require_writable
from recipes.legacy import pickles
from recipes.legacy.metasdf import names
from recipes.legacy.metasdf.saved import SUFFIXES, Saved, checkpoint_file
from recipes.legacy.metasdf.specs import FS_SDF, run_name_of
from recipes.models.ifnet import EncoderSpec
from recipes.models.metasdf import InnerSpec, first_rates

PUBLISHED_DIMS = {"five_level": [256, 256, 256], "three_level": [512, 256, 256]}


def read_checkpoint(path: Path, inner: InnerSpec) -> Checkpoint:
    """`path` is a checkpoint file or a run's folder. A supervised model gets the first rates of `inner`."""
    path = checkpoint_file(path)
    with reading(path, "a checkpoint of FS-SDF, IF-Net or MetaSDF"):
        saved = Saved.read(path)
        spec = saved.settings(inner.rates)
        weights, moments = convert(saved, inner.model_copy(update=spec["inner"]))
    if saved.encoder_kind != "none" and not saved.known and (name := run_name_of(path)):
        spec["points"] = int(name["points"])
        spec["encoder"]["voxels"] = int(name["voxels"])
    step = saved.step or pickles.num_updates(moments) or saved.epoch
    clock = {"step": step, "epochs_done": saved.epoch, "items_done": 0}
    return Checkpoint(weights, moments, {"step": step, "clock": clock, "spec": spec}, path)


def convert(saved: Saved, inner: InnerSpec) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Weights and Adam's moments under our names."""
    architecture = saved.settings()["decoder"]
    layers = names.layer_names(len(saved.layers) // 2)
    theirs = names.encoder_names(saved.encoder_kind)
    if saved.is_meta_trained:
        theirs |= names.meta_names(len(layers) // 2, architecture["kind"] == "pe", inner.rates, inner.steps)
    else:  # Here their order is that of the file.
        pairs = (theirs | dict(zip(layers, saved.layers, strict=True))).items()
        theirs = dict(sorted(pairs, key=lambda pair: list(saved.tensors).index(pair[1])))
    if odd := saved.tensors.keys() ^ set(theirs.values()):
        raise ValueError(f"these tensors are missing or unknown: {some(sorted(odd))}")
    weights = {ours: saved.tensors[name] for ours, name in theirs.items()}

    moments = {}
    if saved.optimizer and not saved.is_occupancy:
        trained = _trained(weights, inner.rates, frozen=False)
        if len(trained) != sum(len(group["params"]) for group in saved.optimizer["param_groups"]):
            trained = _trained(weights, inner.rates, frozen=True)
        moments = pickles.moments_by_name(saved.optimizer, {name: weights[name] for name in trained})

    unused = () if architecture["loss"] == "composite" else ("inner_sigma", "outer_sigma")
    # Supervised decoders are 1×1 convolutions, which are linear layers with one more axis.
    weights, moments = (
        {name: x.squeeze(2) if x.ndim == 3 else x for name, x in tensors.items() if not name.startswith(unused)}
        for tensors in (weights, moments)
    )
    if saved.encoder_kind != "none":
        order = names.feature_order(saved.volume_channels)
        weights = names.reorder_features(weights, order)
        moments = names.reorder_features(moments, order)
    if saved.is_occupancy:
        weights |= {name: -weights[name] for name in layers[-2:]}
    if not saved.is_meta_trained:
        weights |= {f"rates.{name}": x for name, x in first_rates(inner, [weights[name] for name in layers]).items()}
    return weights | {"meta_trained": torch.tensor(saved.is_meta_trained)}, moments


def _trained(weights: dict[str, Any], rates: str, frozen: bool) -> list[str]:
    """The tensors that their Adam has, in its order."""
    left_out = ("encoder.",) * frozen + ("rates.",) * (rates == "static")
    return [name for name in weights if not name.endswith(names.STATISTICS) and not name.startswith(left_out)]


def write_checkpoint(output: Path, checkpoint: Checkpoint, settings: dict[str, Any]) -> Path:
    """Write a checkpoint that fits `settings`, our spec as JSON, to a file or into a run folder. Returns the file."""
    encoder = EncoderSpec(**settings["encoder"])
    decoder = settings["decoder"]
    inner = settings["inner"]
    epoch = checkpoint.state["clock"]["epochs_done"]
    plain = encoder.kind == "none"
    if inner["huber"] and checkpoint.model["meta_trained"]:
        raise UserError("The originals have no inner.huber, and would adapt this model wrongly. Use --set format=hub.")
    if not names_a_file(output, SUFFIXES):
        output = output / (f"{epoch:04}.pth" if plain else f"checkpoints/checkpoint_epoch_{epoch}.tar")
    require_writable(output)
    if not plain and (encoder.width != 1 or decoder["dims"] != PUBLISHED_DIMS[encoder.kind]):
        log.info("FS-SDF's code has fixed sizes. Give it those of encoder.width and decoder.dims to load this.")
    if not plain and settings["extent"] != 1:
        log.info(f"This model expects clouds whose longest side is {settings['extent']}, where FS-SDF gives it 1.")

    weights = {"inner_sigma": torch.ones(2), "outer_sigma": torch.ones(2)} | checkpoint.model
    moments = checkpoint.optimizer
    if not weights.pop("meta_trained"):
        weights |= {
            name: 0 * x for name, x in weights.items() if name.startswith("rates.")
        }  # So nothing adapts there either.
    known: dict[str, Any] = {}
    if plain:
        log.info("MetaSDF saves its model as a pickled object. This file has model_state_dict to load into one.")
    else:
        # FS-SDF divides its inner loss by the batch size. For any other divisor, the rates make up the difference.
        divisor = inner["divisor"] if inner["divisor"] == settings["batch_size"] else FS_SDF["batch_size"]
        weights, moments = (_scale_rates(tensors, divisor / inner["divisor"]) for tensors in (weights, moments))
        known = {key: settings[key] for key in ("points", "extent", "true_frame")}
        known |= {"encoder": {"voxels": encoder.voxels}, "inner": {"divisor": divisor}}
        known["scan"] = {"method": settings["scan"]["method"]}
        log.info(
            f"FS-SDF's flags for it: -res {encoder.voxels} -pc_samples {settings['points']} -batch_size {divisor:g}"
        )
        order = names.feature_order(encoder.volume_channels).argsort()
        weights = names.reorder_features(weights, order)
        moments = names.reorder_features(moments, order)
    meta = names.meta_names(len(decoder["dims"]) + 1, decoder["kind"] == "pe", inner["rates"], inner["steps"])
    theirs = {ours: f"encoder.{name}" for ours, name in names.encoder_names(encoder.kind).items()}
    theirs |= {ours: f"{'module' if plain else 'decoder'}.{name}" for ours, name in meta.items()}
    if unknown := weights.keys() - theirs.keys():
        raise UserError(f"The originals have no place for {some(sorted(unknown))}, so this cannot be exported.")
    rate = next((row["lr"] for row in reversed(checkpoint.rows()) if "lr" in row), settings["lr"]["initial"])
    adam = pickles.adam_state(moments, [(_trained(theirs, inner["rates"], settings["freeze_encoder"]), rate)])
    state = {name: weights[ours] for ours, name in theirs.items()}
    content = {"epoch": epoch, "model_state_dict": state, "optimizer_state_dict": adam}
    pickles.save(output, content | {"step": checkpoint.step, "settings": known})
    return output


def _scale_rates(tensors: dict[str, Tensor], factor: float) -> dict[str, Tensor]:
    """Multiply the rates, whose gradients and so Adam's moments shrink by as much."""
    powers = {"": 1, "exp_avg": -1, "exp_avg_sq": -2, "step": 0}
    return {
        name: x * factor ** powers[name.partition("/")[2]] if name.startswith("rates.") else x
        for name, x in tensors.items()
    }
