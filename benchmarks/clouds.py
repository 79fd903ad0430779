"""FS-SDF beside DeepSDF, given the same sparse clouds of held-out shapes.

python -m benchmarks.clouds DEEPSDF_RUN METASDF_RUN [--picture FILE]

Both runs must have been trained from raw meshes with the same splits. Each cloud goes the way that `predict` takes
with scan.method=original.
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

from benchmarks.pictures import picture_beside, render_mesh
from common.metrics import means
from common.report.pictures import BLUE
from recipes import deepsdf, metasdf
from recipes.data.shapes.contexts import read_context
from recipes.data.shapes.observations import observe
from recipes.data.shapes.prepared import Shape
from recipes.evaluation.surfaces import occupancy_scores
from recipes.models.geometry import Frame


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("deepsdf_run", type=Path)
    parser.add_argument("metasdf_run", type=Path)
    parser.add_argument("--picture", type=Path, help="for every third shape: truth, cloud, FS-SDF, DeepSDF")
    args = parser.parse_args()
    deep_spec, space = deepsdf.load_run(args.deepsdf_run)
    meta_spec, learner = metasdf.load_run(args.metasdf_run)

    scores = defaultdict(list)
    seconds = defaultdict(list)
    pictures = []
    for name in sorted(json.loads((args.metasdf_run / "results.json").read_bytes())["items"]):
        shape = Shape(name, args.metasdf_run / "prepared")
        meshes = {}
        solid = shape.solid()
        own = shape.frame() or Frame()
        cloud = shape.cloud()[: meta_spec.points]
        with tempfile.TemporaryDirectory() as folder:
            np.save(file := Path(folder, "cloud.npy"), own.restore(cloud))
            for method in ("FS-SDF", "DeepSDF"):
                began = time.perf_counter()
                if method == "FS-SDF":
                    context, frame = read_context(file, meta_spec, meta_spec.max_points, False)
                    mesh = metasdf.reconstruct(meta_spec, learner, context)
                else:
                    seen = observe(file, False, None, False)
                    code, pose, _ = deepsdf.fit(deep_spec, space, seen)
                    frame = seen.frame.then(Frame(pose[:3].double().numpy(), pose[3].exp().item()))
                    mesh = deepsdf.mesh_of(deep_spec, space, code, deep_spec.resolution)
                seconds[method].append(time.perf_counter() - began)
                mesh.vertices = own.normalize(frame.restore(mesh.vertices))
                meshes[method] = mesh
        for method, found in zip(meshes, occupancy_scores(shape, solid, list(meshes.values()), 0.01), strict=True):
            scores[method].append(found)
        pictures.append(
            np.hstack([picture_beside(solid, meshes["FS-SDF"], cloud), render_mesh(mesh.vertices, mesh.faces, BLUE)])
        )

    for method, items in scores.items():
        summary = "  ".join(f"{name} {value:.4g}" for name, value in means(items).items())
        print(f"{method:<8} {summary}  median seconds {median(seconds[method]):.2f}")
    if args.picture:
        Image.fromarray(np.vstack(pictures[::3])).save(args.picture, optimize=True)


if __name__ == "__main__":
    main()
