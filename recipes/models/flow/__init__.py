"""Scene flow: a network that learns it, and a solver that needs no labels. Up is +y, and lengths are metres."""
