"""The configs and checkpoints of HPLFlowNet and of DCA-SRSFE's baseline."""

from recipes.legacy.sceneflow.checkpoints import read_checkpoint, write_checkpoint
from recipes.legacy.sceneflow.specs import add_flags, read_spec, translate_flags

__all__ = ["add_flags", "read_checkpoint", "read_spec", "translate_flags", "write_checkpoint"]
