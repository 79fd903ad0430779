"""Paths and settings in, training items out."""
