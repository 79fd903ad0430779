"""A shared model's `README.md`: what it is, its scores, and the commands that repeat them."""

import json
import shlex
from typing import Any

import yaml

from common.markup import markdown, markdown_table
from common.scoring import UNIMPORTANT_KEYS, Scores, Scoring
from common.spec import flatten, is_among

PLACEHOLDER = "/path/to/"


def model_card(
    name: str, state: dict[str, Any], scores: Scores | None, scoring: Scoring | None, was_edited: bool
) -> str:
    """`state` is that of the shared model."""
    recipe, settings = state["shared"]["recipe"], flatten(state["spec"])
    metadata = {"library_name": "neural-3d-recipes", "tags": ["3d", "pytorch", recipe]}
    packages = ", ".join(f"{package} {x}" for package, x in state["shared"]["versions"].items() if x)
    parts = [
        f"---\n{yaml.safe_dump(metadata)}---",
        f"# {markdown(name)}",
        markdown(settings["description"]),
        f"A model of the recipe {markdown(recipe)} of Neural 3D Recipes, at step {state['step']}"
        f"{'' if state.get('finished') else ' of a longer run'}. Exported with {markdown(packages)}.",
        "## Scores",
    ]
    paths = {key: x for key, x in settings.items() if isinstance(x, str) and x.startswith(PLACEHOLDER)}
    paths.pop("description", None)
    start = ["python", f"./{recipe}.py"]
    if scores and scoring:
        scored = flatten(scoring.spec)
        differing = {k: x for k, x in scored.items() if x != settings.get(k, x) and not is_among(k, UNIMPORTANT_KEYS)}
        count = f"{len(scores.items)} " * bool(scores.items)
        parts += [
            f"On {count}held-out items." if scores.held_out else f"**On {count}items that the model was trained on.**",
            markdown_table(["score", "value"], [[key, f"{x:.5g}"] for key, x in scores.metrics.items()]),
            "To repeat them, in a copy of this folder:",
            _command([*start, "evaluate", "--resume", ".", "--run", "../scored"], paths | differing),
        ]
    else:
        parts.append("These weights were not scored.")
    history = [f"{x['key']} was {_text(x['was'])} before step {x['from_step']}." for x in state.get("changes", [])]
    history += ["The recipe was edited; the script here is its last version."] * was_edited
    parts += [
        "## Training",
        "`spec.json` has every setting. To train it again, in a copy of this folder:",
        _command([*start, "--spec", "spec.json", "--run", "../trained"], paths),
        *(
            ["That leaves out what changed on the way:", "\n".join(f"- {markdown(x)}" for x in history)]
            if history
            else []
        ),
        f"Each `{PLACEHOLDER}` stands for where you keep those files. They are not part of this model." * bool(paths),
        "## Use",
        "`--resume`, as in `predict --resume FOLDER --input FILE`, `init_from` and `load_run` take this folder, or "
        "`hf://OWNER/NAME` once it is on the Hub. They read only JSON and safetensors. The script here is the "
        "model's recipe; nothing runs it unless you do, so read it first.",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _command(words: list[str], settings: dict[str, Any]) -> str:
    """An indented block, which nothing in it can end."""
    words = [*words, *(word for key, x in settings.items() for word in ("--set", f"{key}={_text(x)}"))]
    return "\n".join(f"    {line}" for line in shlex.join(words).splitlines())


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
