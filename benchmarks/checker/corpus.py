"""Hard cases for a gradient checker: functions with a right backward, and wrong versions of it.

Every case is plain NumPy, so that each checker can be given the same code. A backward, or VJP,
takes the cotangent `g` and then the function's arguments. The cases are model-labelled.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np
from scipy import special


@dataclasses.dataclass(frozen=True)
class Case:
    """A function, a backward for it, and the point at which to check them."""

    kind: str  # the family of cases that it belongs to
    name: str
    truth: str  # "right", "wrong", or "latent": right at `args`, but wrong at a special input
    f: Callable[..., Any]
    vjp: Callable[..., Any]
    args: tuple[Any, ...]
    options: dict[str, Any]  # for `gradient_report`

    @property
    def size(self) -> int:
        """The number of entries in all the arguments."""
        return sum(np.size(argument) for argument in self.args)


def twins(kind, name, f, args, right, wrong=(), latent=(), **options) -> Iterator[Case]:
    """Yield a case with the `right` backward, and then a case for each mistaken backward.

    `wrong` and `latent` map the name of a mistake to the backward that makes it.
    """
    args = args if isinstance(args, tuple) else (args,)
    yield Case(kind, name, "right", f, right, args, options)
    for truth, mistakes in ("wrong", wrong), ("latent", latent):
        for mistake, vjp in dict(mistakes).items():
            yield Case(kind, f"{name}: {mistake}", truth, f, vjp, args, options)


def times(vjp, factor):
    """Return the backward with its whole gradient multiplied by a factor."""
    return lambda g, *args: vjp(g, *args) * factor


def normal(*shape, seed=0):
    """Return normal numbers, which are always the same for one shape and seed."""
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def positive(*shape, seed=0):
    """Return numbers from 0.5 to 2, which are always the same for one shape and seed."""
    return np.random.default_rng([seed, *shape]).uniform(0.5, 2, size=shape)


def sin_vjp(g, x):
    return g * np.cos(x)


def tanh_vjp(g, x):
    return g * (1 - np.tanh(x) ** 2)


def softmax_vjp(g, x):
    y = special.softmax(x, axis=-1)
    return y * (g - (g * y).sum(axis=-1, keepdims=True))


def layer_norm(x, eps=1e-5):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)


def layer_norm_vjp(g, x, eps=1e-5):
    y = layer_norm(x, eps)
    centred = g - g.mean(-1, keepdims=True) - y * (g * y).mean(-1, keepdims=True)
    return centred / np.sqrt(x.var(-1, keepdims=True) + eps)


def scatter_add(g, x, index):
    """Return the right gradients of `x[index]`."""
    gradient = np.zeros_like(x)
    np.add.at(gradient, index, g)
    return gradient, None


def scatter_set(g, x, index):
    """Return gradients of `x[index]` that wrongly count a repeated index once."""
    gradient = np.zeros_like(x)
    gradient[index] += g
    return gradient, None


def spoiled(vjp, index, factor):
    """Return the backward with one entry of its gradient multiplied by a factor."""

    def backward(g, x):
        gradient = vjp(g, x)
        gradient[index] *= factor
        return gradient

    return backward


def formulas():
    """Yield mistakes in the formula of a derivative."""
    case = functools.partial(twins, "formula")
    x, square = normal(5), normal(3, 3)
    yield from case(
        "sin",
        np.sin,
        x,
        sin_vjp,
        {
            "sign": times(sin_vjp, -1),
            "factor 2": times(sin_vjp, 2),
            "off by 1e-4": times(sin_vjp, 1 + 1e-4),
            "off by 1e-7": times(sin_vjp, 1 + 1e-7),
            "missing": lambda g, x: None,
        },
    )
    yield from case(
        "matmul",
        np.matmul,
        (square, normal(3, 3, seed=1)),
        lambda g, a, b: (g @ b.T, a.T @ g),
        {
            "no transpose": lambda g, a, b: (g @ b, a @ g),
            "transposed": lambda g, a, b: (b @ g.T, a.T @ g),
            "swapped": lambda g, a, b: (a.T @ g, g @ b.T),
        },
    )
    yield from case(
        "row sum",
        lambda x: x.sum(1),
        normal(3, 5),
        lambda g, x: np.repeat(g[:, None], 5, 1),
        {"mean": lambda g, x: np.repeat(g[:, None], 5, 1) / 5},
    )
    yield from case(
        "gather", lambda x, i: x[i], (x, np.array([0, 2, 2, 4])), scatter_add, {"set": scatter_set}
    )
    yield from case(
        "smoothing",
        lambda x: np.convolve(np.pad(x, 1, "edge"), [1, 2, 1], "valid"),
        normal(9),
        lambda g, x: np.convolve(np.pad(g, 1, "edge"), [1, 2, 1], "valid"),
        {"boundary": lambda g, x: np.convolve(g, [1, 2, 1], "same")},
    )
    yield from case(
        "layer norm",
        layer_norm,
        normal(2, 6),
        layer_norm_vjp,
        {"other epsilon": functools.partial(layer_norm_vjp, eps=1e-6)},
    )
    yield from case(
        "gelu",
        lambda x: x * special.ndtr(x),
        x,
        lambda g, x: g * (special.ndtr(x) + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi)),
        {"short constant": lambda g, x: g * (special.ndtr(x) + x * np.exp(-x * x / 2) * 0.39894)},
    )
    yield from case(
        "solve",
        np.linalg.solve,
        (square + 3 * np.eye(3), normal(3)),
        lambda g, a, b: (
            -np.outer(np.linalg.solve(a.T, g), np.linalg.solve(a, b)),
            np.linalg.solve(a.T, g),
        ),
        {"matrix missing": lambda g, a, b: (None, np.linalg.solve(a.T, g))},
    )


def cotangents():
    """Yield mistakes in the use of the cotangent, which a cotangent of all ones would hide."""
    case = functools.partial(twins, "cotangent")
    x = normal(3, 4)
    yield from case(
        "softmax",
        lambda x: special.softmax(x, axis=-1),
        x,
        softmax_vjp,
        {"zero": lambda g, x: 0 * x, "halved": times(softmax_vjp, 0.5)},
    )
    yield from case(
        "exp",
        np.exp,
        x,
        lambda g, x: g * np.exp(x),
        {
            "ignored": lambda g, x: np.exp(x),
            "absolute": lambda g, x: np.abs(g) * np.exp(x),
            "clipped at 100": lambda g, x: np.clip(g, -100, 100) * np.exp(x),
            "read in memory order": lambda g, x: g.ravel("K").reshape(x.shape) * np.exp(x),
        },
    )
    yield from case(
        "roll",
        lambda x: np.roll(x, 1),
        normal(6),
        lambda g, x: np.roll(g, -1),
        {"rolled the same way": lambda g, x: np.roll(g, 1)},
    )
    yield from case(
        "two outputs",
        lambda x: (np.sin(x), 1e-6 * x**2),
        normal(4),
        lambda g, x: g[0] * np.cos(x) + 2e-6 * g[1] * x,
        {"second ignored": lambda g, x: g[0] * np.cos(x)},
    )


def contracts():
    """Yield backwards that overwrite their arguments, or return a wrong shape or precision."""
    case = functools.partial(twins, "contract")

    def square_in_place(x):
        x *= x
        return x

    yield from case(
        "square",
        np.square,
        normal(2, 3),
        lambda g, x: 2 * g * x,
        {
            "overwrites the cotangent": lambda g, x: np.multiply(g, 2 * x, out=g),
            "overwrites the input": lambda g, x: np.multiply(x, 2 * g, out=x),
            "half precision": lambda g, x: (2 * g * x).astype(np.float16),
        },
    )
    yield from case(
        "bias",
        np.add,
        (normal(3, 4), normal(1, 4)),
        lambda g, x, b: (g, g.sum(0, keepdims=True)),
        {"not reduced": lambda g, x, b: (g, g), "squeezed": lambda g, x, b: (g, g.sum(0))},
    )
    yield from case(
        "in place", square_in_place, normal(4), lambda g, x: 2 * g * x, {"x": lambda g, x: g * x}
    )
    yield from case(
        "empty",
        np.sum,
        np.zeros((0, 3)),
        lambda g, x: np.zeros_like(x),
        {"shape": lambda g, x: np.zeros(3)},
    )


def low_precision():
    """Yield functions that compute wholly or partly in less than float64."""
    case = functools.partial(twins, "low precision")
    x = normal(6)
    for dtype, error in (np.float32, 1e-3), (np.float16, 0.1), (ml_dtypes.bfloat16, 0.3):
        wrong = {f"off by {error}": lambda g, x, error=error: (1 + error) * tanh_vjp(g, x)}
        yield from case(f"tanh in {np.dtype(dtype)}", np.tanh, x.astype(dtype), tanh_vjp, wrong)
    yield from case(
        "kernel for float32 only",
        lambda x: np.sin(x.astype(np.float32)),
        x.astype(np.float32),
        sin_vjp,
        {"off by 1e-3": times(sin_vjp, 1.001)},
    )
    yield from case(
        "float32 inside float64",
        lambda x: np.sin(x.astype(np.float32)).astype(float),
        x,
        sin_vjp,
        {"off by 1e-3": times(sin_vjp, 1.001), "detached": times(sin_vjp, 0)},
    )
    yield from case(
        "bfloat16 inside float64",
        lambda x: x.astype(ml_dtypes.bfloat16).astype(float),
        x,
        lambda g, x: g,
        {"halved": lambda g, x: g / 2},
    )
    yield from case(
        "one term in float32",
        lambda x: x**2 + np.sin(x.astype(np.float32)),
        x,
        lambda g, x: g * (2 * x + np.cos(x)),
        {"term dropped": lambda g, x: 2 * g * x},
    )
    yield from case(
        "saturated float32",
        np.tanh,
        np.float32([0.5, 6, 9, 12]),
        tanh_vjp,
        {"1 - y": lambda g, x: g * (1 - np.tanh(x))},
    )
    yield from case(
        "float32 loss",
        lambda x: np.mean(x**2) + 100,
        normal(300).astype(np.float32),
        lambda g, x: 2 * g * x / x.size,
        {"n - 1": lambda g, x: 2 * g * x / (x.size - 1)},
    )


def scales():
    """Yield inputs and outputs of extreme magnitudes, which no fixed step size suits."""
    case = functools.partial(twins, "scale")
    for name, f, x, vjp in [
        ("log at 1e-8", np.log, 1e-8 * positive(4), lambda g, x: g / x),
        ("sin at 1e9", np.sin, 1e9 * positive(4), sin_vjp),
        ("cube at 1e9", lambda x: x**3, 1e9 * positive(4), lambda g, x: 3 * g * x**2),
        ("exp at 1e-12", np.exp, 1e-12 * normal(4), lambda g, x: g * np.exp(x)),
        ("exp at -50", np.exp, normal(4) - 50, lambda g, x: g * np.exp(x)),
        ("tiny output", lambda x: 1e-12 * np.sin(x), normal(4), times(sin_vjp, 1e-12)),
        ("large offset", lambda x: 1e9 + np.sin(x), normal(4), sin_vjp),
        ("cancellation", lambda x: (x + 1e8) - 1e8, normal(4), lambda g, x: g),
        ("fast wave", lambda x: np.sin(1e5 * x), normal(4), lambda g, x: 1e5 * sin_vjp(g, 1e5 * x)),
    ]:
        yield from case(name, f, x, vjp, {"off by 1%": times(vjp, 1.01)})
    yield from case(
        "mixed magnitudes",
        np.exp,
        np.array([-30.0, 0, 30]),
        lambda g, x: g * np.exp(x),
        {"smallest entry": spoiled(lambda g, x: g * np.exp(x), 0, 2)},
    )
    yield from case(
        "small leaf",
        lambda a, b: np.sum(1e3 * a**2) + 1e-4 * np.sin(b).sum(),
        (normal(200), normal(2)),
        lambda g, a, b: (2e3 * g * a, 1e-4 * g * np.cos(b)),
        {"small leaf halved": lambda g, a, b: (2e3 * g * a, 5e-5 * g * np.cos(b))},
    )
    yield from case(
        "ripple",
        lambda x: x + 1e-6 * np.sin(1e6 * x),
        normal(4),
        lambda g, x: g * (1 + np.cos(1e6 * x)),
        {"ripple ignored": lambda g, x: g},
    )


def solvers():
    """Yield functions whose values have an error far above rounding, as a solver's do."""

    def cube_root(a, tolerance=1e-9):
        low, high = np.zeros_like(a), np.full_like(a, 2048)
        while (high - low).max() > tolerance:
            middle = (low + high) / 2
            low, high = np.where(middle**3 < a, (middle, high), (low, middle))
        return low

    def noise(x):
        """Return random numbers that are a function of the bits of `x`."""
        return np.random.default_rng(x.view(np.uint64)).normal(size=x.shape)

    vjp = lambda g, a: g / (3 * np.cbrt(a) ** 2)
    wrong = {"off by 1e-3": times(vjp, 1.001)}
    yield from twins(
        "solver", "bisection", cube_root, positive(3), vjp, wrong, constraints="positive"
    )
    rough = functools.partial(cube_root, tolerance=1e-5)
    a = 1e9 * positive(3)
    yield from twins("solver", "bisection at 1e9", rough, a, vjp, wrong, constraints="positive")
    noisy = lambda a: np.cbrt(a) + 1e-9 * noise(a)
    yield from twins("solver", "noise of 1e-9", noisy, positive(3), vjp, wrong)


