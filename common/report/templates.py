"""The pages' Jinja templates, in which every value is escaped."""

import base64
import hashlib
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jinja2 import Environment


def render(template: str, /, **values: Any) -> str:
    """`template` is a path in `common`. It also gets our `script`, which is the only one that may run."""
    return _environment().get_template(template).render(values)


@cache
def _environment() -> "Environment":
    import jinja2

    script = "".join(Path(__file__).with_name(x).read_text(encoding="utf-8") for x in ("turntable.js", "player.js"))
    loader = jinja2.FileSystemLoader(Path(__file__).parents[1])
    environment = jinja2.Environment(loader=loader, autoescape=True, auto_reload=False)
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals |= {"script": script, "script_hash": script_hash}
    return environment
