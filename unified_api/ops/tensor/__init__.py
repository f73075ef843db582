"""Tensors as Python objects: their methods, their devices, and conversion to and from them."""
