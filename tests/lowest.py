"""Prints a pin of the lowest version of each dependency that pyproject.toml allows, for `make test-lowest`."""

import re
import tomllib
from pathlib import Path

UNTESTED = {"test"}
"""The tools have no bounds."""

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [x for name, listed in project["optional-dependencies"].items() if name not in UNTESTED for x in listed]
for requirement in project["dependencies"] + extras:
    name, lowest = re.fullmatch(r"([\w-]+)(?:\[\w+\])?>=([\d.]+).*", requirement).groups()
    print(f"{name}=={lowest}")
