"""Given a spec or a run of another recipe, a command stops with the one to use. Only that imports other recipes."""

import argparse
import shlex
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from itertools import pairwise
from pathlib import Path

from common.arguments import launch_words
from common.console import muted
from common.errors import UserError
from common.source import PACKAGE, ROOT
from common.spec import RunSpec
from common.spec_sources import find_source, read_source, recipe_of

SPECS = ROOT / PACKAGE / "specs"
"""It has a folder for each bundled recipe."""


def refuse_anothers_spec(args: argparse.Namespace, error: UserError) -> None:
    """For a command whose spec is refused with `error`."""
    if args.spec in _recipes() and args.spec != args.recipe:
        words = ["fast" if pair == ("--spec", args.spec) else pair[1] for pair in pairwise(["", *args.words])]
        words = ["--spec=fast" if word == f"--spec={args.spec}" else word for word in words]
        words += [] if args.run_was_named or not args.run.is_dir() else ["--run", str(args.run)]
        raise UserError(f"{args.spec} is a recipe, not a spec. Run: {command(args.spec, words)}")
    sources = {}
    for recipe in _recipes():
        with suppress(UserError):
            sources[recipe] = find_source(args, SPECS / recipe)
    takers = [recipe for recipe, _ in _takers(sources)]
    if len(takers) == 1 and takers != [args.recipe]:
        is_stored = sources[takers[0]].is_dir() or recipe_of(sources[takers[0]])
        problem = f"{sources[takers[0]]} is of" if is_stored else f"{error} That spec is one of"
        raise UserError(f"{problem} the recipe {takers[0]}. Run: {command(takers[0], args.words)}")


def refuse_anothers_run(args: argparse.Namespace, stored: Path, own_type: type[RunSpec]) -> None:
    """For a command that has a spec of its own, and a `stored` one with other keys: a copy may have dropped those."""
    for recipe, spec in _takers(dict.fromkeys(_recipes(), stored)):
        if {key.partition(".")[0] for key in spec.model_keys} - own_type.model_fields.keys():
            words = [args.command, "--run", str(args.run), *["--resume", args.resume] * bool(args.resume)]
            raise UserError(
                f"{stored} is of the recipe {recipe}. Name another --run, or go on with: {command(recipe, words)}"
            )


def refuse_anothers_model(checkpoint: Path) -> None:
    """For `load_run`."""
    for recipe, _ in _takers(dict.fromkeys(_recipes(), checkpoint)):
        raise UserError(f"{checkpoint} is of the recipe {recipe}. Open it with {PACKAGE}.{recipe}.load_run.")


def command(recipe: str, words: list[str]) -> str:
    return shlex.join([*launch_words(str(ROOT / PACKAGE / f"{recipe}.py")), *words])


def _recipes() -> list[str]:
    return sorted(folder.name for folder in SPECS.iterdir() if folder.is_dir())


def _takers(sources: dict[str, Path]) -> Iterator[tuple[str, RunSpec]]:
    """Each recipe that can read its source, with that spec. What a user's copy stored is left to that copy."""
    for recipe, source in sources.items():
        if recipe_of(source) in (None, *_recipes()):
            module = import_module(f"{PACKAGE}.{recipe}")
            try:
                with muted():
                    spec = read_source(module.Spec, source, [], getattr(module, "legacy", None))
            except UserError:
                continue
            yield recipe, spec
