"""Meshing, which only some recipes need and which has moved to them."""

from recipes.models.meshing import *  # noqa: F403
