"""Seven more models, of the kinds that scientists, statisticians and vision users write.

Each function in `WORKLOADS` returns `(model, params, data)`, and `model(xp, params, data)` is a
scalar loss, as in workloads.py. These models also need loops, solves and convolutions, which each
library spells in its own way, so `namespace` builds an `xp` that spells them alike.
"""

import types

import numpy as np

# Functions that all three libraries have under the same name.
_COMMON_NAMES = (
    "cos", "exp", "log", "max", "mean", "min", "roll", "sin", "sqrt", "stack", "sum", "swapaxes",
    "tanh",
)  # fmt: skip


def namespace(library):
    """Return the functions that the models use, from the module `unified_api`, `jax` or `torch`."""
    if library.__name__ == "torch":
        return _torch_namespace(library)
    if library.__name__ == "jax":
        return _jax_namespace(library)
    return _our_namespace(library)


def _namespace(module, **functions):
    """Return the common functions of a module, with `functions` added or put in their place."""
    common = {name: getattr(module, name) for name in _COMMON_NAMES}
    return types.SimpleNamespace(**common | functions)


def _our_namespace(ua):
    return _namespace(
        ua,
        scan=lambda step, carry, xs, length: ua.scan(step, carry, xs, length=length),
        logsumexp=ua.logsumexp,
        solve=ua.linalg.solve,
        relu=ua.nn.relu,
        sigmoid=ua.nn.sigmoid,
        conv2d=lambda x, w: ua.nn.conv2d(x, w, 1, "SAME"),
        max_pool=lambda x: ua.nn.max_pool(x, 2),
    )


def _jax_namespace(jax):
    lax = jax.lax
    window = (1, 2, 2, 1)
    layout = ("NHWC", "HWIO", "NHWC")
    return _namespace(
        jax.numpy,
        scan=lax.scan,
        logsumexp=jax.nn.logsumexp,
        solve=jax.numpy.linalg.solve,
        relu=jax.nn.relu,
        sigmoid=jax.nn.sigmoid,
        conv2d=lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, layout),
        max_pool=lambda x: lax.reduce_window(x, -np.inf, lax.max, window, window, "VALID"),
    )


def _torch_namespace(torch):
    functional = torch.nn.functional
    # Permuting makes a view, so images stay channels-last in memory.
    channels_first = (0, 3, 1, 2)
    channels_last = (0, 2, 3, 1)

    def scan(step, carry, xs, length):
        """Loop in Python, as PyTorch's users do."""
        ys = []
        for x in [None] * length if xs is None else xs:
            carry, y = step(carry, x)
            ys.append(y)
        return carry, torch.stack(ys)

    def conv2d(x, w):
        y = functional.conv2d(x.permute(channels_first), w.permute(3, 2, 0, 1), padding="same")
        return y.permute(channels_last)

    def max_pool(x):
        return functional.max_pool2d(x.permute(channels_first), 2).permute(channels_last)

    return _namespace(
        torch,
        max=torch.amax,
        min=torch.amin,
        scan=scan,
        logsumexp=torch.logsumexp,
        solve=torch.linalg.solve,
        relu=torch.relu,
        sigmoid=torch.sigmoid,
        conv2d=conv2d,
        max_pool=max_pool,
    )


def _normal(rng, *shape, scale=1.0, dtype=np.float64):
    return (rng.standard_normal(shape) * scale).astype(dtype)


def pendulum():
    """Build 2,000 Runge-Kutta steps on two numbers, which measure the overhead of a loop."""
    rng = np.random.default_rng(0)

    def model(xp, params, data):
        gravity, damping = params[0][0], params[0][1]
        h = 0.005

        def derivative(angle, speed):
            return speed, -gravity * xp.sin(angle) - damping * speed

        def step(state, observed):
            angle, speed = state
            a1, s1 = derivative(angle, speed)
            a2, s2 = derivative(angle + h / 2 * a1, speed + h / 2 * s1)
            a3, s3 = derivative(angle + h / 2 * a2, speed + h / 2 * s2)
            a4, s4 = derivative(angle + h * a3, speed + h * s3)
            angle = angle + h / 6 * (a1 + 2 * a2 + 2 * a3 + a4)
            speed = speed + h / 6 * (s1 + 2 * s2 + 2 * s3 + s4)
            return (angle, speed), (angle - observed) ** 2

        start = (params[1][0], params[1][1])
        _, squared_errors = xp.scan(step, start, data[0], None)
        return xp.mean(squared_errors)

    return model, [np.array([9.0, 0.1]), np.array([1.0, 0.0])], [_normal(rng, 2000, scale=0.1)]


