"""Commands other than `train` that are long, and the same whatever the method. Unlike the rest, they know the `Run`."""
