"""Twelve programs on which a compiler easily loses time, each beside a control.

Each function in `PAIRS` returns `(natural, control, arguments)`. `natural` is how a user would
write the program, and `control` does as much work in a way that is easy to compile. Both take
`unified_api` and then the arguments. The two should take about the same time.
"""

from functools import partial

import numpy as np

_uniform = np.random.default_rng(0).random


def ragged_carry(dtype=np.float64):
    """Update 1,001 elements in place, which is no multiple of a vector's width, beside 1,024."""

    def run(xp, t, n):
        carry, _ = xp.scan(lambda p, _: (p * t[:n] + 1, None), t[:n], length=1000)
        return carry[:1001]

    return partial(run, n=1001), partial(run, n=1024), (_uniform(1024).astype(dtype) / 2,)


def ragged_carry_float32():
    return ragged_carry(np.float32)


def masks_in_a_scan():
    """Index a loop's last carry, so that its gradient has a mask, beside a product with weights."""

    def gradient(xp, x, weights, pick):
        def loss(x):
            def step(y, _):
                for _ in range(4):
                    y = y + 0.001 * x * xp.roll(y, 1)
                return y, None

            y, _ = xp.scan(step, xp.ones_like(x), length=100)
            return pick(y, weights)

        return xp.grad(loss)(x)

    natural = partial(gradient, pick=lambda y, weights: y[-1])
    control = partial(gradient, pick=lambda y, weights: y @ weights)
    return natural, control, (_uniform(1000), np.eye(1000)[-1])


def shifts_are_stored():
    """Shift an array by `concat`, which must fuse into its user, beside no shift at all."""

    def run(xp, x, shift):
        def step(y, _):
            for _ in range(4):
                y = y + 0.001 * x * shift(xp, y)
            return y, None

        return xp.scan(step, x, length=100)[0]

    natural = partial(run, shift=lambda xp, y: xp.concat([xp.ones(1), y[:-1]]))
    control = partial(run, shift=lambda xp, y: y)
    return natural, control, (_uniform(10_000),)


_ORBIT_STEPS = 10_000


def _orbit(xp, k, loop):
    """Return the last squared position of an oscillator of stiffness `k`, solved by `loop`."""

    def step(state):
        x, v = state
        return x + 1e-3 * v, v - 1e-3 * k * x / xp.sqrt(1 + x * x)

    x, _ = loop(xp, step, (xp.asarray(1.0), xp.asarray(0.0)))
    return x**2


def _by_scan(xp, step, state):
    return xp.scan(lambda state, _: (step(state), None), state, length=_ORBIT_STEPS)[0]


def _by_while(xp, step, state):
    def body(counted):
        count, state = counted
        return count + 1, step(state)

    first = (xp.asarray(0), state)
    return xp.while_loop(lambda s: s[0] < _ORBIT_STEPS, body, first, max_steps=2 * _ORBIT_STEPS)[1]


def jacobian_runs_a_loop_twice():
    """Take a forward `jacobian` of a loop, which should run the loop once, beside a `jvp`."""

    def natural(xp, k):
        return xp.jacobian(lambda k: _orbit(xp, k, _by_scan), method="forward")(k)

    def control(xp, k):
        return xp.jvp(lambda k: _orbit(xp, k, _by_scan), (k,), (xp.ones_like(k),))[1]

    return natural, control, (np.float64(1),)


def reverse_while_loop():
    """Take the gradient of a `while_loop`, which should run forward once, beside a `scan`'s."""

    def gradient(xp, k, loop):
        return xp.grad(lambda k: _orbit(xp, k, loop))(k)

    return partial(gradient, loop=_by_while), partial(gradient, loop=_by_scan), (np.float64(1),)


