"""Meshes from scans as users bring them, beside screened Poisson after an outlier filter.

    python -m benchmarks.scans [--run RUN] [--scans FOLDER] [--picture FILE]

RUN is a run of deepsdf or metasdf; by default, deepsdf's demo is trained. Its held-out meshes are scanned, unless
FOLDER has <case>/<name>.npy with true/<case>/<name>.ply. An error is the exact distance from points of each surface to
the other's triangles, as the mean of both ways, in percent of the true shape's longest side.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

import common.threads  # noqa: F401  Before torch.

# isort: split
import igl
import numpy as np
from PIL import Image
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation
from trimesh import Trimesh

from benchmarks.pictures import render_mesh, render_points
from common.report.pictures import BLUE, BONE
from recipes import deepsdf, metasdf
from recipes.commands import codes, few_shot
from recipes.data.shapes.prepared import Shape
from recipes.evaluation.fits import Fit, distances_to
from recipes.io.meshes import read_mesh
from recipes.io.ply import write_ply
from recipes.models.geometry import Frame, sample_surface

CASES = ("sparse", "one_view", "dense", "outliers", "noisy", "turned", "half")


def scan_of(mesh: Trimesh, case: str, random: np.random.Generator) -> tuple[np.ndarray, Trimesh]:
    """The points of a scan, and the surface that they lie on."""
    size = mesh.extents.max()
    turn = Rotation.from_quat(random.normal(size=4)).as_matrix()
    points = sample_surface(mesh.vertices, mesh.faces, {"sparse": 300, "turned": 1000}.get(case, 10_000), random).points
    if case == "turned":
        return points @ turn, Trimesh(mesh.vertices @ turn, mesh.faces, process=False)
    if case == "one_view":
        triangles = (np.array(mesh.vertices), np.array(mesh.faces))
        tree = igl.AABB()
        tree.init(*triangles)
        hits = tree.intersect_ray_first(*triangles, points + 1e-4 * size * turn[0], np.tile(turn[0], (len(points), 1)))
        points = points[hits[0] < 0][:3000]
    elif case == "half":
        points = points[np.sort(np.argsort(points @ turn[0])[: len(points) // 2])]
    elif case == "outliers":
        points = np.vstack([points, mesh.centroid + 3 * size * turn[0]])
    elif case == "noisy":
        outliers = mesh.centroid + 3 * size * (random.random((len(points) // 100, 3)) - 0.5)
        points = np.vstack([random.normal(points, 0.004 * size), outliers])
    return points, mesh


def write_scans(run: Path, folder: Path) -> None:
    random = np.random.default_rng(0)
    for name in sorted(json.loads((run / "results.json").read_bytes())["items"]):
        shape = Shape(name, run / "prepared")
        stem = name.rpartition("/")[2]
        solid = shape.solid()
        frame = shape.frame()
        assert solid and frame, f"{run} was not trained from meshes"
        for case in CASES:
            points, truth = scan_of(Trimesh(frame.restore(solid.vertices), solid.boundary), case, random)
            write_ply(folder / "true" / case / f"{stem}.ply", truth.vertices, truth.faces)
            (folder / case).mkdir(exist_ok=True)
            np.save(folder / case / f"{stem}.npy", points)


def poisson(points: np.ndarray) -> Trimesh:
    """PyMeshLab's, at depth 8, with normals from 16 neighbours: the largest piece."""
    import pymeshlab

    gaps = cKDTree(points).query(points, 17)[0][:, 1:].mean(axis=1)
    meshes = pymeshlab.MeshSet()
    meshes.add_mesh(pymeshlab.Mesh(points[gaps < 3 * np.median(gaps)]))
    meshes.compute_normal_for_point_clouds(k=16)
    meshes.generate_surface_reconstruction_screened_poisson(depth=8)
    whole = Trimesh(meshes.current_mesh().vertex_matrix(), meshes.current_mesh().face_matrix())
    return max(whole.split(only_watertight=False, repair=False), key=lambda piece: piece.area)


def error(mesh: Trimesh, truth: Trimesh, count: int = 20_000) -> float:
    random = np.random.default_rng(0)
    pairs = (mesh, truth), (truth, mesh)
    means = [distances_to(b, sample_surface(a.vertices, a.faces, count, random).points).mean() for a, b in pairs]
    return float(100 * np.mean(means) / truth.extents.max())


def method_of(run: Path) -> Callable[[Path], tuple[Trimesh, Fit]]:
    """What `predict` does with a file, once the model is loaded."""
    if json.loads((run / "spec.json").read_bytes())["provenance"]["recipe"] == "metasdf":
        settings, learner = metasdf.load_run(run)
        return lambda path: few_shot.fit(settings, learner, metasdf.reconstruct, few_shot.read_input(settings, path))
    spec, model = deepsdf.load_run(run)
    prior = codes.prior_of(model)
    return lambda path: codes.reconstruct(spec, model, deepsdf.fit, prior, codes.read_input(spec, path))


def compare(run: Path, folder: Path, cases: Sequence[str], picture: Path | None) -> None:
    ours = method_of(run)
    has_poisson = find_spec("pymeshlab") is not None
    columns = []
    print("| Scan | Ours: mean, median, worst | Seconds | Warnings | Poisson: mean, median, worst | Seconds |")
    print("|---|---|---|---|---|---|", flush=True)
    for case in cases:
        own = []
        theirs = []
        warnings = 0
        files = sorted((folder / case).glob("*.npy"))
        for path in files:
            truth = read_mesh(folder / "true" / case / f"{path.stem}.ply")
            began = time.perf_counter()
            mesh, fit = ours(path)
            seconds = time.perf_counter() - began
            meshes = [mesh]
            mesh.vertices = fit.frame.restore(mesh.vertices)
            warnings = warnings + bool(fit.doubts)
            own.append((error(mesh, truth), seconds))
            if has_poisson:
                began = time.perf_counter()
                meshes.append(poisson(np.load(path)))
                seconds = time.perf_counter() - began
                theirs.append((error(meshes[1], truth), seconds))
            if path == files[len(files) // 2]:
                frame = Frame.around(truth.vertices)
                drawn = [render_mesh(frame.normalize(x.vertices), x.faces, BLUE) for x in meshes]
                points = frame.normalize(np.load(path))
                dots = render_points(points[np.linalg.norm(points, axis=1) < 1.2][:4000])
                columns.append(
                    np.vstack([dots, *drawn, render_mesh(frame.normalize(truth.vertices), truth.faces, BONE)])
                )
        print(f"| `{case}` | {_cells(own)} | {warnings} of {len(own)} | {_cells(theirs)} |", flush=True)
    if picture:
        Image.fromarray(np.hstack(columns)).quantize(128).save(picture, optimize=True)


def _cells(rows: list[tuple[float, float]]) -> str:
    if not rows:
        return "needs pymeshlab | "
    errors, seconds = np.array(rows).T
    return f"{errors.mean():.3f}, {np.median(errors):.3f}, {errors.max():.3f} | {seconds.mean():.1f}"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--run", type=Path)
    parser.add_argument("--scans", type=Path, metavar="FOLDER")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--picture", type=Path, help="for one shape: scan, ours, Poisson and the truth")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        run = args.run or Path(scratch, "run")
        folder = args.scans or Path(scratch, "scans")
        if not args.run:
            deepsdf.main(["--spec", "demo", "--run", str(run)])
        if not args.scans:
            write_scans(run, folder)
        compare(run, folder, args.cases, args.picture)


if __name__ == "__main__":
    main()
