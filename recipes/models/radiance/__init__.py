"""Radiance fields. Each is called with rays and gives a `Rendering`."""
