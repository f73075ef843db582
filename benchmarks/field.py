"""Seven more models, of the kinds that scientists, statisticians and vision users write.

They have the form of workloads.py, and `namespace` gives the `xp` that they need.
"""

import types

import numpy as np

_NAMES = ("cos", "exp", "log", "max", "mean", "min", "roll", "sin", "sqrt")
_NAMES += ("stack", "sum", "swapaxes", "tanh")


def namespace(library):
    """The functions that the models use, from `unified_api`, `jax` or `torch`."""
    if library.__name__ == "torch":
        return _torch_namespace(library)
    if library.__name__ == "jax":
        base, lax = library.numpy, library.lax
        window, layout = (1, 2, 2, 1), ("NHWC", "HWIO", "NHWC")
        own = {
            "scan": lax.scan,
            "logsumexp": library.nn.logsumexp,
            "conv2d": lambda x, w: lax.conv_general_dilated(
                x, w, (1, 1), "SAME", None, None, layout
            ),
            "max_pool": lambda x: lax.reduce_window(x, -np.inf, lax.max, window, window, "VALID"),
        }
    else:
        base = library
        own = {
            "scan": lambda step, carry, xs, length: library.scan(step, carry, xs, length=length),
            "logsumexp": library.logsumexp,
            "conv2d": lambda x, w: library.nn.conv2d(x, w, 1, "SAME"),
            "max_pool": lambda x: library.nn.max_pool(x, 2),
        }
    own |= {"solve": base.linalg.solve, "relu": library.nn.relu, "sigmoid": library.nn.sigmoid}
    return types.SimpleNamespace(**{name: getattr(base, name) for name in _NAMES}, **own)


def _torch_namespace(torch):
    """Its `scan` is a Python loop, as its users write it. Images stay channels-last in memory."""

    def scan(step, carry, xs, length):
        ys = []
        for x in [None] * length if xs is None else xs:
            carry, y = step(carry, x)
            ys.append(y)
        return carry, torch.stack(ys)

    layers, first, last = torch.nn.functional, (0, 3, 1, 2), (0, 2, 3, 1)
    own = {
        "scan": scan,
        "max": torch.amax,
        "min": torch.amin,
        "solve": torch.linalg.solve,
        "conv2d": lambda x, w: layers.conv2d(
            x.permute(first), w.permute(3, 2, 0, 1), padding="same"
        ).permute(last),
        "max_pool": lambda x: layers.max_pool2d(x.permute(first), 2).permute(last),
    }
    names = (*_NAMES, "logsumexp", "relu", "sigmoid")
    return types.SimpleNamespace(**{name: getattr(torch, name) for name in names} | own)


def _normal(rng, *shape, scale=1.0, dtype=np.float64):
    return (rng.standard_normal(shape) * scale).astype(dtype)


def pendulum():
    """2,000 Runge-Kutta steps on two numbers: the cost of a loop."""
    rng = np.random.default_rng(0)

    def model(xp, params, data):
        gravity, damping = params[0][0], params[0][1]
        h = 0.005

        def slope(angle, speed):
            return speed, -gravity * xp.sin(angle) - damping * speed

        def step(state, seen):
            a, s = state
            a1, s1 = slope(a, s)
            a2, s2 = slope(a + h / 2 * a1, s + h / 2 * s1)
            a3, s3 = slope(a + h / 2 * a2, s + h / 2 * s2)
            a4, s4 = slope(a + h * a3, s + h * s3)
            a, s = a + h / 6 * (a1 + 2 * a2 + 2 * a3 + a4), s + h / 6 * (s1 + 2 * s2 + 2 * s3 + s4)
            return (a, s), (a - seen) ** 2

        return xp.mean(xp.scan(step, (params[1][0], params[1][1]), data[0], None)[1])

    return model, [np.array([9.0, 0.1]), np.array([1.0, 0.0])], [_normal(rng, 2000, scale=0.1)]


