"""Seeded random programs, and a comparison of the modes on them. See `python -m tests.fuzz -h`."""
