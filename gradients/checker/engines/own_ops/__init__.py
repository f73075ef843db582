"""The engine for models that are written in this library's own ops, in any mode."""
