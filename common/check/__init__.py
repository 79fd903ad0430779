"""`python -m common.check`: which promises an edited copy of a recipe keeps."""
