"""Reading and updating parts of a tensor, by NumPy's rules for `x[key]`."""
