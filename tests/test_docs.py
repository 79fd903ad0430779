"""The pages under docs/ are followed as a reader would."""

import os
import re
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import trimesh
from PIL import Image

import common
from tests.helpers import ROOT, TINY, attempt, call, rows
from tests.recipes.drive_helpers import simulated, write_sweeps

README = (ROOT / "README.md").read_text()
PAGE = (ROOT / "docs" / "new-recipe.md").read_text()
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL)


def test_a_copy_gains_a_key_a_term_and_a_scheduler_and_continues_on_fewer_processes():
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    for kind, block in BLOCKS:
        if kind == "sh":
            done = subprocess.run(["sh", "-ec", block], env=environment, capture_output=True, text=True, timeout=300)
            assert done.returncode == 0, done.stdout + done.stderr
        elif kind == "diff":
            old, new = ("".join(x[1:] for x in block.splitlines(True) if x[0] != other) for other in "+-")
            source = Path("my_method.py").read_text()
            assert source.count(old) == 1
            Path("my_method.py").write_text(source.replace(old, new))
    assert re.search(
        r"(?s)step 10 on \w+, 2 processes.*Continuing from step 10.*Next: python my_method.py", done.stdout
    )
    assert trimesh.load_mesh("runs/my_method/demo/predictions/mesh.ply").euler_number == 0  # A torus.
    trained = [row for row in rows("runs/my_method/demo") if "loss" in row]
    assert [row["step"] for row in trained] == list(range(1, 1001))
    for row in trained:
        assert 0 < row["eikonal"] < row["loss"]
        assert row["lr"] == pytest.approx(3e-3 * 0.999 ** (row["step"] - 1))


@pytest.mark.parametrize("name", TINY)
def test_the_notebook_lines_give_what_predict_writes(name, tiny_spec, photos, streets):
    recipe, run = import_module(f"recipes.{name}"), f"runs/{name}/demo"
    longer = {"deepsdf": {"steps": 150, "decoder_lr": 2e-3}, "metasdf": {"steps": 40, "pretrain": 38, "lr": 3e-3}}
    call(recipe, *tiny_spec(recipe), "--run", run, **longer.get(name, {}))
    np.savetxt("cloud.xyz", 7 + 3 * trimesh.creation.icosphere(2).vertices)
    Path("cameras.json").write_text((photos / "transforms_test.json").read_text())
    pair = np.load(streets / "00000.npz")
    inputs = {
        "metasdf": ["cloud.xyz"],
        "nerf": ["cameras.json"],
        "splats": ["cameras.json"],
        "sceneflow": [streets / "00000.npz"],
    }
    attempt(recipe, "predict", "--run", run, "--output", "out", *["--input", *inputs[name]] if name in inputs else [])

    (lines,) = [block for kind, block in BLOCKS if kind == "python" and f"import {name}" in block]
    assert len([line for line in lines.splitlines() if line]) == 3
    exec(lines, seen := {"source": pair["pc1"], "target": pair["pc2"]})
    first = min(path for path in Path("out").iterdir() if path.suffix in (".ply", ".png", ".npy"))
    if name in ("nerf", "splats"):
        np.testing.assert_array_equal(next(iter(seen["renders"].values())).image, Image.open(first))
    elif name == "sceneflow":
        np.testing.assert_array_equal(seen["flow"], np.load(first))
    else:
        mesh, written = seen["mesh"], trimesh.load_mesh(first, process=False)
        np.testing.assert_array_equal(mesh.faces, written.faces)
        assert name == "deepsdf" or np.allclose(mesh.vertices, written.vertices)


def test_the_readme_installs_this_version_with_extras_that_exist():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    from_git, from_wheel = re.findall(r"pip install '(.*?)\[(.*?)\]", README)
    assert from_wheel[0] == f"neural_3d_recipes-{common.__version__}-py3-none-any.whl"
    assert from_git[1] == from_wheel[1] and {*from_git[1].split(",")} <= extras.keys()


@pytest.mark.slow
def test_the_readmes_commands_mesh_a_scan_and_follow_a_drive_in_any_folder():
    trimesh.PointCloud(trimesh.creation.icosphere(4, radius=3).vertices).export("scan.ply")
    write_sweeps([pair.source for pair in simulated(3)[0]], "DRIVE")
    for line in re.findall(r"(?m)^    python (-m .* --input .*)", README):
        subprocess.run([sys.executable, *line.split()], env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    mesh = trimesh.load_mesh("runs/deepsdf/single/predictions/scan.ply")
    assert mesh.volume == pytest.approx(36 * np.pi, rel=0.02)
    assert np.loadtxt("runs/sceneflow/label_free/predictions/poses.txt").shape == (3, 12)


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!https)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
                assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], page.name
