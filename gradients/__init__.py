"""Differentiation: the tape, its rules, the transforms built on it, and the checker."""
