"""`specs.json` to our keys and back."""

import difflib
from pathlib import Path
from typing import Any

from common.console import log
from common.errors import reading, some
from common.spec import read_settings

REQUIRED = ("NetworkArch", "NetworkSpecs", "CodeLength")
SAME = {
    "DataSource": "data",
    "TrainSplit": "train_split",
    "TestSplit": "test_split",
    "ShapeNetPath": "true_meshes",
    "CodeLength": "code_length",
    "NumEpochs": "epochs",
    "SamplesPerScene": "samples_per_shape",
    "ScenesPerBatch": "batch_size",
    "ClampingDistance": "clamp_distance",
    "CodeRegularizationLambda": "code_weight",
    "CodeBound": "code_bound",
    "CodeInitStdDev": "code_init_std",
    "GradientClipNorm": "max_grad_norm",
    "EvalGridResolution": "eval_resolution",
    "EvalTrainSceneNumber": "eval_train_shapes",
    "EvalTestSceneNumber": "eval_test_shapes",
    "EvalTestOptimizationSteps": "eval_fit_steps",
}
IN_EPOCHS = {
    "SnapshotFrequency": "snapshot_every",
    "LogFrequency": "checkpoint_every",
    "EvalTestFrequency": "eval_every",
    "EvalTrainFrequency": "eval_train_every",
}
OTHER = ("Description", "LearningRateSchedule", "AdditionalSnapshots", "CodeRegularization", "UseEikonal")
LOADING = ("LoadDatasetIntoRAM", "DataLoaderThreads")
DEFAULTS: dict[str, Any] = {
    "code_bound": None,
    "checkpoint_every": "10 epochs",
    "norms_every": "1 epochs",
    "fit": {"steps": 800, "samples": 8000, "lr": 5e-3},
    "scan": {"method": "original"},
    "eval_fit_steps": 1000,
    "eval_resolution": 256,
}
EIKONAL_WEIGHT = 0.002

FAMILIES = {"deep_sdf_decoder": "deepsdf", "siren_decoder": "siren"}
NETWORK_DEFAULTS: dict[str, Any] = {
    "dims": None,
    "dropout": [],
    "dropout_prob": 0.0,
    "norm_layers": [],
    "latent_in": [],
    "weight_norm": False,
    "xyz_in_all": False,
    "use_tanh": False,
    "latent_dropout": False,
}
SIREN_DEFAULTS: dict[str, Any] = {"xyz_in": [], "nonlinearity": "relu", "encoding_features": 1, "encoding_sigma": 0.0}
SCHEDULES = {
    "Constant": ("constant", {"Value": "initial"}),
    "Step": ("step", {"Initial": "initial", "Interval": "interval", "Factor": "factor"}),
    "Warmup": ("warmup", {"Initial": "initial", "Final": "final", "Length": "length"}),
    "StepOnPlateau": (
        "plateau",
        {"Initial": "initial", "Factor": "factor", "Patience": "patience", "Threshold": "threshold"}
        | {"MinLR": "final", "Cooldown": "cooldown"},
    ),
}


def read_spec(path: Path) -> dict[str, Any] | None:
    """Our settings for an original's `specs.json`; None if the file is not one."""
    specs = read_settings(path)
    known = [*REQUIRED, *SAME, *IN_EPOCHS, *OTHER, *LOADING]
    if not specs.keys() & set(known) - {"Description"}:
        return None
    with reading(path, "DeepSDF's specs.json"):
        if missing := [key for key in REQUIRED if key not in specs]:
            raise ValueError(f"it has no {some(missing)}")
        settings = DEFAULTS | {ours: specs[theirs] for theirs, ours in SAME.items() if theirs in specs}
        settings |= {ours: f"{specs[theirs]} epochs" for theirs, ours in IN_EPOCHS.items() if specs.get(theirs)}
        for key in ("data", "train_split", "test_split", "true_meshes"):
            settings[key] = _located(settings.get(key), path)
        if settings["true_meshes"] and not Path(settings["true_meshes"]).is_dir():
            log.warning(f"{path}: ShapeNetPath is not used, as there is no folder {settings.pop('true_meshes')}.")
        description = specs.get("Description") or ""
        settings["description"] = description if isinstance(description, str) else " ".join(map(str.strip, description))
        settings["snapshots"] = [f"{epoch} epochs" for epoch in specs.get("AdditionalSnapshots") or [] if epoch]
        settings["eikonal_weight"] = EIKONAL_WEIGHT if specs.get("UseEikonal") else 0.0
        settings["decoder"] = decoder_settings(specs)
        if not specs.get("CodeRegularization", True):
            settings["code_weight"] = 0.0
        if specs.get("LoadDatasetIntoRAM"):
            settings["memory_gb"] = 1e6
        if "LearningRateSchedule" in specs:
            if len(specs["LearningRateSchedule"]) != 2:
                raise ValueError("LearningRateSchedule needs two entries, for the decoder and the codes")
            settings["decoder_lr"], settings["code_lr"] = map(_schedule, specs["LearningRateSchedule"])
    network_keys = [*NETWORK_DEFAULTS, *SIREN_DEFAULTS]
    for mapping, keys in ((specs, known), (specs["NetworkSpecs"], network_keys)):
        for key in (key for key in mapping if key not in keys):
            nearest = difflib.get_close_matches(str(key), keys, n=1, cutoff=0.85)
            log.warning(f"{path}: the key {key} is not used." + (f" Did you mean {nearest[0]}?" if nearest else ""))
    return settings


