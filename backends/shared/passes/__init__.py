"""Passes over lowered programs, for any compiler to use. A pass changes at most the rounding."""
