"""Passes over lowered programs, for any compiler to use. None changes a value or an error."""
