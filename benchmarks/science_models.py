"""Ten scientific models, which need complex numbers, stencils, indexed updates or short calls.

Each function in `MODELS` returns `(model, arguments)`, and `model(xp, *arguments)` is what is
timed. `xp` is `unified_api`, or JAX in float64 under the same names.
"""

import numpy as np

# The Hamiltonian of a four-level system is `_DRIFT + u * _DRIVE`, for a pulse of strength `u`.
_LADDER = np.diag(np.sqrt([1.0, 2, 3]), 1)
_DRIFT = np.diag([0, 1, 1.9, 2.7])
_DRIVE = _LADDER + _LADDER.T
_GROUND_STATE = np.eye(4)[0] + 0j


def _uniform(*shape):
    return np.random.default_rng(0).uniform(size=shape)


def _gradient(loss):
    """Return the model that is the gradient of `loss(xp, first, *rest)` in `first`."""

    def model(xp, first, *rest):
        return xp.grad(lambda first: loss(xp, first, *rest))(first)

    return model


def schrodinger():
    """Build a driven four-level system, solved by 1,000 Runge-Kutta steps."""
    h = 0.02

    def loss(xp, pulse):
        def step(psi, u):
            def derivative(psi):
                return -1j * ((_DRIFT + u * _DRIVE) @ psi)

            k1 = derivative(psi)
            k2 = derivative(psi + h / 2 * k1)
            k3 = derivative(psi + h / 2 * k2)
            return psi + h / 6 * (k1 + 2 * k2 + 2 * k3 + derivative(psi + h * k3)), None

        psi, _ = xp.scan(step, xp.asarray(_GROUND_STATE), pulse)
        return xp.abs(psi[1]) ** 2

    return _gradient(loss), (_uniform(1000),)


def pulse_by_expm():
    """Build the same system, advanced by 100 matrix exponentials."""

    def loss(xp, pulse):
        def step(psi, u):
            return xp.linalg.expm(-0.1j * (_DRIFT + u * _DRIVE)) @ psi, None

        psi, _ = xp.scan(step, xp.asarray(_GROUND_STATE), pulse)
        return xp.abs(psi[1]) ** 2

    return _gradient(loss), (_uniform(100),)


def spectral():
    """Build 500 steps of the Kuramoto-Sivashinsky equation on 128 points, in Fourier space."""
    k = np.fft.rfftfreq(128, 22 / 128) * 2 * np.pi
    decay = np.exp(0.05 * (k**2 - k**4))

    def loss(xp, u):
        def step(v, _):
            return decay * (v - 0.025j * k * xp.fft.rfft(xp.fft.irfft(v, n=128) ** 2)), None

        v, _ = xp.scan(step, xp.fft.rfft(u), length=500)
        return xp.mean(xp.fft.irfft(v, n=128) ** 2)

    return _gradient(loss), (_uniform(128),)


def wave():
    """Build the gradient of a 128 by 128 wave simulation in its speeds."""

    def loss(xp, speed, source):
        def step(state, push):
            u, before = state
            around = sum(xp.roll(u, shift, axis=axis) for shift in (1, -1) for axis in (0, 1))
            after = (2 * u - before + speed * (around - 4 * u)).at[5, 64].add(push)
            return (after, u), after[100, 4::8]

        _, recorded = xp.scan(step, (speed * 0, speed * 0), source)
        return xp.sum(recorded**2)

    return _gradient(loss), (np.full((128, 128), 0.2), np.sin(np.arange(400) * 0.1))


def gaussian_process():
    """Build fifty steps of descent on the marginal likelihood of 40 points."""

    def loss(xp, p, x, y):
        k = xp.exp(p[0] - ((x[:, None] - x) / xp.exp(p[1])) ** 2) + 0.1 * xp.eye(40)
        misfit = y @ xp.linalg.solve(k, y) / 2
        return misfit + xp.sum(xp.log(xp.linalg.diagonal(xp.linalg.cholesky(k))))

    def model(xp, p, x, y):
        def step(p, _):
            return p - 1e-3 * _gradient(loss)(xp, p, x, y), None

        return xp.scan(step, p, length=50)[0]

    return model, (np.zeros(2), np.linspace(0, 9, 40), _uniform(40))


def recurrence(length=10_000):
    """Build an array that is filled in place, each entry from earlier entries."""

    def loss(xp, a):
        def step(c, i):
            return c.at[i + 2].set(xp.sin(c[i + 1]) * a[i] + 0.1 * c[i]), None

        filled, _ = xp.scan(step, xp.ones(length + 2), xp.arange(length))
        return xp.sum(filled)

    return _gradient(loss), (_uniform(length),)


def gauss_seidel():
    """Build three nested loops that update one entry at a time."""

    def loss(xp, u):
        def sweep(u, _):
            def row(u, i):
                def entry(u, j):
                    around = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]
                    return u.at[i, j].set(xp.tanh(around) / 4), None

                return xp.scan(entry, u, xp.arange(1, 47))[0], None

            return xp.scan(row, u, xp.arange(1, 47))[0], None

        return xp.sum(xp.scan(sweep, u, length=5)[0])

    return _gradient(loss), (_uniform(48, 48),)


def column_updates():
    """Build a table that is filled column by column."""

    def model(xp, table, x):
        def step(table, i):
            return table.at[:, i + 1].set(xp.tanh(table[:, i] + x[i])), None

        return xp.scan(step, table, xp.arange(3999))[0]

    return model, (_uniform(32, 4000), _uniform(4000))


def uneven_loops():
    """Build 4,000 mapped loops, of which four take far more steps than the others."""

    def model(xp, rates):
        def total_of_decay(rate):
            def step(state):
                amount, total = state
                return amount * (1 - rate), total + amount

            return xp.while_loop(lambda state: state[0] > 1e-3, step, (rate * 0 + 1, rate * 0))[1]

        return xp.vmap(total_of_decay)(rates)

    return model, (np.where(np.arange(4000) % 1000, 0.2 + _uniform(4000) / 2, 1e-3),)


def tiny_call():
    """Build the gradient of Rosenbrock's function, which SciPy would call a million times."""

    def loss(xp, x):
        return xp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    return _gradient(loss), (_uniform(6),)


_BUILDERS = (
    schrodinger, pulse_by_expm, spectral, wave, gaussian_process, recurrence, gauss_seidel,
    column_updates, uneven_loops, tiny_call,
)  # fmt: skip
MODELS = {build.__name__: build for build in _BUILDERS}
