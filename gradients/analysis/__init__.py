"""Decides where a derivative needs protection from `0 * inf`, which is NaN.

The chain rule multiplies a cotangent by a partial derivative. If the first is 0 and the second is
infinite, the product is NaN even where the true derivative is 0. There are two remedies:

- A *mask* is for an entry that a selection left out. In `where(x > 0, sqrt(x), 0)` the cotangent of
  `sqrt` carries the mask `x > 0`, so it stays 0 at `x = 0`. See `Masked` in `cotangents.py`.
- A *guard* is for an infinite constant. In `tanh(inf * s)` the guarded rule of the product tests
  for a cotangent of 0 beside an infinite factor, and gives 0.

Both cost time, so a backward pass first works out where they can matter. `traits.py` has what each
rule declares about its op, `infinities.py` finds where guards are needed, and `liveness.py` finds
where masks are needed and hands both results to the rules.

`repeats.py` spares the rules of gathers and scatters their tests for repeated indices.
"""
