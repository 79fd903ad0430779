"""The originals' specs, flags and checkpoints, in and out, and our earlier ones. Nothing else knows those formats."""