def tiny_vectors_under_vmap():
    """Map the Jacobian of a function of 3-vectors, beside the same function of six scalars."""

    def natural(xp, a, b):
        def project(a, b):
            axis = a / xp.sqrt(xp.sum(a * a))
            c = b + xp.linalg.cross(axis, b) + axis * xp.sum(axis * b)
            return c[:2] / c[2]

        return xp.concat(xp.vmap(xp.jacobian(project, (0, 1), method="reverse"))(a, b), axis=2)

    def control(xp, a, b):
        def project(row, *scalars):
            a, b = scalars[:3], scalars[3:]
            length = xp.sqrt(sum(x * x for x in a))
            a = [x / length for x in a]
            dot = sum(x * y for x, y in zip(a, b))
            c = [b[i] + a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] + a[i] * dot for i in range(3)]
            return c[row] / c[2]

        columns = [x[:, i] for x in (a, b) for i in range(3)]
        gradients = [xp.grad(partial(project, row), tuple(range(6))) for row in range(2)]
        first, second = [xp.vmap(gradient)(*columns) for gradient in gradients]
        return xp.stack([*first, *second], axis=1).reshape(-1, 2, 6)

    return natural, control, (1 + _uniform((200_000, 3)), 1 + _uniform((200_000, 3)))


def concat_of_a_concat():
    """Join a joined array again, which should be written straight to its place, beside one join."""

    def control(xp, a, b):
        return xp.concat([2 * a, 3 * b], axis=1).reshape(-1)

    def natural(xp, a, b):
        return xp.concat([control(xp, a, b), b[0]])

    return natural, control, (_uniform((100_000, 11)), _uniform((100_000, 4)))


def dense_gradient_of_min():
    """Take the gradient of `min`, which is mostly zeros, beside indexing by `argmin`."""

    def natural(xp, x, centres):
        return xp.grad(lambda c: xp.sum(xp.min(x @ c.T, axis=1)))(centres)

    def control(xp, x, centres):
        return xp.grad(lambda c: xp.sum(x * c[xp.argmin(x @ c.T, axis=1)]))(centres)

    return natural, control, (_uniform((10_000, 8)) - 0.5, _uniform((1000, 8)) - 0.5)


def powers_by_arange():
    """Evaluate a polynomial by `t ** arange(m)`, beside Horner's rule."""

    def natural(xp, coefficients, t):
        return t[:, None] ** xp.arange(128) @ coefficients

    def control(xp, coefficients, t):
        horner = lambda y, c: (y * t + c, None)
        return xp.scan(horner, xp.zeros_like(t), coefficients, reverse=True)[0]

    return natural, control, (_uniform(128), np.linspace(-1, 1, 16_392))


def running_product():
    """Call `cumulative_prod`, beside a scan that multiplies the rows."""

    def natural(xp, x):
        return xp.cumulative_prod(x, axis=0)

    def control(xp, x):
        return xp.scan(lambda p, row: (p * row,) * 2, xp.ones(x.shape[1]), x)[1]

    return natural, control, (0.5 + _uniform((128, 16_392)),)


def stacked_products_with_a_long_sum():
    """Compute `a.mT @ b`, as a weight's gradient does, beside `a @ w`, which is as much work."""
    arguments = _uniform((50, 1000, 32)), _uniform((50, 1000, 32)), _uniform((50, 32, 32))
    return lambda xp, a, b, w: a.mT @ b, lambda xp, a, b, w: a @ w, arguments


_BUILDERS = (
    ragged_carry, ragged_carry_float32, masks_in_a_scan, shifts_are_stored,
    jacobian_runs_a_loop_twice, reverse_while_loop, tiny_vectors_under_vmap, concat_of_a_concat,
    dense_gradient_of_min, powers_by_arange, running_product, stacked_products_with_a_long_sum,
)  # fmt: skip
PAIRS = {build.__name__: build for build in _BUILDERS}
# In these pairs the control computes something else, so NumPy's traced mode checks each side.
UNEQUAL = ("shifts_are_stored", "concat_of_a_concat", "stacked_products_with_a_long_sum")
