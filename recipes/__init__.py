"""Standalone training scripts, and the models, data and file formats that they use."""
