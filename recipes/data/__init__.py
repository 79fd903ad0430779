"""File formats to tensors, and generated demo data."""
