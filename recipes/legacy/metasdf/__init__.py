"""The flags and checkpoints of FS-SDF, and the checkpoints of IF-Net and MetaSDF."""

from recipes.legacy.metasdf.checkpoints import read_checkpoint, write_checkpoint
from recipes.legacy.metasdf.flags import add_flags, translate_flags
from recipes.legacy.metasdf.specs import read_spec

__all__ = ["add_flags", "read_checkpoint", "read_spec", "translate_flags", "write_checkpoint"]
