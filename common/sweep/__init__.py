"""`--sweep`: one command for each combination of some keys' values."""
