"""From `--sweep KEY=A,B` to combinations, the names of their folders, and the share of a task in a Slurm array."""

import hashlib
import json
import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

from common.errors import UserError

MAX_COMBINATIONS = 1000
MAX_VALUE_LENGTH = 40
MAX_NAME_LENGTH = 200
BOOKS = ".sweep"
"""In a sweep's folder: the order of its runs, and the data that they share."""

Combination = dict[str, str]
"""Each swept key's value, as it was typed."""


def combinations(sweeps: Sequence[str]) -> list[Combination]:
    """The last key changes fastest."""
    values: dict[str, list[str]] = {}
    for sweep in sweeps:
        key, equals, text = (part.strip() for part in sweep.partition("="))
        if not (key and equals):
            raise UserError(f"--sweep {sweep}: expected KEY=A,B,…, such as seed=0,1,2.")
        if key in values:
            raise UserError(f"--sweep has {key} twice. Give all its values in one.")
        values[key] = _split(key, text)
    if (count := math.prod(map(len, values.values()))) > MAX_COMBINATIONS:
        raise UserError(f"--sweep gives {count:,} runs, over the limit of {MAX_COMBINATIONS:,}. Give fewer values.")
    return [dict(zip(values, chosen, strict=True)) for chosen in product(*values.values())]


def _split(key: str, text: str) -> list[str]:
    values = [""]
    depth = 0
    for sign in text:
        if (depth := depth + (sign in "[{") - (sign in "]}")) < 0:
            break
        if sign == "," and depth == 0:
            values.append("")
        else:
            values[-1] += sign
    if depth:
        raise UserError(f"--sweep {key}={text}: its brackets do not match. Write lists as [1,2],[3,4].")
    if not all(values := [value.strip() for value in values]):
        raise UserError(f"--sweep {key}={text}: a value is empty. Write null for none.")
    return values


def folder_name(combination: Combination) -> str:
    """Such as `seed=0,decoder.dims=256_256`. What no folder's name can hold is told apart by a digest."""
    name = ",".join(f"{_plain(key)}={_plain(value)}" for key, value in combination.items())
    return name if len(name) <= MAX_NAME_LENGTH else f"{name[: MAX_NAME_LENGTH - 9]}-{_digest(name)}"


def _plain(text: str) -> str:
    if re.fullmatch(r"\[[\d.e+-]+(, ?[\d.e+-]+)*\]", text):
        text = re.sub(", ?", "_", text[1:-1])
    plain = re.sub(r"[^A-Za-z0-9._+-]+", "_", text)[-MAX_VALUE_LENGTH:]
    return text if plain == text and not text.endswith(".") else f"{plain.strip('_.')}-{_digest(text)}"


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]


def folders(parent: Path, chosen: Sequence[Combination]) -> list[Path]:
    """A run is found again when the same keys are given in another order."""
    existing = {frozenset(path.name.split(",")): path for path in sorted(parent.glob("*=*"))}
    return [existing.get(frozenset(name.split(",")), parent / name) for name in map(folder_name, chosen)]


def order_of(parent: Path) -> list[str]:
    """The names of a sweep's runs, as its command line had them."""
    with suppress(OSError, ValueError, TypeError):
        return list(map(str, json.loads((parent / BOOKS / "order.json").read_bytes())))
    return []


def array_share() -> slice:
    """Which of the combinations are this task's: all of them, outside a Slurm array."""
    names = ("ID", "COUNT", "MIN", "MAX", "STEP")
    given = {name: x for name in names if (x := os.environ.get(f"SLURM_ARRAY_TASK_{name}"))}
    if "ID" not in given:
        return slice(None)
    if "COUNT" in given and all(x.isdecimal() for x in given.values()):
        count = int(given["COUNT"])
        first = int(given.get("MIN", 0))
        step = max(1, int(given.get("STEP", 1)))
        tasks = range(first, first + count * step, step)
        if int(given["ID"]) in tasks and int(given.get("MAX", tasks[-1])) == tasks[-1]:
            return slice(tasks.index(int(given["ID"])), None, count)
    found = " ".join(f"{name}={x}" for name, x in given.items())
    raise UserError(f"--sweep cannot tell this task's place in its Slurm array ({found}). Use a range: --array=0-5.")
