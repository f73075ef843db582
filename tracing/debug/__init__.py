"""The tools that look inside a run.

`effects.py` and `numerics.py` have the functions of `ua.debug`. The other files serve the library's
own checks, such as `ua.testing` and the gradient checker: they compare results, watch every op, and
run a model without changing its state.
"""
