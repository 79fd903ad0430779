"""`python -m common.compare`: from many runs to a table."""