def kinks():
    """Yield points at or near a kink or a jump, where a central difference misleads."""
    case = functools.partial(twins, "kink")
    relu = lambda x: np.maximum(x, 0)
    at_zero = lambda derivative: lambda g, x: g * np.where(x == 0, derivative, x > 0)
    yield from case("relu at 0", relu, np.array([-1.0, 0, 2]), at_zero(0), {"slope 2": at_zero(2)})
    yield from case("relu at 0, slope 1", relu, np.array([0.0, 1]), at_zero(1))
    yield from case(
        "abs near 0",
        np.abs,
        np.array([1e-9, -1e-7, 1]),
        lambda g, x: g * np.sign(x),
        {"dead zone": lambda g, x: g * np.sign(x) * (np.abs(x) > 1e-6)},
    )
    yield from case(
        "clip near its bound",
        lambda x: np.clip(x, -1, 1),
        np.array([1 - 1e-7, 1 + 1e-7, 0.3]),
        lambda g, x: g * (np.abs(x) < 1),
        {"no mask": lambda g, x: g},
    )
    yield from case(
        "max of a tie",
        np.max,
        np.array([2.0, 2, 1]),
        lambda g, x: g * (x == x.max()) / (x == x.max()).sum(),
        {"not shared": lambda g, x: g * (x == x.max())},
    )
    yield from case(
        "maximum of equals",
        np.maximum,
        (np.array([1.0, 2]), np.array([1.0, 3])),
        lambda g, a, b: (g * (a >= b), g * (a < b)),
        {"both win": lambda g, a, b: (g * (a >= b), g * (a <= b))},
    )
    yield from case(
        "median of a tie",
        np.median,
        np.ones(3),
        lambda g, x: g * np.eye(3)[np.argsort(x)[1]],
        {"zero": lambda g, x: 0 * x},
    )
    yield from case(
        "cube at 0",
        lambda x: x**3,
        np.zeros(2),
        lambda g, x: 3 * g * x**2,
        {"1e-3": lambda g, x: g / 1e3},
    )
    yield from case(
        "round",
        np.round,
        np.array([0.3, 1.4, -2.2]),
        lambda g, x: 0 * g,
        {"through": lambda g, x: g},
    )
    yield from case(
        "near a jump",
        lambda x: np.where(x > 1, x**2, -x),
        np.array([1 + 1e-7, 1 - 1e-7]),
        lambda g, x: g * np.where(x > 1, 2 * x, -1),
        {"one branch": lambda g, x: 2 * g * x},
    )


