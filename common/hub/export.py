"""`export --set format=hub`: a checkpoint without its optimiser's state or anything that names its data, and a card."""

import argparse
import re
import zlib
from contextlib import suppress
from dataclasses import asdict, replace
from functools import reduce
from itertools import count
from operator import getitem
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import Tensor

from common.changes import OPERATIONAL_KEYS, changes_since
from common.checkpoints import FORMAT_VERSION, Checkpoint, read_state
from common.console import log
from common.devices import accelerator_options
from common.errors import UserError, some
from common.files import names_a_file, write_bytes, write_json
from common.hub.anonymous import Anonymiser
from common.hub.card import model_card, with_edits
from common.ownership import clear, is_own, is_run, protect, require_writable
from common.run import Run, versions
from common.scoring import Scores, Scoring, own_scores, read_scoring, source_digest, sources_of
from common.serialization import pack, to_safetensors
from common.spec import RunSpec, hub_address, is_among

FILES = ("model.safetensors", "extras.safetensors", "spec.json", "results.json", "state.json")
CARD = "README.md"


def export(args: argparse.Namespace, spec: RunSpec, script: Path) -> None:
    """It needs nothing of the recipe but its spec, and so serves every copy."""
    folder = args.output
    if hub_address(folder):
        raise UserError("--output names a folder here. Export to one, and then run: hf upload OWNER/NAME FOLDER")
    names_a_file(folder, ())
    if is_run(folder) or folder.resolve() == args.run.resolve() or (folder / "optimizer.safetensors").exists():
        raise UserError(f"--output {folder} is a run or a checkpoint. Name a folder for the shared model alone.")
    with Run(args, spec, Accelerator(**accelerator_options(spec)), _refuse_original) as run:
        checkpoint = run.checkpoint()
        if folder.resolve() == checkpoint.path.resolve():
            raise UserError(f"--output {folder} is the model that is to be exported. Name another folder.")
        protect([script, *(script.with_name(name) for name in args.source.files if "/" not in name)])
        require_writable(*(folder / name for name in (*FILES, CARD, *args.source.files)))
        settings = _settings(run, checkpoint)
        spec.prepare_to_share(checkpoint)
        if run.is_main:
            _write(run, checkpoint, settings, folder)


def _write(run: Run, checkpoint: Checkpoint, settings: dict[str, Any], folder: Path) -> None:
    hidden = Anonymiser(checkpoint.state, run.spec)
    scores, scoring = _scores(run, checkpoint)
    sources = sources_of(checkpoint)
    if not sources or (scoring and scoring.source.endswith(run.args.source.digest)):
        sources.append(run.args.source)  # It gave the scores, or no other version was kept.
    if scores and scoring:
        scores = scores.model_copy(update={"items": hidden.keys(scores.items), "failed": hidden.causes(scores.failed)})
        scoring = replace(Scoring(**hidden.notes(asdict(scoring))), scores=scores.digest())
    extras = checkpoint.extra_state()
    extra_tensors = dict[str, Tensor]()
    extras["optimizers"] = [optimizer | {"state": {}} for optimizer in extras["optimizers"]]
    shared = {"recipe": run.args.recipe, "versions": versions(), "scoring": scoring and asdict(scoring)}
    shared["was_edited"] = "+" in source_digest(sources)
    state: dict[str, Any] = hidden.notes(checkpoint.state | {"spec": settings}) | {
        "format_version": FORMAT_VERSION,
        "resume": None,
        "extras": pack(extras, extra_tensors),
        "shared": shared,
        "crc32": {},
    }
    card = _card(folder, model_card(folder.resolve().name, state, scores), run.args.overwrite)
    if not run.args.overwrite:
        _move_out([*FILES, *sources[-1].files], folder)
    for name, tensors in (("model", checkpoint.model), ("extras", extra_tensors)):
        if tensors or name == "model":
            write_bytes(folder / f"{name}.safetensors", content := to_safetensors(tensors))
            state["crc32"][name] = zlib.crc32(content)
        else:
            clear(folder / f"{name}.safetensors")
    write_json(folder / "spec.json", state["spec"])
    if scores:
        write_json(folder / "results.json", scores.model_dump(exclude={"input"}))
    else:
        clear(folder / "results.json")
    for name, content in sources[-1].files.items():
        write_bytes(folder / name, content)
    run.outputs.overwrite = True  # The new card has all that the user wrote in the old one.
    write_bytes(folder / CARD, card.encode(errors="backslashreplace"))
    write_json(folder / "state.json", state)
    log.info(f"Shared model of step {checkpoint.step}, with its card and the recipe's source: {folder}")


def _card(folder: Path, card: str, overwrite: bool) -> str:
    """With the edits that the user has made to that of an earlier export."""
    if overwrite or not (folder / CARD).is_file():
        return card
    before = ""
    with suppress(UserError, LookupError, TypeError):
        before = model_card(folder.resolve().name, read_state(folder), own_scores(folder))
    return with_edits(card, before, (folder / CARD).read_text("utf-8-sig", "replace"))


def _move_out(names: list[str], folder: Path) -> None:
    """The whole folder gets uploaded, so what an export must not replace goes beside it, and not into it."""
    files = [file for name in names if (file := folder / name).is_file() and not is_own(file)]
    files += [file for file in folder.glob("*.old-*") if re.search(r"\.old-\d+$", file.name)]
    if files:
        home = folder.resolve()
        aside = next(x for k in count(1) if not (x := home.with_name(f"{home.name}.old-{k}")).exists())
        for file in files:
            (aside / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            file.rename(aside / file.relative_to(folder))
        log.warning(
            f"{some(files)} was not written by this run, and is moved aside to {aside}. --overwrite skips this."
        )


def _settings(run: Run, checkpoint: Checkpoint) -> dict[str, Any]:
    """Those of training, with today's description and keys that training does not read."""
    spec = run.spec
    settings = run.spec.model_dump(mode="json")
    free = ("description", *OPERATIONAL_KEYS, *(spec.inference_keys or ()))
    fixed = {key: was for key, (was, _) in changes_since(checkpoint, spec).items() if not is_among(key, free)}
    for key, was in fixed.items():
        *groups, name = key.split(".")
        reduce(getitem, groups, settings)[name] = was
    asked = [setting.partition("=")[0].strip() for setting in run.args.set]
    if futile := [key for key in fixed if is_among(key, asked) and key != "data"]:
        raise UserError(f"A shared model has the settings that it was trained with. Leave out --set {some(futile)}.")
    return {key: x for key, x in settings.items() if key not in OPERATIONAL_KEYS}


def _scores(run: Run, checkpoint: Checkpoint) -> tuple[Scores | None, Scoring | None]:
    """Only scores that are known to be of these very weights."""
    for folder in (run.folder, checkpoint.path, checkpoint.path.absolute().parent.parent):
        scores = own_scores(folder)
        scoring = scores and read_scoring(folder, scores)
        if scores and scores.metrics and scoring and scoring.weights == checkpoint.state["crc32"]["model"]:
            return scores, scoring
    log.info(f"The card has no scores, as none are on record for step {checkpoint.step}. Run evaluate on it first.")
    return None, None


def _refuse_original(path: Path) -> Checkpoint:
    raise UserError(f"{path} is not a checkpoint of ours, and format=hub takes only those. Name a run or one of them.")
