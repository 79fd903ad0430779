"""A shared model's `README.md`: what it is, its scores, and the commands that repeat them."""

import json
import shlex
from difflib import SequenceMatcher
from typing import Any

import yaml

from common.hub.anonymous import PLACEHOLDER
from common.markup import markdown, markdown_table
from common.scoring import UNIMPORTANT_KEYS, Scores
from common.spec import flatten, is_among


def model_card(name: str, state: dict[str, Any], scores: Scores | None) -> str:
    """`state` is that of the shared model."""
    recipe = state["shared"]["recipe"]
    settings = flatten(state["spec"])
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
    if scores and (scoring := state["shared"]["scoring"]):
        scored = flatten(scoring["spec"])
        differing = {k: x for k, x in scored.items() if x != settings.get(k, x) and not is_among(k, UNIMPORTANT_KEYS)}
        count = f"{len(scores.items)} " * bool(scores.items)
        parts += [
            f"On {count}held-out items."
            if scores.held_out
            else f"**On {count}items that are not known to be held out.**",
            "**Some of this model's results failed their own check.**" * bool(scores.failed),
            markdown_table(["score", "value"], [[key, f"{x:.5g}"] for key, x in scores.metrics.items()]),
            "To repeat them, in a copy of this folder:",
            _command([*start, "evaluate", "--resume", ".", "--run", "../scored"], paths | differing),
        ]
    else:
        parts.append("These weights were not scored.")
    history = [f"{x['key']} was {_text(x['was'])} before step {x['from_step']}." for x in state.get("changes", [])]
    history += ["The recipe was edited; the script here is its last version."] * state["shared"].get(
        "was_edited", False
    )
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


def with_edits(card: str, before: str, edited: str) -> str:
    """`edited` is what the user has made of the card `before`. Lines that they left alone become those of `card`."""
    new, old, lines = (text.splitlines() for text in (card, before, edited))
    blocks = SequenceMatcher(None, old, lines, autojunk=False).get_matching_blocks()
    places = {block.a + k: block.b + k for block in blocks for k in range(block.size)}
    replacements = [[line] for line in lines]
    for kind, first, end, new_first, new_end in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        untouched = [places[k] for k in range(first, end) if k in places]
        if kind == "insert" and first - 1 in places:
            replacements[places[first - 1]] += new[new_first:new_end]
        elif kind != "equal" and untouched:
            for place in untouched:
                replacements[place] = []
            replacements[untouched[0]] = new[new_first:new_end]
    return "".join(f"{line}\n" for replacement in replacements for line in replacement)


def _command(words: list[str], settings: dict[str, Any]) -> str:
    """An indented block, which nothing in it can end."""
    words = [*words, *(word for key, x in settings.items() for word in ("--set", f"{key}={_text(x)}"))]
    return "\n".join(f"    {line}" for line in shlex.join(words).splitlines())


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