def domains():
    """Yield points at or near the edge of a function's domain."""
    case = functools.partial(twins, "domain")

    def strict_power(x):
        if (x < 0).any():
            raise ValueError("negative input")
        return x**2 + x

    def cholesky_logdet(a):
        return 2 * np.log(np.diag(np.linalg.cholesky(a))).sum()

    for name, f, x, vjp in [
        ("arccos near 1", np.arccos, 1 - 1e-9 * positive(3), lambda g, x: -g / np.sqrt(1 - x * x)),
        ("raises below 0", strict_power, np.array([0.0, 1]), lambda g, x: g * (2 * x + 1)),
        ("x ** 1.5 at 0", lambda x: x**1.5, np.array([0.0, 2]), lambda g, x: 1.5 * g * x**0.5),
    ]:
        yield from case(name, f, x, vjp, {"off by 1%": times(vjp, 1.01)})
    vjp = lambda g, a: g * np.linalg.inv(a)
    matrix = normal(3, 3) @ normal(3, 3).T + np.eye(3)
    wrong = {"lower triangle only": lambda g, a: np.tril(vjp(g, a))}
    yield from case("log det", cholesky_logdet, matrix, vjp, wrong, constraints="symmetric")


def complex_values():
    """Yield complex functions, with mistakes of conjugation."""
    case = functools.partial(twins, "complex")
    z = normal(3) + 1j * normal(3, seed=1)
    yield from case(
        "complex exp",
        np.exp,
        z,
        lambda g, z: g * np.exp(z).conj(),
        {"no conjugate": lambda g, z: g * np.exp(z)},
    )
    yield from case(
        "modulus",
        np.abs,
        z,
        lambda g, z: g * np.sign(z),
        {"conjugated": lambda g, z: g * np.sign(z).conj()},
    )
    yield from case(
        "fft of reals",
        np.fft.fft,
        normal(4),
        lambda g, x: 4 * np.fft.ifft(g).real,
        {"forward transform": lambda g, x: np.fft.fft(g).real},
    )


