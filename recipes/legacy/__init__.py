"""The originals' specs, flags and checkpoints, in and out. Nothing else knows those formats."""
