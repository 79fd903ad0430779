"""Meshes and clouds as signed distances to learn from."""
