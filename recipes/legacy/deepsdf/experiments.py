"""An experiment folder's checkpoints and logs, to ours and back."""

import re
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from common.checkpoints import Checkpoint, CheckpointFolder
from common.console import log
from common.errors import UserError, reading, some
from common.files import names_a_file, write_json
from common.metrics import Row
from common.ownership import require_writable
from common.spec import Spec, make_spec, read_settings
from recipes.data.splits import as_split
from recipes.legacy import pickles
from recipes.legacy.deepsdf.specs import decoder_settings, read_spec, to_specs
from recipes.models.deepsdf import DecoderSpec, first_mix

FOLDERS = ("ModelParameters", "OptimizerParameters", "LatentCodes")
STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
RENAMES = (
    (r"encoding\.B", "frequencies"),
    (r"lin(\d+)\.(?:weight_g|parametrizations\.weight\.original0)", r"layers.\1.gain"),
    (r"lin(\d+)\.(?:weight|weight_v|parametrizations\.weight\.original1)", r"layers.\1.weight"),
    (r"lin(\d+)\.bias", r"layers.\1.bias"),
    (r"bn(\d+)\.(\w+)", r"layers.\1.norm.\2"),
    (r"nl_(?:line|plane)(\d+)", r"layers.\1.mix"),
)


def experiment_of(path: Path) -> Path:
    """The experiment folder that `path` is, or is a checkpoint file of."""
    return path.resolve().parents[1] if path.resolve().parent.name in FOLDERS else path


def open_experiment(spec_type: type[Spec], location: str | Path) -> tuple[Spec, Checkpoint] | None:
    """The spec and the checkpoint of an experiment's folder or of one of its files; None if it is neither."""
    path = Path(location).expanduser()
    specs = experiment_of(path) / "specs.json"
    if not specs.is_file() or CheckpointFolder(path / "checkpoints").steps():
        return None
    return make_spec(spec_type, read_spec(specs) or {}, [], specs), read_checkpoint(path)


