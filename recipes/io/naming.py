"""Names for results."""

from collections import Counter
from pathlib import PurePath


def short_names(names: list[str]) -> list[str]:
    """The last part of each path-like name, and as many of the parts before it as tell it from the others."""
    parts = [[part for part in PurePath(name).parts if part != PurePath(name).anchor] for name in names]
    lengths = [1] * len(names)
    while True:
        short = ["-".join(part[-length:]) for part, length in zip(parts, lengths, strict=True)]
        uses = Counter(name.casefold() for name in short)
        clashes = [k for k, name in enumerate(short) if uses[name.casefold()] > 1]
        if not any(lengths[k] < len(parts[k]) for k in clashes):
            return [f"{name}-{k + 1}" if uses[name.casefold()] > 1 else name for k, name in enumerate(short)]
        for k in clashes:
            lengths[k] += 1
