"""pycolmap for tests. It may be missing, and must not be imported beside torch."""

import importlib.util
import json
import subprocess
import sys

import pytest


def require_colmap():
    if importlib.util.find_spec("pycolmap") is None:
        pytest.skip("pycolmap is not installed")


def with_pycolmap(expression, **values):
    """The value of an expression, from a process of its own. It can use `pycolmap`, `np` and the JSON `values`."""
    require_colmap()
    program = "import json, sys, numpy as np, pycolmap\nglobals().update(json.load(sys.stdin))\n"
    program += f"print(json.dumps({expression}))"
    done = subprocess.run([sys.executable, "-c", program], input=json.dumps(values), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
