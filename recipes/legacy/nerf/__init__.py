"""The configs, flags and checkpoints of nerf-pytorch and FoV-NeRF."""

from recipes.legacy.nerf.checkpoints import read_checkpoint, write_checkpoint
from recipes.legacy.nerf.flags import add_flags, translate_flags
from recipes.legacy.nerf.specs import read_spec

__all__ = ["add_flags", "read_checkpoint", "read_spec", "translate_flags", "write_checkpoint"]