def rename_weights(theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    """A decoder's state dict under our names, in its order. A name that is not known is kept, to be refused."""
    ours = {}
    for name, tensor in theirs.items():
        name = re.sub(r"^(module\.|_orig_mod\.)*(decoder\.)?", "", name)
        matches = ((re.fullmatch(pattern, name), template) for pattern, template in RENAMES)
        ours["decoder." + next((match.expand(template) for match, template in matches if match), name)] = tensor
    return ours


def without_unused(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The original gives its last layer a norm and a mixture that it never applies."""
    last = max(
        (int(match[1]) for name in tensors if (match := re.match(r"decoder\.layers\.(\d+)\.bias", name))), default=0
    )
    unused = (f"decoder.layers.{last}.norm.", f"decoder.layers.{last}.mix")
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(unused)}


def read_checkpoint(path: Path) -> Checkpoint:
    """`path` is an experiment folder, for its latest checkpoint, or any of a checkpoint's three files."""
    folder = experiment_of(path)
    model_file, optimizer_file, codes_file = (folder / kind / _file_name(path) for kind in FOLDERS)
    with reading(model_file, "a DeepSDF decoder"):
        saved = pickles.load(model_file)
        epoch = int(saved["epoch"])
        weights = rename_weights(saved["model_state_dict"])
    with reading(codes_file, "DeepSDF's latent codes"):
        codes = _of_epoch(pickles.load(codes_file), epoch)["latent_codes"]
        weights["latents"] = codes.detach().flatten(1) if isinstance(codes, Tensor) else codes["weight"]

    moments = {}
    if optimizer_file.exists():
        with reading(optimizer_file, "DeepSDF's optimiser state"):
            adam = _of_epoch(pickles.load(optimizer_file), epoch)["optimizer_state_dict"]
            parameters = {name: tensor for name, tensor in weights.items() if not name.endswith(STATISTICS)}
            if isinstance(codes, Tensor):  # These old files have one parameter for each code; its moments restart.
                adam["param_groups"] = adam["param_groups"][:1]
                _ = parameters.pop("latents")
            moments = pickles.moments_by_name(adam, parameters)
    else:
        log.info(f"There is no {optimizer_file}. Further training would start Adam afresh.")

    history = _read_logs(folder / "Logs.pth", epoch)
    step = pickles.num_updates(moments) or len(history) or epoch
    history = history if len(history) == step else []
    epoch_losses = [fmean(row["loss"] for row in rows) for _, rows in groupby(history, lambda row: row["epoch"])]
    clock = {"step": step, "epochs_done": epoch, "items_done": 0, "epoch_losses": epoch_losses}
    state = {"step": step, "clock": clock, "spec": _architecture(folder / "specs.json")}
    state["seconds"] = history[-1]["seconds"] if history else 0.0
    return Checkpoint(without_unused(weights), moments, state, model_file, history)


def _file_name(path: Path) -> str:
    if experiment_of(path) != path:
        return path.name
    names = [file.stem for file in (path / FOLDERS[0]).glob("*.pth")]
    if "latest" in names or not (epochs := [int(name) for name in names if name.isdecimal()]):
        if not names:
            raise UserError(f"{path} is no checkpoint, run or experiment folder with {FOLDERS[0]}. Check the path.")
        return "latest.pth"
    return f"{max(epochs)}.pth"


def _of_epoch(saved: dict[str, Any], epoch: int) -> dict[str, Any]:
    if saved["epoch"] != epoch:
        raise ValueError(f"it is of epoch {saved['epoch']} and the decoder of epoch {epoch}; try a numbered snapshot")
    return saved


def _architecture(specs_file: Path) -> dict[str, Any]:
    """Lets a spec that would misread the weights be refused by key."""
    if not specs_file.is_file():
        return {}
    specs = read_settings(specs_file)
    with reading(specs_file, "DeepSDF's specs.json"):
        decoder = DecoderSpec(**decoder_settings(specs))
        return {"decoder": decoder.model_dump(mode="json"), "code_length": specs["CodeLength"]}


def _read_logs(path: Path, last_epoch: int) -> list[Row]:
    if not path.exists():
        return []
    try:
        with reading(path, "DeepSDF's logs"):
            logs = pickles.load(path)
            seconds = 0.0
            rows: list[Row] = []
            per_epoch = len(logs["loss"]) // len(logs["learning_rate"])
            for index, loss in enumerate(logs["loss"][: per_epoch * last_epoch]):
                past = index // per_epoch
                seconds += float(logs["timing"][past]) / per_epoch
                decoder_lr, code_lr = map(float, logs["learning_rate"][past])
                row = {"step": index + 1, "epoch": past + 1, "loss": float(loss), "decoder_lr": decoder_lr}
                rows.append(
                    row | {"code_lr": code_lr, "code_norm": float(logs["latent_magnitude"][past]), "seconds": seconds}
                )
            return rows
    except UserError as error:
        log.info(f"Going on without the earlier losses. {error}")
        return []


def write_experiment(folder: Path, checkpoint: Checkpoint, settings: dict[str, Any]) -> None:
    """An experiment as the original saves it. The checkpoint must fit `settings`, our spec as JSON."""
    names_a_file(folder, ())
    epoch = max(1, checkpoint.state["clock"]["epochs_done"])
    rows = [row for row in checkpoint.rows() if "loss" in row and row["epoch"] <= epoch]
    rates = [rows[-1][key] if rows else settings[key]["initial"] for key in ("decoder_lr", "code_lr")]
    specs = to_specs(settings, epoch, max(1, len(checkpoint.model["latents"]) // settings["batch_size"]), rates)
    weights, parameters = _their_weights(checkpoint.model, DecoderSpec(**settings["decoder"]))
    contents = (
        {"model_state_dict": weights},
        {
            "optimizer_state_dict": pickles.adam_state(
                checkpoint.optimizer, [(parameters, rates[0]), (["latents"], rates[1])]
            )
        },
        {"latent_codes": {"weight": checkpoint.model["latents"]}},
    )
    saved = {
        folder / kind / f"{name}.pth": {"epoch": epoch, **content}
        for kind, content in zip(FOLDERS, contents, strict=True)
        for name in ("latest", epoch)
    } | {folder / "Logs.pth": _their_logs(rows, epoch)}
    texts: dict[Path, Any] = {}
    if shapes := checkpoint.state.get("shapes"):
        specs["DataSource"] = shapes["folder"]
        for part in ("train", "test"):
            texts[folder / "splits" / f"{part}.json"] = as_split(shapes[part])
            specs[f"{part.title()}Split"] = str(folder.resolve() / "splits" / f"{part}.json")
    texts[folder / "specs.json"] = specs  # Last, since it makes the folder an experiment.
    require_writable(*saved, *texts)
    for path, content in saved.items():
        pickles.save(path, content)
    for path, content in texts.items():
        write_json(path, content)


def _their_weights(ours: dict[str, Tensor], spec: DecoderSpec) -> tuple[dict[str, Tensor], list[str]]:
    """The original's state dict, and our names of its parameters in the order that its Adam numbers them."""
    last = len(spec.dims)
    ours = dict(ours)
    if (mix := first_mix(spec.nonlinearity, 1)) is not None:
        ours[f"decoder.layers.{last}.mix"] = mix
    if last in spec.norm_layers and not spec.weight_norm:
        norm = nn.BatchNorm1d(1) if spec.family == "siren" else nn.LayerNorm(1)
        ours |= norm.state_dict(prefix=f"decoder.layers.{last}.norm.")

    prefix = "module.decoder." if spec.family == "siren" else "module."
    names = {"decoder.frequencies": "module.encoding.B"}
    for i in range(last + 1):
        names[f"decoder.layers.{i}.mix"] = f"{prefix}nl_{spec.nonlinearity.rpartition('_')[2]}{i}"
    for i in range(last + 1):
        normed = f"decoder.layers.{i}.gain" in ours
        linear = (
            {"bias": "bias", "gain": "weight_g", "weight": "weight_v"}
            if normed
            else {"weight": "weight", "bias": "bias"}
        )
        names |= {f"decoder.layers.{i}.{mine}": f"{prefix}lin{i}.{theirs}" for mine, theirs in linear.items()}
        names |= {f"decoder.layers.{i}.norm.{key}": f"{prefix}bn{i}.{key}" for key in ("weight", "bias", *STATISTICS)}
    if unknown := ours.keys() - names.keys() - {"latents"}:
        raise UserError(f"The original's decoders have no place for {some(sorted(unknown))}, so it cannot be exported.")
    names = {mine: theirs for mine, theirs in names.items() if mine in ours}
    return {theirs: ours[mine] for mine, theirs in names.items()}, [n for n in names if not n.endswith(STATISTICS)]


def _their_logs(rows: list[Row], epoch: int) -> dict[str, Any]:
    ends = list({row["epoch"]: row for row in rows}.values())
    return {
        "epoch": epoch,
        "loss": [row["loss"] for row in rows],
        "learning_rate": [[row["decoder_lr"], row["code_lr"]] for row in ends],
        "timing": torch.tensor([0.0] + [row["seconds"] for row in ends], dtype=torch.float64).diff().tolist(),
        "latent_magnitude": [row["code_norm"] for row in ends],
        "param_magnitude": {},
    }
