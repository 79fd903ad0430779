"""Meshes, images, video and flow to files."""
