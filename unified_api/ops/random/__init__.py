"""Random numbers.

`generator.py` has the public `Generator`, which holds the only state. `distributions.py` turns that
state into draws, with the random bits of `philox.py` and the quantile functions of `quantiles.py`.
"""
