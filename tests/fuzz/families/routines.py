"""Writes programs around running totals, sorting, Fourier transforms and factorizations.

These ops have routines of their own. Their inputs are often slices or transposes, and some run in
loops or under `vmap`. Each function that takes `(w, x, shape)` returns an expression that reads the
value named `x`, where `w` is the `Writer`.
"""

import numpy as np

import unified_api as ua
from tests.fuzz.families import shifts
from tests.fuzz.families.writer import ALL_DTYPES, Writer

_LINALG_DTYPES = {"float64": 10, "float32": 3, "complex128": 2, "complex64": 0.5}
_SMALL_ORDERS = [1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 23, 24, 25, 31, 32, 33, 40]
_LARGE_ORDERS = [47, 48, 49, 63, 64, 65, 96, 127, 128, 129, 140]
# Powers of two, products of small primes, and lengths with a large prime factor.
_FOURIER_LENGTHS = [1, 2, 3, 4, 5, 6, 7, 8, 12, 15, 16, 22, 30, 32, 37, 49, 64, 97, 100, 128, 202]


def generate(seed):
    if np.random.default_rng([seed, 1]).random() < 0.35:
        return _factorization(Writer(seed, _LINALG_DTYPES))
    w = Writer(seed, ALL_DTYPES)
    kind = w.one_of(running_total, running_total, ordered, ordered, fourier, fourier)
    first = w.draw(w.shape())
    has_edges = kind is ordered and "float" in w.dtype and w.chance(0.4)
    if has_edges:
        is_edge = w.numbers.random(first.shape) < 0.4
        edges = [0.0, -0.0, 0.5, 0.5, np.nan, -np.nan, np.inf, -np.inf]
        first[is_edge] = w.numbers.choice(edges, np.count_nonzero(is_edge))
    x = w.add_input(first)
    x = w.chain(x, shifts.MOVES, w.one_of(0, 0, 1))
    x = _applied(w, x, lambda p: w.chain(p, {kind: 1}, w.one_of(1, 1, 1, 2)))
    if not has_edges:
        x = w.chain(x, shifts.MOVES | {shifts.arithmetic: 6}, w.one_of(0, 0, 1))
    return w.program([x], derivative_share=0 if has_edges else 0.3)


def _applied(w, x, write):
    """Apply `write` to `x`, or to its rows by a scan or `vmap`, and return the result's name."""
    value = w.values[x]
    if value.ndim < 2 or not 0 < len(value) < 10 or w.chance(0.6):
        return write(x)
    f = w.function([value[0]], write)
    scan = f"ua.scan(lambda c, row: (row, {f}({w.one_of('row', 'c')})), {x}[0], {x})[1]"
    return w.bind(w.one_of(f"vmap({f})({x})", scan)) or x


def running_total(w, x, shape):
    axis, n = shifts.any_axis(w, shape)
    options = f"axis={axis}, include_initial={w.chance(0.25)}"
    factors = f"1 + squash({x}) / {n // 8 + 1}" if w.values[x].spec.inexact else x
    if w.chance(0.2):  # the gradient of a product treats zeros apart
        factors = f"ua.where(ua.real({x}) > 0.8, 0, {factors})"
    return w.one_of(
        *[f"ua.cumulative_sum({x}, {options})"] * 2,
        f"ua.flip(ua.cumulative_sum(ua.flip({x} * 2), {options}))",
        f"ua.cumulative_sum(ua.real({x}) > 0, {options})",
        *[f"ua.cumulative_prod({factors}, {options})"] * 2,
        f"ua.prod({factors}, axis={axis})",
    )


def ordered(w, x, shape):
    axis, n = shifts.any_axis(w, shape)
    x = f"ua.real({x})" if w.values[x].dtype.kind == "c" else x
    options = f"axis={axis}, descending={w.chance(0.3)}"
    top = f"ua.top_k({x}, {w.choose.randint(min(n, 1), n)}, axis={axis})"
    side = w.one_of("left", "right")
    extreme = f"ua.{w.one_of('argmax', 'argmin')}({x}, axis={axis}, keepdims=True)"
    return w.one_of(
        *[f"ua.sort({x}, {options})"] * 2,
        f"ua.sort({x}, axis=None)",
        f"ua.argsort({x}, {options})",
        f"ua.argsort({x} > 0, {options})",
        f"ua.take_along_axis({x} * 2, ua.argsort({x}, {options}), axis={axis})",
        f"{top}[{w.one_of(0, 1)}]",
        f"ua.searchsorted(ua.sort({x}, axis=None)[::{w.one_of(1, 3)}], {x}, side='{side}')",
        f"ua.searchsorted(ua.linspace(-1, 1, {w.one_of(1, 2, 9, 100)}), {x}, side='{side}')",
        extreme,
        f"ua.{w.one_of('argmax', 'argmin')}({x})",
        f"ua.take_along_axis({x}, {extreme}, axis={axis})",
        f"ua.{w.one_of('max', 'min')}({x}, axis={axis})",
    )


