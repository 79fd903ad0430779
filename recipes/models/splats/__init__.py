"""Gaussian splats (Kerbl et al. 2023): the model, how it grows, and its rasterisers."""
