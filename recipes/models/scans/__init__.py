"""From a scanned cloud to a surface: its pose, its place in a shape space, its normals and its detail."""
