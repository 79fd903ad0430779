"""Standalone training scripts, and the models, data and file formats that they use."""

import sys
from pathlib import Path

from common.aliases import OldPaths

SPECS = Path(__file__).with_name("specs")
"""The bundled specs, in a folder for each recipe."""

_OF_SHAPES = ("contexts", "ifnet", "observations", "prepared", "sdf_samples", "solids", "tasks", "toy_shapes")
sys.meta_path.insert(
    0,
    OldPaths(
        moved={
            **{f"recipes.data.{name}": f"recipes.data.shapes.{name}" for name in _OF_SHAPES},
            "recipes.data.outputs": "recipes.compat.outputs",
            "recipes.data.truth": "recipes.evaluation.surfaces",
            "recipes.data.verdicts": "recipes.compat.verdicts",
            "recipes.data.photos.fusion": "recipes.outputs.fusion",
            "recipes.data.photos.renders": "recipes.outputs.images",
            "recipes.data.photos.scores": "recipes.evaluation.images",
            "recipes.data.sweeps.scores": "recipes.evaluation.flow",
        },
        lost_names={
            **{f"recipes.{name}": (f"recipes.compat.{name}",) for name in ("deepsdf", "metasdf", "nerf", "sceneflow")},
            "recipes.data.shapes": ("recipes.compat.shapes", "recipes.data.shapes.collection"),
            "recipes.data.shapes.tasks": ("recipes.compat.shapes",),
            "recipes.data.photos.bounds": ("recipes.compat.photos",),
            "recipes.data.photos.captures": ("recipes.compat.photos",),
            "recipes.data.photos.flight": ("recipes.outputs.video",),
            "recipes.models.flow.label_free": ("recipes.compat.label_free",),
            "recipes.data.tables": ("recipes.data.cells",),
            "recipes.data.sweeps.finding": ("recipes.compat.sweeps",),
            "recipes.data.sweeps.sequences": ("recipes.compat.sweeps",),
            "recipes.outputs.images": ("recipes.compat.photos",),
        },
    ),
)