def fourier(w, x, shape):
    axis, n = shifts.any_axis(w, shape)
    if w.dtype not in _LINALG_DTYPES:
        x = f"ua.astype({x}, ua.{'complex128' if w.values[x].dtype.kind == 'c' else 'float64'})"
    length = w.one_of(None, None, None, n + 1, w.choose.choice(_FOURIER_LENGTHS))
    norm = w.one_of("backward", "backward", "ortho", "forward")
    options = f"n={length}, axis={axis}, norm='{norm}'"
    axes = tuple(w.choose.sample(range(len(shape)), w.choose.randint(1, len(shape))))
    return w.one_of(
        *[f"ua.fft.{w.one_of('fft', 'ifft')}({x} * (1 + 2j), {options})"] * 2,
        f"ua.fft.fft({x}, {options})",
        *[f"ua.fft.{w.one_of('rfft', 'rfft', 'ihfft')}(ua.real({x}), {options})"] * 2,
        *[f"ua.fft.{w.one_of('irfft', 'irfft', 'hfft')}({x} * (1 + 2j), {options})"] * 2,
        f"ua.fft.irfft(ua.fft.rfft(ua.real({x}), axis={axis}) * 1j, n={n}, axis={axis})",
        f"ua.fft.{w.one_of('fftn', 'ifftn', 'irfftn')}({x} * (1 + 2j), axes={axes})",
        f"ua.fft.rfftn(ua.real({x}), axes={axes})",
    )


def _factorization(w):
    """Return a program that factors well-conditioned matrices, or now and then singular ones."""
    n = w.choose.choice(_LARGE_ORDERS if w.is_large else _SMALL_ORDERS)
    batch = w.one_of((), (), (), (1,), (3,), (2, 2), (9,) if n < 10 else (2,))
    w.most = max(w.most, 4 * n * n)
    x = w.argument((*batch, n, n))
    columns = w.one_of(1, 2, 3, 5, 9, n, 65)
    right = w.argument(w.one_of((n,), (n, columns)))

    def write(p):
        # The diagonal dominates. Reordering the rows then makes LU pivot.
        diagonal = 3 if w.chance(0.97) else 0
        scale = 1 / (2 * n**0.5) if diagonal else 0
        a = w.bind(f"{p} * {scale:.3f} + {diagonal} * ua.eye({n}, dtype={p}.dtype)")
        hermitian = f"({a} + ua.conj({a}).mT)"
        general = w.one_of(a, f"{a}.mT", f"ua.roll({a}, 1, -2)", f"{a}[..., ::-1, :]")
        oblong = w.one_of(general, f"{a}[..., : {n // 2 + 1}]", f"{a}[..., : {n // 2 + 1}, :]")
        forms = [
            *[f"ua.linalg.solve({general}, {right})"] * 4,
            *[f"ua.linalg.cholesky({hermitian}, upper={w.chance(0.3)})"] * 3,
            *[f"ua.linalg.solve_triangular({a}, {right}, lower={w.chance(0.5)})"] * 2,
            f"ua.linalg.cho_solve((ua.linalg.cholesky({hermitian}), True), {right})",
            f"ua.linalg.inv({general})",
            f"ua.linalg.det({general} / 3)",
            f"ua.linalg.slogdet({general})[{w.one_of(0, 1, 1)}]",
        ]
        if diagonal:  # eigenvectors and singular vectors have no fixed sign, so they are squared
            forms += [
                f"ua.linalg.expm({p} * {w.one_of(0.01, 0.3, 4) / n:.4f})",
                f"ua.linalg.eigvalsh({hermitian})",
                f"abs(ua.linalg.eigh({hermitian})[1]) ** 2",
                f"ua.linalg.svdvals({oblong})",
                f"abs(ua.linalg.svd({oblong}, full_matrices=False)[{w.one_of(0, 2)}]) ** 2",
                f"abs(ua.linalg.qr({oblong})[{w.one_of(0, 1)}]) ** 2",
            ]
        expression = w.choose.choice(forms)
        if diagonal:
            return w.bind(expression) or a
        return expression  # which may raise

    if batch and w.chance(0.4):
        f = w.function([ua.asarray(w.arrays[x][0])], write)
        scan = f"ua.scan(lambda _, row: (None, {f}(row)), None, {x})[1]"
        return w.program([w.one_of(f"vmap({f})({x})", scan)], derivative_share=0.3)
    return w.program([write(x)], derivative_share=0.3)
