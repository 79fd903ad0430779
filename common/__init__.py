"""What should never differ between recipes."""
