"""The optimizers of `ua.optim`.

`algorithms.py` has the update rules, and `base.py` the step that applies them. The other files
serve that step: they keep the parameter groups and the variables, match each variable with its
gradient, and clip the gradients.
"""