def kalman():
    """Build a Kalman filter's likelihood: 1,000 steps of 4 by 4 products and 2 by 2 solves."""
    rng = np.random.default_rng(0)

    def model(xp, params, data):
        transition, observation = params
        ys, process_noise, sensor_noise = data

        def step(state, y):
            mean, cov = state
            mean = transition @ mean
            cov = transition @ cov @ transition.T + process_noise
            innovation = y - observation @ mean
            s = observation @ cov @ observation.T + sensor_noise  # the innovation's covariance
            gain = xp.solve(s, observation @ cov).T
            determinant = s[0, 0] * s[1, 1] - s[0, 1] * s[1, 0]
            cost = xp.log(determinant) + innovation @ xp.solve(s, innovation)
            return (mean + gain @ innovation, cov - gain @ s @ gain.T), cost

        _, costs = xp.scan(step, (process_noise[0], process_noise), ys, None)
        return xp.mean(costs)

    params = [0.8 * np.eye(4) + _normal(rng, 4, 4, scale=0.05), _normal(rng, 2, 4)]
    return model, params, [_normal(rng, 1000, 2), 0.1 * np.eye(4), 0.5 * np.eye(2)]


def lstm():
    """Build an LSTM, which is a scan of 200 steps with small matrix products."""
    rng = np.random.default_rng(0)
    n = 64

    def model(xp, params, data):
        u, w, b = params
        xs, zeros = data

        def step(state, x):
            h, c = state
            z = x @ u + h @ w + b
            remembered = xp.sigmoid(z[:, :n]) * c
            c = remembered + xp.sigmoid(z[:, n : 2 * n]) * xp.tanh(z[:, 2 * n : 3 * n])
            h = xp.sigmoid(z[:, 3 * n :]) * xp.tanh(c)
            return (h, c), h

        _, hs = xp.scan(step, (zeros, zeros), xs, None)
        return xp.mean(hs * hs)

    shapes = [(32, 4 * n), (n, 4 * n), (4 * n,)]
    params = [_normal(rng, *shape, scale=0.15, dtype=np.float32) for shape in shapes]
    data = [_normal(rng, 200, 16, 32, dtype=np.float32), np.zeros((16, n), np.float32)]
    return model, params, data


def hierarchical():
    """Build a logistic regression with group effects, which gathers and scatters 20,000 rows."""
    rng = np.random.default_rng(0)

    def model(xp, params, data):
        beta, effects, log_scale = params
        x, group, y = data
        z = x @ beta + effects[group] * xp.exp(log_scale[0])
        return xp.sum(xp.log(1 + xp.exp(z)) - y * z) + 0.5 * xp.sum(effects * effects)

    rows = 20_000
    data = [
        _normal(rng, rows, 8),
        rng.integers(300, size=rows),
        rng.integers(2, size=rows).astype(float),
    ]
    return model, [_normal(rng, 8, scale=0.3), _normal(rng, 300), np.zeros(1)], data


def nbody():
    """Build the energy of 400 particles, whose pairwise offsets a compiler need never store."""
    rng = np.random.default_rng(0)

    def model(xp, params, data):
        (positions,) = params
        (masses,) = data
        offsets = positions[:, None, :] - positions[None, :, :]
        distance = xp.sqrt(xp.sum(offsets * offsets, axis=-1) + 0.01)
        return -xp.sum(masses[:, None] * masses[None, :] / distance)

    return model, [_normal(rng, 400, 3)], [rng.uniform(0.5, 1, 400)]


def mixture():
    """Build a mixture of 25 diagonal Gaussians, over 5,000 points in 10 dimensions."""
    rng = np.random.default_rng(0)

    def model(xp, params, data):
        weights, means, log_scales = params
        z = (data[0][:, None, :] - means) * xp.exp(-log_scales)
        log_p = weights - xp.sum(log_scales, axis=-1) - 0.5 * xp.sum(z * z, axis=-1)
        return xp.mean(xp.logsumexp(log_p, -1)) - xp.logsumexp(weights, -1)

    params = [_normal(rng, 25), _normal(rng, 25, 10), _normal(rng, 25, 10, scale=0.1)]
    return model, params, [_normal(rng, 5000, 10)]


def cnn():
    """Build two convolutions with pooling, on 64 images of 28 by 28."""
    rng = np.random.default_rng(0)

    def model(xp, params, data):
        h, onehot = data
        for w, b in (params[0:2], params[2:4]):
            h = xp.max_pool(xp.relu(xp.conv2d(h, w) + b))
        logits = h.reshape((64, -1)) @ params[4]
        return xp.mean(xp.logsumexp(logits, -1) - xp.sum(logits * onehot, axis=-1))

    shapes = [(3, 3, 1, 16), (16,), (3, 3, 16, 32), (32,), (7 * 7 * 32, 10)]
    onehot = np.eye(10, dtype=np.float32)[rng.integers(10, size=64)]
    params = [_normal(rng, *s, scale=0.1, dtype=np.float32) for s in shapes]
    return model, params, [_normal(rng, 64, 28, 28, 1, dtype=np.float32), onehot]


WORKLOADS = {f.__name__: f for f in (pendulum, kalman, lstm, hierarchical, nbody, mixture, cnn)}
