"""Generated shapes, scenes and streets."""
