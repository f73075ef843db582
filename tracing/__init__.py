"""Graphs: building, optimizing, caching and calling them, and the ops that hold them."""
