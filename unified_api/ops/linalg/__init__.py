"""Linear algebra: linear systems, factorizations, least squares and norms."""