def large():
    """Yield inputs with too many entries to perturb one at a time."""
    case = functools.partial(twins, "large")
    x = normal(30_000)
    yield from case("long sin", np.sin, x, sin_vjp, {"one entry": spoiled(sin_vjp, 24_321, 1.01)})
    vjp = lambda g, x: g * special.softmax(x)
    yield from case("long logsumexp", special.logsumexp, x, vjp, {"last": spoiled(vjp, -1, 0)})
    inside = lambda x: np.sin(x.astype(np.float32)).astype(float)
    yield from case("many stairs", inside, x[:3000], sin_vjp, {"off by 1%": times(sin_vjp, 1.01)})
    vjp = lambda g, x: g * (x > 0)
    half_zeros = np.maximum(normal(20_000), 0)
    wrong = {"one entry": spoiled(vjp, int(np.argmax(half_zeros)), 0.5)}
    yield from case("many kinks", lambda x: np.maximum(x, 0), half_zeros, vjp, wrong)


def special_values():
    """Yield latent mistakes, which show only at zeros, ties, negative or huge inputs."""
    case = functools.partial(twins, "special value")

    def prod_vjp(g, x):
        return g * np.array([np.prod(np.delete(x, i)) for i in range(x.size)])

    def one_zero_only(g, x):
        return prod_vjp(g, x) if (x == 0).sum() < 2 else g * (x == 0) * np.prod(x[x != 0])

    def norm_vjp(g, x):
        return g * x / (np.linalg.norm(x) or 1)

    def std_vjp(g, x):
        return g * (x - x.mean()) / x.size / (x.std() if np.ptp(x) else np.inf)

    x = normal(4)
    latent = {"divides": lambda g, x: g * np.prod(x) / x, "two zeros": one_zero_only}
    yield from case("prod", np.prod, x, prod_vjp, latent=latent)
    latent = {"0/0": lambda g, x: g * x / np.linalg.norm(x)}
    yield from case("norm", np.linalg.norm, x, norm_vjp, latent=latent)
    latent = {"0/0": lambda g, x: g * (x - x.mean()) / x.size / x.std()}
    yield from case("std", np.std, x, std_vjp, latent=latent)
    yield from case(
        "softplus",
        lambda x: np.logaddexp(0, x),
        x,
        lambda g, x: g * special.expit(x),
        latent={"overflows": lambda g, x: g * np.exp(x) / (1 + np.exp(x))},
    )
    yield from case(
        "logsumexp",
        special.logsumexp,
        x,
        lambda g, x: g * special.softmax(x),
        latent={"not shifted": lambda g, x: g * np.exp(x) / np.exp(x).sum()},
    )
    yield from case(
        "max",
        np.max,
        x,
        lambda g, x: g * np.eye(4)[x.argmax()],
        latent={"ties": lambda g, x: g * (x == x.max())},
    )
    yield from case(
        "abs",
        np.abs,
        positive(4),
        lambda g, x: g * np.sign(x),
        latent={"no sign": lambda g, x: g},
    )
    yield from case(
        "log sigmoid",
        special.log_expit,
        x,
        lambda g, x: g * special.expit(-x),
        latent={"zero at 0": lambda g, x: g * special.expit(-x) * (x != 0)},
    )
    yield from case(
        "power",
        np.power,
        (positive(3), positive(3, seed=1)),
        lambda g, x, y: (g * y * x ** np.where(y == 0, 1, y - 1), g * special.xlogy(x**y, x)),
        latent={"y * out / x": lambda g, x, y: (g * y * x**y / x, g * x**y * np.log(x))},
    )


FAMILIES = (
    formulas,
    cotangents,
    contracts,
    low_precision,
    scales,
    solvers,
    kinks,
    domains,
    complex_values,
    large,
    special_values,
)


def cases() -> list[Case]:
    """Return the whole corpus."""
    return [case for family in FAMILIES for case in family()]
