"""Passes from program to program, which run before the scheduler.

`complex_splitting.py` replaces complex values by their parts, with the formulas of
`complex_functions.py`. `half_precision.py` makes each op on float16 or bfloat16 compute in float32.
So the scheduler sees only float32 and float64 arithmetic. `packing/` turns code that was written
scalar by scalar into ops on vectors.
"""
