"""What should never differ between recipes."""

__version__ = "0.3.0"
