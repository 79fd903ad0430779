"""Pairs of point clouds and the flow between them."""
