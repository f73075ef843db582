"""The transforms that random programs call, and slower ways to the same results."""

import functools

import numpy as np

import unified_api as ua

wave = ua.custom_op(
    np.sin, backward=lambda g, x: (g * ua.cos(x),), jvp=lambda ts, x: ts[0] * ua.cos(x), name="wave"
)


def _loop(f, in_axes):
    return lambda xs, shared: ua.stack([f(x, shared) for x in ua.unstack(xs)])


TRANSFORMS = {
    "vmap": ua.vmap,
    "remat": ua.remat,
    "wave": wave,
    "slope": lambda f, x: ua.jvp(f, [x], [ua.ones_like(x)])[1],
    "jacobian": functools.partial(ua.jacobian, method="forward"),
    "hessian": ua.hessian,
}
LOOPS = {"vmap": _loop, "remat": lambda f: f}
REVERSE = {
    "slope": lambda f, x: _slope(*ua.vjp(f, x)),
    "jacobian": functools.partial(ua.jacobian, method="reverse"),
    "hessian": functools.partial(ua.hessian, method="reverse"),
}


def _slope(y, pullback):
    return ua.astype(ua.sum(ua.real(pullback(ua.ones_like(y))[0])), y.dtype)
