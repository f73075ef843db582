"""Reading and updating parts of a tensor, by NumPy's rules for `x[key]`.

`subscripts.py` works out what a key selects. `reads.py` and `updates.py` turn that selection into
the ops of `declarations.py`, and `fast_paths.py` skips the general rules for the commonest keys.
"""
