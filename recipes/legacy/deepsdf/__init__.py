"""The flags, `specs.json` and experiment folders of DeepSDF and Deep3DComp."""

from recipes.legacy.deepsdf.experiments import open_experiment, read_checkpoint, write_experiment
from recipes.legacy.deepsdf.flags import add_flags, translate_flags
from recipes.legacy.deepsdf.specs import read_spec

__all__ = ["add_flags", "open_experiment", "read_checkpoint", "read_spec", "translate_flags", "write_experiment"]
