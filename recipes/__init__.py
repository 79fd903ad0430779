"""Standalone training scripts, and the models, data and file formats that they use."""

from pathlib import Path

SPECS = Path(__file__).with_name("specs")
"""The bundled specs, in a folder for each recipe."""