def kalman():
    """A filter's likelihood over 1,000 steps: a loop of 4 by 4 products and a 2 by 2 solve."""
    rng = np.random.default_rng(0)

    def model(xp, params, data):
        move, look = params
        ys, process_noise, sensor_noise = data

        def step(state, y):
            mean, cov = state
            mean, cov = move @ mean, move @ cov @ move.T + process_noise
            surprise, spread = y - look @ mean, look @ cov @ look.T + sensor_noise
            gain = xp.solve(spread, look @ cov).T
            size = spread[0, 0] * spread[1, 1] - spread[0, 1] * spread[1, 0]
            cost = xp.log(size) + surprise @ xp.solve(spread, surprise)
            return (mean + gain @ surprise, cov - gain @ spread @ gain.T), cost

        return xp.mean(xp.scan(step, (process_noise[0], process_noise), ys, None)[1])

    params = [0.8 * np.eye(4) + _normal(rng, 4, 4, scale=0.05), _normal(rng, 2, 4)]
    return model, params, [_normal(rng, 1000, 2), 0.1 * np.eye(4), 0.5 * np.eye(2)]


def lstm():
    """A scan of 200 steps with small matrix products."""
    rng = np.random.default_rng(0)
    n = 64

    def model(xp, params, data):
        u, w, b = params

        def step(state, x):
            h, c = state
            z = x @ u + h @ w + b
            c = xp.sigmoid(z[:, :n]) * c + xp.sigmoid(z[:, n : 2 * n]) * xp.tanh(
                z[:, 2 * n : 3 * n]
            )
            h = xp.sigmoid(z[:, 3 * n :]) * xp.tanh(c)
            return (h, c), h

        hs = xp.scan(step, (data[1], data[1]), data[0], None)[1]
        return xp.mean(hs * hs)

    f32 = {"dtype": np.float32}
    params = [_normal(rng, *s, scale=0.15, **f32) for s in [(32, 4 * n), (n, 4 * n), (4 * n,)]]
    return model, params, [_normal(rng, 200, 16, 32, **f32), np.zeros((16, n), np.float32)]


def hierarchical():
    """A logistic regression with group effects over 20,000 rows: gathers and their scatters."""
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
    """The energy of 400 particles: a broadcast that need never be stored."""
    rng = np.random.default_rng(0)

    def model(xp, params, data):
        apart = params[0][:, None, :] - params[0][None, :, :]
        distance = xp.sqrt(xp.sum(apart * apart, axis=-1) + 0.01)
        return -xp.sum(data[0][:, None] * data[0][None, :] / distance)

    return model, [_normal(rng, 400, 3)], [rng.uniform(0.5, 1, 400)]


def mixture():
    """A Gaussian mixture with diagonal covariances: 5,000 points, 25 components, 10 dimensions."""
    rng = np.random.default_rng(0)

    def model(xp, params, data):
        weights, means, log_scales = params
        z = (data[0][:, None, :] - means) * xp.exp(-log_scales)
        log_p = weights - xp.sum(log_scales, axis=-1) - 0.5 * xp.sum(z * z, axis=-1)
        return xp.mean(xp.logsumexp(log_p, -1)) - xp.logsumexp(weights, -1)

    return (
        model,
        [_normal(rng, 25), _normal(rng, 25, 10), _normal(rng, 25, 10, scale=0.1)],
        [_normal(rng, 5000, 10)],
    )


def cnn():
    """Two convolutions with pooling on 64 images of 28 by 28."""
    rng = np.random.default_rng(0)

    def model(xp, params, data):
        h = data[0]
        for w, b in (params[0:2], params[2:4]):
            h = xp.max_pool(xp.relu(xp.conv2d(h, w) + b))
        logits = h.reshape((64, -1)) @ params[4]
        return xp.mean(xp.logsumexp(logits, -1) - xp.sum(logits * data[1], axis=-1))

    shapes = [(3, 3, 1, 16), (16,), (3, 3, 16, 32), (32,), (7 * 7 * 32, 10)]
    onehot = np.eye(10, dtype=np.float32)[rng.integers(10, size=64)]
    params = [_normal(rng, *s, scale=0.1, dtype=np.float32) for s in shapes]
    return model, params, [_normal(rng, 64, 28, 28, 1, dtype=np.float32), onehot]


WORKLOADS = {f.__name__: f for f in (pendulum, kalman, lstm, hierarchical, nbody, mixture, cnn)}
