"""Families of small random programs, each aimed at one part of the native backend.

Each module has a function `generate(seed)`, which returns a `Program`. `writer.py` holds what the
families share.
"""
