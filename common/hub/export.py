"""`export --set format=hub`: a checkpoint without its optimiser's state or this machine's paths, and a model card."""

import argparse
import zlib
from dataclasses import asdict
from functools import reduce
from operator import getitem
from pathlib import Path, PurePath
from typing import Any

from accelerate import Accelerator
from torch import Tensor

from common.changes import OPERATIONAL_KEYS
from common.checkpoints import FORMAT_VERSION, Checkpoint
from common.console import log
from common.devices import accelerator_options
from common.errors import UserError, some
from common.files import clear, protect, require_writable, write_bytes, write_json
from common.hub.card import PLACEHOLDER, model_card
from common.ownership import is_run
from common.run import Run, versions
from common.scoring import Scores, Scoring, own_scores, read_scoring, source_digest, sources_of
from common.serialization import pack, to_safetensors
from common.spec import RunSpec, hub_address, is_among

FILES = ("model.safetensors", "extras.safetensors", "spec.json", "results.json", "README.md", "state.json")


def export(args: argparse.Namespace, spec: RunSpec, script: Path) -> None:
    """It needs nothing of the recipe but its spec, and so serves every copy."""
    folder = args.output
    if hub_address(folder):
        raise UserError("--output names a folder here. Export to one, and then run: hf upload OWNER/NAME FOLDER")
    if is_run(folder) or folder.resolve() == args.run.resolve() or (folder / "optimizer.safetensors").exists():
        raise UserError(f"--output {folder} is a run or a checkpoint. Name a folder for the shared model alone.")
    with Run(args, spec, Accelerator(**accelerator_options(spec)), _refuse_original) as run:
        checkpoint = run.checkpoint()
        if folder.resolve() == checkpoint.path.resolve():
            raise UserError(f"--output {folder} is the model that is to be exported. Name another folder.")
        protect([script])
        require_writable(*(folder / name for name in (*FILES, f"{args.recipe}.py")))
        if run.is_main:
            _write(run, checkpoint, folder)


def _write(run: Run, checkpoint: Checkpoint, folder: Path) -> None:
    recipe, settings = run.args.recipe, _without_paths(_settings(run, checkpoint))
    scores, scoring = _scores(run, checkpoint)
    scoring = scoring and Scoring(**_without_paths(asdict(scoring)))
    extras, extra_tensors = checkpoint.extra_state(), dict[str, Tensor]()
    extras["optimizers"] = [optimizer | {"state": {}} for optimizer in extras["optimizers"]]
    state = _without_paths({key: x for key, x in checkpoint.state.items() if key not in ("extras", "error")}) | {
        "format_version": FORMAT_VERSION,
        "spec": settings,
        "resume": None,
        "extras": pack(extras, extra_tensors),
        "shared": {"recipe": recipe, "versions": versions(), "scoring": scoring and asdict(scoring)},
        "crc32": {},
    }
    for name, tensors in (("model", checkpoint.model), ("extras", extra_tensors)):
        if tensors or name == "model":
            write_bytes(folder / f"{name}.safetensors", content := to_safetensors(tensors))
            state["crc32"][name] = zlib.crc32(content)
        else:
            clear(folder / f"{name}.safetensors")
    write_json(folder / "spec.json", settings)
    if scores:
        write_json(folder / "results.json", scores.model_dump(exclude={"input"}))
    else:
        clear(folder / "results.json")
    sources = [file.read_bytes() for file in sources_of(checkpoint)]
    if not sources or (scoring and scoring.source.endswith(source_digest([run.args.source]))):
        sources.append(run.args.source)  # It gave the scores, or no other version was kept.
    write_bytes(folder / f"{recipe}.py", sources[-1])
    card = model_card(folder.resolve().name, state, scores, scoring, was_edited="+" in source_digest(sources))
    write_bytes(folder / "README.md", card.encode(errors="backslashreplace"))
    write_json(folder / "state.json", state)
    log.info(f"Shared model of step {checkpoint.step}, with its card and the recipe's source: {folder}")


def _settings(run: Run, checkpoint: Checkpoint) -> dict[str, Any]:
    """Those of training, with today's description and keys that training does not read."""
    spec, settings = run.spec, run.spec.model_dump(mode="json")
    free = ("description", *OPERATIONAL_KEYS, *(spec.inference_keys or ()))
    fixed = {key: was for key, (was, _) in checkpoint.changes(spec).items() if not is_among(key, free)}
    for key, was in fixed.items():
        *groups, name = key.split(".")
        reduce(getitem, groups, settings)[name] = was
    if asked := [key for key in fixed if is_among(key, (x.partition("=")[0].strip() for x in run.args.set))]:
        log.warning(f"The shared spec has {some(asked)} as in training, not as --set gives.")
    return {key: x for key, x in settings.items() if key not in OPERATIONAL_KEYS}


def _scores(run: Run, checkpoint: Checkpoint) -> tuple[Scores | None, Scoring | None]:
    """Only scores that are known to be of these very weights."""
    for folder in (run.folder, checkpoint.path, checkpoint.path.absolute().parent.parent):
        scores = own_scores(folder)
        scoring = scores and read_scoring(folder, scores)
        if scores and scores.metrics and scoring and scoring.weights == checkpoint.state["crc32"]["model"]:
            return scores, scoring
    log.warning(f"The card has no scores, as none are on record for step {checkpoint.step}. Run evaluate on it first.")
    return None, None


def _without_paths(value: Any) -> Any:
    """A path keeps its last part, in a place that does not exist: a command that needs it asks for the real one."""
    if isinstance(value, dict):
        return {key: x if key == "description" else _without_paths(x) for key, x in value.items()}
    if isinstance(value, list):
        return list(map(_without_paths, value))
    return PLACEHOLDER + PurePath(value).name if isinstance(value, str) and PurePath(value).is_absolute() else value


def _refuse_original(path: Path) -> Checkpoint:
    raise UserError(f"{path} is not a checkpoint of ours, and format=hub takes only those. Name a run or one of them.")
