"""Passes from program to program, which leave the scheduler only float32 and float64 arithmetic.

`complex_splitting.py` replaces complex values by their parts, with the formulas of
`complex_functions.py`. `half_precision.py` makes each op on float16 or bfloat16 compute in float32.
"""
