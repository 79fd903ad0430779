"""Data is prepared once for a sweep, and each run gets hard links to it. So a run stays whole when it is moved.

Nothing is changed in place: a run that needs other files replaces its own links. The `.sweep/data-*` folders can be
deleted once the sweep is over.
"""

import os
import shutil
from pathlib import Path

from common import draws
from common.files import atomic_folder
from common.ownership import RECORDS
from common.run import MADE_ONCE, adopt
from common.spec import RunSpec
from common.sweep.plan import BOOKS

SHARED = ("prepared", "generated-*")


def data_folder(sweep_folder: Path, recipe: str, spec: RunSpec) -> Path:
    """The same for all specs that agree in the keys which say what the data is."""
    settings = spec.model_dump(mode="json")
    chosen = {
        key: x for key, x in settings.items() if key in ("data", "align") or key.startswith(("prepared_", "generated_"))
    }
    return sweep_folder / BOOKS / f"data-{draws.key(recipe, repr(chosen)):x}"


def lend(source: Path, run_folder: Path) -> None:
    """What a recipe has `made_once` may depend on any key, and so is left to each run."""
    for folder in (path for pattern in SHARED for path in source.glob(pattern) if path.is_dir()):
        if not ((source / RECORDS / MADE_ONCE / folder.name).exists() or (run_folder / folder.name).exists()):
            adopt(run_folder, keeps_books=True)
            with atomic_folder(run_folder / folder.name) as partial:
                hidden = shutil.ignore_patterns(".*")
                shutil.copytree(folder, partial, ignore=hidden, copy_function=_link, dirs_exist_ok=True)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # FAT and some network file systems have no hard links.
        shutil.copy2(source, target)