def decoder_settings(specs: dict[str, Any]) -> dict[str, Any]:
    if specs["NetworkArch"] not in FAMILIES:
        raise ValueError(f"NetworkArch is {specs['NetworkArch']!r}, not one of {some(FAMILIES)}")
    given = {key: value for key, value in specs["NetworkSpecs"].items() if value is not None}
    defaults = NETWORK_DEFAULTS | SIREN_DEFAULTS
    return {"family": FAMILIES[specs["NetworkArch"]]} | {key: given.get(key, value) for key, value in defaults.items()}


def _located(text: str | None, specs_file: Path) -> str | None:
    """Paths are relative to the working directory. One that is not there is looked for around the experiment."""
    if not text:
        return None
    path = Path(text.replace("\\", "/"))
    return str(
        next((base / path for base in (Path(), *specs_file.resolve().parents[:3]) if (base / path).exists()), path)
    )


def _schedule(entry: dict[str, Any]) -> dict[str, Any]:
    if entry.get("Type") not in SCHEDULES:
        raise ValueError(f"a LearningRateSchedule has Type {entry.get('Type')!r}, not one of {some(SCHEDULES)}")
    kind, keys = SCHEDULES[entry["Type"]]
    if missing := keys.keys() - entry.keys() - {"Cooldown"}:
        raise ValueError(f"a {entry['Type']} schedule has no {some(sorted(missing))}")
    return {"kind": kind} | {ours: entry[theirs] for theirs, ours in keys.items() if theirs in entry}


def to_specs(settings: dict[str, Any], epoch: int, steps_per_epoch: int, rates: list[float]) -> dict[str, Any]:
    """`specs.json` for our settings. `rates` stand in for schedules that the original does not have."""

    def in_epochs(interval: int | str) -> int:
        return max(1, round(interval / steps_per_epoch)) if isinstance(interval, int) else int(interval.split()[0])

    decoder = settings["decoder"]
    num_epochs = max(epoch, settings["epochs"] or in_epochs(settings["steps"] or 1))
    specs = {"Description": settings["description"]}
    specs |= {theirs: settings[ours] for theirs, ours in SAME.items() if settings[ours] is not None}
    specs |= {"NumEpochs": num_epochs, "SnapshotFrequency": num_epochs}
    specs |= {theirs: in_epochs(settings[ours]) for theirs, ours in IN_EPOCHS.items() if settings[ours]}
    network_keys = [*NETWORK_DEFAULTS, *(SIREN_DEFAULTS if decoder["family"] == "siren" else ())]
    return specs | {
        "NetworkArch": next(arch for arch, family in FAMILIES.items() if family == decoder["family"]),
        "NetworkSpecs": {key: decoder[key] for key in network_keys},
        "AdditionalSnapshots": [in_epochs(moment) for moment in settings["snapshots"]],
        "CodeRegularization": settings["code_weight"] > 0,
        "UseEikonal": settings["eikonal_weight"] > 0,
        "LearningRateSchedule": [
            _entry(key, settings[key], lr) for key, lr in zip(("decoder_lr", "code_lr"), rates, strict=True)
        ],
    }


def _entry(key: str, schedule: dict[str, Any], rate: float) -> dict[str, Any]:
    for name, (kind, keys) in SCHEDULES.items():
        entry = {theirs: schedule[ours] for theirs, ours in keys.items()}
        in_epochs = schedule["unit"] == "epoch" or kind in ("constant", "plateau")
        if kind == schedule["kind"] and in_epochs and not schedule["ramp"] and None not in entry.values():
            return {"Type": name, **entry}
    log.info(f"The original has no schedule like {key}. It gets the present rate, {rate:.3g}, as a constant.")
    return {"Type": "Constant", "Value": rate}
