"""Meshes of open scans by `single`, beside screened Poisson that is trimmed by density.

    python -m benchmarks.open_scans [SCAN ...] [--ribs POINTS]

A tenth of each scan's distinct points is left out. `error` is their mean distance from the mesh, each capped at 2, in
percent of the scan's size. `invented` is the share of the mesh that is over 2 % of that size from every point. Only
Poisson is told where the sensor stood. Our time is the whole command's, and Poisson's that of its calls.

The ribs are 0.4 high and 4 apart, on a sphere of radius 100. Their score is the share of their height that is left.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from scipy.spatial import cKDTree
from trimesh import Trimesh
from trimesh.sample import sample_surface

from recipes.evaluation.fits import distances_to
from recipes.io.clouds import read_geometry
from recipes.io.meshes import read_mesh
from recipes.io.records import Cloud

RADIUS = 100
RIB_HEIGHT = 0.4
RIB_PERIOD = 4
FAR = 0.02


def ours(points: np.ndarray) -> tuple[Trimesh, float]:
    """The mesh, and processor seconds."""
    with tempfile.TemporaryDirectory() as folder:
        np.save(scan := Path(folder, "scan.npy"), points)
        command = [sys.executable, "-m", "recipes.deepsdf", "predict", "--spec=single", f"--run={folder}/run"]
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([*command, f"--input={scan}", f"--output={folder}/out"], check=True, stdout=subprocess.DEVNULL)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return read_mesh(Path(folder, "out/scan.ply")), sum(after[:2]) - sum(before[:2])


def poisson(points: np.ndarray, sensor: np.ndarray, depth: int, trim: bool = True) -> tuple[Trimesh, float]:
    """PyMeshLab's. It is cut where its density is less than at all but a hundredth of the points."""
    import pymeshlab

    middle = points.mean(axis=0)
    meshes = pymeshlab.MeshSet()
    began = time.process_time()
    meshes.add_mesh(pymeshlab.Mesh(points - middle))
    meshes.compute_normal_for_point_clouds(k=16, flipflag=True, viewpos=sensor - middle)
    meshes.generate_surface_reconstruction_screened_poisson(depth=depth)
    seconds = time.process_time() - began
    found = meshes.current_mesh()
    mesh = Trimesh(found.vertex_matrix() + middle, found.face_matrix(), process=False)
    density = found.vertex_scalar_array()
    if trim:
        least = np.quantile(density[cKDTree(mesh.vertices).query(points)[1]], 0.01)
        mesh.update_faces((density >= least)[mesh.faces].any(axis=1))
    return mesh, seconds


def error_and_invented(mesh: Trimesh, given: np.ndarray, left_out: np.ndarray) -> tuple[float, float]:
    size = np.ptp(np.percentile(given, [1, 99], axis=0), axis=0).max()
    gaps = cKDTree(np.vstack([given, left_out])).query(sample_surface(mesh, 50_000, seed=0)[0])[0]
    return 100 * np.minimum(distances_to(mesh, left_out) / size, FAR).mean(), (gaps > FAR * size).mean()


def ribs_at(directions: np.ndarray) -> np.ndarray:
    return RIB_HEIGHT / 2 * np.sin(2 * np.pi * RADIUS * np.arcsin(directions[:, 2]) / RIB_PERIOD)


def ribbed_sphere(count: int) -> np.ndarray:
    directions = np.random.default_rng(0).normal(size=(count, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return directions * (RADIUS + ribs_at(directions))[:, None]


def share_of_ribs(mesh: Trimesh) -> float:
    places = sample_surface(mesh, 200_000, seed=0)[0]
    radii = np.linalg.norm(places, axis=1)
    return float(np.polyfit(ribs_at(places / radii[:, None]), radii, 1)[0])


def row_of_scan(path: Path, has_poisson: bool) -> str:
    cloud = read_geometry(path)
    assert isinstance(cloud, Cloud), f"{path} is a mesh"
    points = np.random.default_rng(0).permutation(np.unique(cloud.points, axis=0))
    left_out, given = np.split(points, [len(points) // 10])
    found = [ours(given)]
    size = np.ptp(points, axis=0).max()
    if has_poisson:
        is_near = cloud.sensors is not None and np.linalg.norm(cloud.sensors[0] - points[0]) < 100 * size
        above = points.mean(axis=0) + np.array([0, 0, 100 * size])
        found.append(poisson(given, cloud.sensors[0] if cloud.sensors is not None and is_near else above, 9))
    scores = [(*error_and_invented(mesh, given, left_out), seconds) for mesh, seconds in found]
    return f"| `{path.stem}` | {len(given):,} | " + " | ".join(f"{e:.3f}, {i:.1%}, {s:.0f} s" for e, i, s in scores)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scans", nargs="*", type=Path, metavar="SCAN")
    parser.add_argument("--ribs", type=int, default=2_000_000, metavar="POINTS", help="0 leaves them out")
    args = parser.parse_args(argv)
    has_poisson = find_spec("pymeshlab") is not None
    print("| Scan | Points | Ours: error, invented, time | Poisson |\n|---|---|---|---|", flush=True)
    for path in args.scans:
        print(row_of_scan(path, has_poisson), "|", flush=True)
    if args.ribs:
        found = [ours(points := ribbed_sphere(args.ribs))]
        found += [poisson(points, np.zeros(3), 9, trim=False)] if has_poisson else []
        cells = (f"{share_of_ribs(mesh):.0%} left, {seconds:.0f} s" for mesh, seconds in found)
        print(f"| ribs | {args.ribs:,} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
