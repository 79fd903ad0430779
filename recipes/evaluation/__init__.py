"""Predictions and ground truth in, scores and figures out."""
