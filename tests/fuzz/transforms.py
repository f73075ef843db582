"""The transforms that random programs call, and other ways to compute the same results.

A program finds the names of `TRANSFORMS` among its globals. `comparison.py` runs it again with
`LOOPS` or `REVERSE` in their place, and expects the same values.
"""

import functools

import numpy as np

import unified_api as ua

# The sine as a custom op, with rules for both reverse and forward mode.
wave = ua.custom_op(
    np.sin, backward=lambda g, x: (g * ua.cos(x),), jvp=lambda ts, x: ts[0] * ua.cos(x), name="wave"
)


def _vmap_by_loop(f, in_axes):
    """Stand in for `vmap(f, (0, None))`, which is the only form that the programs use."""
    return lambda xs, shared: ua.stack([f(x, shared) for x in ua.unstack(xs)])


def _forward_derivative(f, x):
    """Return the derivative of a scalar function along the direction of all ones."""
    _, derivative = ua.jvp(f, [x], [ua.ones_like(x)])
    return derivative


def _reverse_derivative(f, x):
    """Return the same derivative as `_forward_derivative`, by summing the gradient."""
    y, pullback = ua.vjp(f, x)
    (gradient,) = pullback(ua.ones_like(y))
    return ua.astype(ua.sum(ua.real(gradient)), y.dtype)


TRANSFORMS = {
    "vmap": ua.vmap,
    "remat": ua.remat,
    "wave": wave,
    "slope": _forward_derivative,
    "jacobian": functools.partial(ua.jacobian, method="forward"),
    "hessian": ua.hessian,
}
LOOPS = {"vmap": _vmap_by_loop, "remat": lambda f: f}
REVERSE = {
    "slope": _reverse_derivative,
    "jacobian": functools.partial(ua.jacobian, method="reverse"),
    "hessian": functools.partial(ua.hessian, method="reverse"),
}
