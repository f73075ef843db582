"""The ops that hold other code: branches, loops, fixed points, and users' kernels and gradients.

`control.py`, `fixed_point.py`, `custom_op.py` and `custom_gradient.py` have the public functions.
The other files declare the ops that stand for them in a graph, and trace functions into those ops.
"""
