"""The originals' checkpoints, to ours and back."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.checkpoints import Checkpoint
from common.console import log
from common.errors import UserError, reading, some
from common.files import names_a_file, write_bytes
from common.ownership import is_own, require_writable
from common.schedules import Schedule
from recipes.legacy import pickles
from recipes.legacy.nerf.options import FOVNERF_KEYS, NERF_PYTORCH_KEYS, FovNerf
from recipes.legacy.nerf.specs import PATHS, checked, entries_of
from recipes.models.radiance.rendering import Scene

Tensors = dict[str, Tensor]

# Their names and ours, in the order of their state dicts. {} stands for a number.
NERF_PYTORCH = {
    "pts_linears.{}.": "trunk.{}.",
    "views_linears.0.": "view.",
    "feature_linear.": "feature.",
    "alpha_linear.": "density.",
    "rgb_linear.": "color.",
    "output_linear.": "output.",
}
NETWORKS = {"network_fn_state_dict": "coarse.", "network_fine_state_dict": "fine."}
FOVNERF = {
    "field.net.layers.{}.net.0.": "trunk.{}.",
    "density_decoder.net.net.0.": "density.",
    "color_decoder.feature_layer.net.0.": "feature.",
    "color_decoder.net.layers.0.net.0.": "view.",
    "color_decoder.net.layers.1.net.0.": "color.",
    "color_decoder.net.net.0.": "color.",
}
CORES = {"core.subnets.{}.": "shells.{}.", "core.": "coarse.", "fine_core.": "fine."}


def checkpoints_in(folder: Path) -> dict[int, Path]:
    matches = ((re.fullmatch(r"(?:checkpoint_)?(\d+)", file.stem), file) for file in folder.glob("*.tar"))
    return {int(match[1]): file for match, file in matches if match}


def checkpoint_file(path: Path) -> Path:
    """`path` itself, or the newest checkpoint in that folder."""
    if not path.is_dir():
        return path
    if files := checkpoints_in(path):
        return files[max(files)]
    raise UserError(f"{path} is no checkpoint or run, and has no checkpoint_N.tar or NNNNNN.tar. Check the path.")


def read_checkpoint(path: Path) -> Checkpoint:
    path = checkpoint_file(path)
    with reading(path, "a checkpoint of FoV-NeRF or nerf-pytorch"):
        content = pickles.load(path, PATHS)
        if "args" not in content and "network_fn_state_dict" not in content:
            raise ValueError(f"it has neither args nor network_fn_state_dict, only {some(content)}")
        checkpoint = _from_fovnerf(content, path) if "args" in content else _from_nerf_pytorch(content, path)
        if "origin" in content:
            x, y, z = map(float, content["origin"])
            checkpoint.state["origin"] = [x, y, z]
        return checkpoint


def _from_fovnerf(content: dict[str, Any], path: Path) -> Checkpoint:
    states = content["states"]
    settings = checked(FovNerf, entries_of(content), path).settings(path.parent)
    weights = {_rename(_rename(name, CORES.items()), FOVNERF.items()): x for name, x in states["model"].items()}
    moments = pickles.moments_by_name(states["optimizer"], weights) if states.get("optimizer") else {}
    step = states.get("iters") or pickles.num_updates(moments)
    spec = {key: settings[key] for key in ("model", settings["model"], "pixel_center", "background")}
    state = _state(step, states.get("epoch", 0), spec) | {"bounds": (settings["near"] or 1.0, settings["far"] or 10.0)}
    return Checkpoint(weights, moments, state, path)


def _from_nerf_pytorch(content: dict[str, Any], path: Path) -> Checkpoint:
    weights = {
        prefix + _rename(name, NERF_PYTORCH.items()): x
        for key, prefix in NETWORKS.items()
        for name, x in (content.get(key) or {}).items()
    }
    adam = content.get("optimizer_state_dict")
    moments = pickles.moments_by_name(adam, weights) if adam else {}
    if "coarse.output.weight" in weights:
        weights = _split_output(weights)
        moments = _split_output(moments)
    return Checkpoint(
        weights, moments, _state(content["global_step"] + 1, 0, {"model": "nerf", "pixel_center": 0.0}), path
    )


def _state(step: int, epoch: int, spec: dict[str, Any]) -> dict[str, Any]:
    return {"step": step, "clock": {"step": step, "epochs_done": epoch, "items_done": 0}, "spec": spec}


def _rename(name: str, pairs: Iterable[tuple[str, str]]) -> str:
    """By the first pair whose left side is a run of whole parts of the name."""
    for old, new in pairs:
        pattern = r"(?<![^.])" + re.escape(old).replace(r"\{\}", r"(\d+)")
        renamed, count = re.subn(pattern, new.replace("{}", r"\1"), name, count=1)
        if count:
            return renamed
    return name


def _split_output(tensors: Tensors) -> Tensors:
    """Without view directions, one layer gives r, g, b and density, and the view layer is unused."""
    split = {name: x for name, x in tensors.items() if ".view." not in name and ".output." not in name}
    for name, x in tensors.items():
        for part, rows in (("color", slice(3)), ("density", slice(3, 4))) if ".output." in name else ():
            split[name.replace("output", part)] = (x[rows] if x.ndim else x).clone()
    return split


def _join_output(tensors: Tensors, num_outputs: int) -> Tensors:
    joined = {name: x for name, x in tensors.items() if ".color." not in name and ".density." not in name}
    for name, x in tensors.items():
        if ".color." in name:
            rows = [x, tensors[name.replace("color", "density")], 0 * x[: num_outputs - 4]] if x.ndim else None
            joined[name.replace("color", "output")] = torch.cat(rows) if rows else x
    return joined


def write_checkpoint(output: Path, checkpoint: Checkpoint, settings: dict[str, Any], scene: Scene) -> Path:
    """Write a checkpoint that fits `settings`, our spec as JSON, to a `.tar` or into a folder. Returns the file."""
    if settings["model"] == "grid":
        raise UserError("Neither original has the grid, so it cannot be exported. `predict` gives its mesh.")
    if settings["pixel_center"]:
        log.info(f"pixel_center is {settings['pixel_center']}: the originals' renders will be shifted by that much.")
    to_fovnerf = settings["model"] == "spheres" or settings["nerf"]["variant"] == "fovnerf"
    step = checkpoint.step
    if not names_a_file(output, [".tar"]):
        number = checkpoint.state["clock"]["epochs_done"] if settings["epochs"] else step
        output = output / (f"checkpoint_{number}.tar" if to_fovnerf else f"{step:06}.tar")
    require_writable(output)
    lr = Schedule(**settings["lr"])
    decay = lr.factor ** (1 / (lr.interval or 1)) if (lr.kind, lr.unit) == ("exponential", "step") else 1.0
    origin = {"origin": scene.origin} if any(scene.origin) else {}  # The originals pass over this key.
    if origin:
        place = ", ".join(f"{x:.6f}" for x in scene.origin)
        log.info(f"This model counts from ({place}). Subtract that from the cameras that an original is given.")
    if to_fovnerf:
        pickles.save(output, _to_fovnerf(checkpoint, settings, scene, decay) | origin)
    else:
        content = _to_nerf_pytorch(checkpoint, settings, lr.initial * decay**step)
        config = _config(settings, scene, output)
        pickles.save(output, content | origin)
        if not output.with_name("config.txt").exists() or is_own(output.with_name("config.txt")):
            write_bytes(output.with_name("config.txt"), config.encode())
    return output


def _in_their_order(weights: Tensors, names: dict[str, str]) -> list[str]:
    layers = list(dict.fromkeys(ours.split(".")[0] for ours in names.values()))

    def place(name: str) -> tuple[Any, ...]:
        parts = name.split(".")
        layer = next(index for index, part in enumerate(parts) if part in layers)
        numbers = [int(part) for part in parts if part.isdecimal()]
        shell = numbers.pop(0) if parts[0] == "shells" else 0
        return parts[0], shell, layers.index(parts[layer]), numbers, parts[-1] == "bias"

    return sorted(weights, key=place)


def _to_fovnerf(checkpoint: Checkpoint, settings: dict[str, Any], scene: Scene, decay: float) -> dict[str, Any]:
    ours = settings[settings["model"]]
    kind = "NeRF" if settings["model"] == "nerf" else "FovNeRF"
    if ours.get("ndc") or ours.get("sampling") == "lindisp":
        raise UserError("FoV-NeRF has neither nerf.ndc nor lindisp. Export with nerf.variant=nerf-pytorch.")
    if settings["background"] == "white" and not ours.get("fine_samples"):
        log.info("This model learnt on a white background, and FoV-NeRF will render it on black.")
    if ours.get("sampling", "").startswith("xyz") and scene.near != 0.1:
        log.info(f"FoV-NeRF will sample from 0.1, and this model learnt with near={scene.near:g}.")
    model_args: dict[str, Any] = {theirs: ours[key] for theirs, key in FOVNERF_KEYS[kind].items()} | {
        "near": scene.near,
        "far": scene.far,
    }
    for skips, depth in (("skips", "depth"), ("fine_skips", "fine_depth"))[: 1 + (kind == "NeRF")]:
        model_args[skips] = [layer for layer in model_args[skips] if layer != model_args[depth] - 1]  # It would crash.
    if kind == "NeRF":
        model_args["color_decoder"] = "NeRF" if ours["view_directions"] else "Basic"
        model_args["white_bg"] = settings["background"] == "white"
    back = [(new, old) for old, new in FOVNERF.items()][:: 1 if ours.get("view_directions") else -1]
    order = _in_their_order(checkpoint.model, FOVNERF)
    step = checkpoint.step
    initial = settings["lr"]["initial"]
    theirs = {name: _rename(_rename(name, back), ((new, old) for old, new in CORES.items())) for name in order}
    adam = pickles.adam_state(checkpoint.optimizer, [(order, initial * decay**step)])
    adam["param_groups"][0]["initial_lr"] = initial
    scheduler = {"gamma": decay, "base_lrs": [initial], "last_epoch": step, "_step_count": step + 1}
    trainer_args = {"trainset": settings["data"] and Path(settings["data"]), "max_iters": settings["steps"]}
    trainer_args |= {"max_epochs": settings["epochs"] or 20, "checkpoint_interval": None, "lr": initial}
    trainer_args |= {key: settings[key] for key in ("batch_size", "loss")} | {"lr_decay": None if decay == 1 else decay}
    return {
        "args": {"model": kind, "model_args": model_args, "trainer": "BasicTrainer", "trainer_args": trainer_args},
        "states": {
            "model": {theirs[name]: checkpoint.model[name] for name in order},
            "epoch": checkpoint.state["clock"]["epochs_done"] if settings["epochs"] else 0,
            "iters": step,
            "optimizer": adam,
            "scheduler": None if decay == 1 else scheduler | {"_last_lr": [initial * decay**step]},
        },
    }


def _to_nerf_pytorch(checkpoint: Checkpoint, settings: dict[str, Any], rate: float) -> dict[str, Any]:
    nerf = settings["nerf"]
    weights = checkpoint.model
    moments = checkpoint.optimizer
    networks = [("coarse", ""), ("fine", "fine_")][: 1 + bool(nerf["fine_samples"])]
    for _, key in networks:
        depth = nerf[f"{key}depth"]
        if depth == 5 or [x for x in nerf[f"{key}skips"] if x < depth - 1] != [4] * (depth > 5):
            raise UserError(
                f"nerf-pytorch needs nerf.{key}skips=[4] and a depth other than 5. Try nerf.variant=fovnerf."
            )
    if nerf["activation"] != "relu" or nerf["sampling"] not in ("xyz", "lindisp"):
        raise UserError("nerf-pytorch has only relu, and xyz or lindisp sampling. Export with nerf.variant=fovnerf.")
    if not nerf["view_directions"]:
        weights, moments = (_join_output(tensors, 3 + len(networks)) for tensors in (weights, moments))
        for network, key in networks:
            half = nerf[f"{key}width"] // 2
            weights |= {
                f"{network}.view.weight": torch.zeros(half, nerf[f"{key}width"]),
                f"{network}.view.bias": torch.zeros(half),
            }
    order = _in_their_order(weights, NERF_PYTORCH)
    back = [(new, old) for old, new in NERF_PYTORCH.items()]
    states = {
        key: {_rename(name.removeprefix(prefix), back): weights[name] for name in order if name.startswith(prefix)}
        for key, prefix in NETWORKS.items()
    }
    adam = pickles.adam_state(moments, [(order, rate)])
    return {"global_step": checkpoint.step - 1, **states, "optimizer_state_dict": adam}


def _config(settings: dict[str, Any], scene: Scene, file: Path) -> str:
    """A config with which nerf-pytorch finds and continues `file`, which holds no settings itself."""
    nerf = settings["nerf"]
    lr = settings["lr"]
    folder = file.resolve().parent
    data = Path(settings["data"] or "data")
    data = data.parent if data.is_file() else data
    blender = not (data / "poses_bounds.npy").exists()
    if blender and not ((data / "transforms_train.json").exists() and (scene.near, scene.far) == (2, 6)):
        log.info(f"nerf-pytorch needs Blender's layout, and near and far edited to {scene.near:g} and {scene.far:g}.")
    options = {"expname": folder.name, "basedir": folder.parent, "datadir": data}
    options |= {"dataset_type": "blender" if blender else "llff", "testskip": settings["test_every"]}
    options |= {"half_res": settings["downscale"] == 2} if blender else {"factor": settings["downscale"]}
    options |= {
        "no_ndc": not (blender or nerf["ndc"]),
        "spherify": settings["spherify"],
        "llffhold": settings["holdout_every"],
    }
    options |= {theirs: nerf[ours] for theirs, ours in NERF_PYTORCH_KEYS.items()}
    options |= {"perturb": int(nerf["jitter"]), "lindisp": nerf["sampling"] == "lindisp"}
    options |= {"white_bkgd": settings["background"] == "white", "no_batching": settings["rays_from"] == "one_view"}
    options |= {"N_rand": settings["batch_size"], "lrate": lr["initial"]}
    if (lr["kind"], lr["unit"], lr["factor"]) == ("exponential", "step", 0.1):
        options["lrate_decay"] = max(1, round((lr["interval"] or 1) / 1000))
    return "".join(
        f"{key} = {' '.join(str(x).splitlines())}\n" for key, x in options.items() if x is not None and x is not False
    )
