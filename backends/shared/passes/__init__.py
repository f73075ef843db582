"""Passes over lowered programs, for any compiler to use. They change at most the rounding."""
