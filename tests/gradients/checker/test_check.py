"""Tests the checker's public functions on plain NumPy code."""

import dataclasses
import inspect
import io
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import unified_api as ua
from benchmarks.checker.corpus import normal, positive, sin_vjp, spoiled, times
from unified_api.gradients.checker.engines import call_budget

X = normal(5)


def test_check_gradients_returns_the_report_or_raises_it():
    assert ua.check_gradients(np.sin, X, vjp=sin_vjp).verdict is ua.Verdict.PASS
    with pytest.raises(AssertionError, match="sign is flipped") as caught:
        ua.check_gradients(np.sin, X, vjp=times(sin_vjp, -1))
    assert caught.value.report.verdict == "fail"
    with pytest.raises(ua.errors.GradientCheckError, match="INCONCLUSIVE"):
        ua.check_gradients(np.sign, np.zeros(1), vjp=lambda g, x: 0 * g)


def test_check_gradients_documents_the_options_that_it_passes_on():
    docstring = inspect.getdoc(ua.check_gradients)
    parameters = inspect.signature(ua.gradient_report).parameters.values()
    options = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    assert options and [name for name in options if f"\n    {name}: " not in docstring] == []


def test_a_finding_has_the_path_the_index_and_the_numbers():
    @dataclasses.dataclass
    class Layer:
        weights: np.ndarray
        steps: int

    def f(model, mask):
        return {"y": np.sin(model["layer"].weights) * mask, "count": mask.sum()}

    def vjp(g, model, mask):
        gradient = spoiled(sin_vjp, (1, 2), 3)(g["y"] * mask, model["layer"].weights)
        return {"layer": Layer(gradient, None)}, None

    weights = normal(2, 3)
    report = ua.gradient_report(f, {"layer": Layer(weights, 4)}, np.ones(3, bool), vjp=vjp)
    (finding,) = report.findings
    assert (finding.argument, finding.index) == ("model['layer'].weights", (1, 2))
    assert finding.claimed == pytest.approx(3 * np.cos(weights[1, 2]))
    assert abs(finding.measured - np.cos(weights[1, 2])) <= finding.error < 1e-9
    assert "output['count'] is left out" in str(report)


def test_keywords_reach_f_and_vjp():
    f = lambda x, *, power: x**power
    vjp = lambda g, x, *, power: g * 3 * x ** (power - 1)
    assert ua.gradient_report(f, X, vjp=vjp, kwargs={"power": 3})
    assert not ua.gradient_report(f, X, vjp=vjp, kwargs={"power": 2})


def test_argnums_and_outputs_narrow_the_check():
    f = lambda a, b: (a * b, np.exp(a))
    vjp = lambda g, a, b: (g[0] * b, None)
    verdicts = [
        ua.gradient_report(f, X, X + 1, vjp=vjp, **options).verdict
        for options in [{"argnums": 0, "outputs": 0}, {"argnums": 0}, {"outputs": [-2]}]
    ]
    assert verdicts == ["pass", "fail", "fail"]


def test_python_numbers_are_differentiated_and_stay_numbers():
    def f(x, scale):
        assert type(scale) is float
        return x * scale

    assert ua.gradient_report(f, X, 2.0, vjp=lambda g, x, scale: (g * scale, g @ x))
    assert not ua.gradient_report(f, X, 2.0, vjp=lambda g, x, scale: (g * scale, None))


def test_the_callers_arrays_are_never_changed():
    def f(x, counts, *, scratch):
        x *= 2
        counts += 1
        scratch[:] = 0
        return x

    x, counts, scratch = X.copy(), np.arange(5), np.ones(2)
    vjp = lambda g, x, counts, scratch: (2 * g, None)
    ua.check_gradients(f, x, counts, vjp=vjp, kwargs={"scratch": scratch}, probe=True)
    assert (x == X).all() and (counts == np.arange(5)).all() and scratch.all()


def test_a_positive_input_stays_positive():
    seen = []

    def f(x):
        seen.append(x.min())
        return np.log(x)

    x = positive(3) * [1e-12, 1, 1]
    ua.check_gradients(f, x, vjp=lambda g, x: g / x, constraints={"x": "positive"}, probe=True)
    assert min(seen) > 0


@pytest.mark.parametrize("dtype", [float, complex])
def test_a_symmetric_input_stays_symmetric(dtype):
    def f(a):
        assert (a == a.conj().T).all()
        return np.linalg.eigvalsh(a)

    def vjp(g, a):
        vectors = np.linalg.eigh(a)[1]
        return (vectors * g) @ vectors.conj().T

    half = normal(3, 3) + (1j * normal(3, 3, seed=1) if dtype is complex else 0)
    a = half + half.conj().T
    assert ua.gradient_report(f, a, vjp=vjp, constraints="symmetric")
    wrong = lambda g, a: np.triu(vjp(g, a))
    assert ua.gradient_report(f, a, vjp=wrong, constraints=["symmetric"]).verdict == "fail"


@pytest.mark.parametrize(
    ("f", "x", "vjp", "words"),
    [
        (np.floor, np.array([0.5, 2.0]), lambda g, x: 0 * g, "x at [1]: f jumps"),
        (np.sqrt, np.array([0.0, 1.0]), lambda g, x: g / (2 * np.sqrt(x)), "singularity"),
        (lambda x: x * np.random.default_rng().random(), X, lambda g, x: g, "random"),
        (lambda x: 1e20 + np.sin(x), X, sin_vjp, "too noisy"),
    ],
)
def test_what_cannot_be_decided_is_inconclusive(f, x, vjp, words):
    report = ua.gradient_report(f, x, vjp=vjp)
    assert report.verdict == "inconclusive"
    assert words in report.reasons[0]


def test_a_kink_is_mentioned():
    report = ua.check_gradients(np.abs, np.array([1.0, 0]), vjp=lambda g, x: g * [1, 0.3])
    assert "kink in x at [1]" in report.notes[0]


def test_a_backward_that_is_wrong_only_in_float32_fails():
    vjp = lambda g, x: g * np.cos(x) * (1.01 if x.dtype == np.float32 else 1)
    report = ua.gradient_report(np.sin, X.astype(np.float32), vjp=vjp)
    assert "right in float64" in report.findings[0].diagnosis


def test_upcast_can_be_turned_off():
    dtypes = set()
    f = lambda x: dtypes.add(x.dtype.name) or np.sin(x)
    ua.check_gradients(f, X.astype(np.float32), vjp=sin_vjp, upcast=False)
    assert dtypes == {"float32"}


def test_a_hand_written_vjp_has_no_second_order():
    report = ua.gradient_report(np.sin, X, vjp=sin_vjp, order=2)
    assert report.verdict == "inconclusive"
    assert "cannot be differentiated" in report.reasons[0]


@pytest.mark.parametrize("limit", [1, 5, 40, 10_000])
def test_calls_are_counted_and_capped(limit):
    calls = []
    f = lambda x: calls.append(1) or np.sin(x)
    report = ua.gradient_report(f, normal(50), vjp=sin_vjp, max_calls=limit)
    assert report.calls == len(calls) <= limit
    assert report.verdict == ("pass" if limit >= 40 else "inconclusive")


def test_a_large_input_takes_few_calls_and_little_memory():
    x = normal(200_000)
    tracemalloc.start()
    try:
        report = ua.check_gradients(np.sin, x, vjp=sin_vjp)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert report.calls <= 150 and peak <= 40 * 2 * x.nbytes


def test_one_wrong_entry_of_many_is_found():
    report = ua.gradient_report(np.sin, normal(100, 200), vjp=spoiled(sin_vjp, (71, 5), 1.001))
    assert report.findings[0].index == (71, 5) and report.calls <= 1500


def test_the_same_seed_gives_the_same_report():
    first, again, other = (
        ua.gradient_report(np.sin, X, vjp=times(sin_vjp, 2), seed=seed) for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("args", "options", "error", "words"),
    [
        ((np.arange(3),), {}, ValueError, "nothing is differentiable"),
        ((np.array([1.0, np.inf]),), {}, ValueError, r"not finite .* output\[1\] is nan"),
        ((X,), {"vjp": lambda g, x: (g, g)}, ValueError, "1 in all, but returned 2"),
        ((X,), {"vjp": 3}, TypeError, "vjp must be a function"),
        ((X,), {"engine": "torch"}, ValueError, "vjp and engine"),
        ((X,), {"vjp": None, "engine": "tf"}, ValueError, "engine must be"),
        ((X,), {"vjp": None, "mode": "fast"}, ValueError, "no mode 'fast'"),
        ((X,), {"order": 3}, ValueError, "order must be"),
        ((X,), {"max_calls": 0}, ValueError, "max_calls must be"),
        ((X,), {"argnums": 1}, ValueError, "argnums has 1"),
        ((X,), {"outputs": 2}, ValueError, "outputs has 2"),
        ((X,), {"constraints": "convex"}, ValueError, "unknown constraint"),
        ((X,), {"constraints": {"y": "positive"}}, ValueError, "constraints has 'y'"),
        ((X,), {"constraints": "positive"}, ValueError, "positive, but is not"),
        ((X,), {"constraints": "symmetric"}, ValueError, r"has shape \(5,\)"),
    ],
)
def test_bad_input_is_named(args, options, error, words):
    with pytest.raises(error, match=words):
        ua.gradient_report(np.sin, *args, **{"vjp": sin_vjp, **options})


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(call_budget, "_PATIENCE_SECONDS", 0)
    ua.check_gradients(np.sin, X, vjp=sin_vjp)
    assert ("checking gradients" in stream.getvalue()) == terminal


def test_a_check_imports_no_heavy_library():
    script = (
        "import sys, numpy as np, unified_api as ua\n"
        "ua.check_gradients(np.exp, np.ones(2), vjp=lambda g, x: g * np.exp(x))\n"
        "print({'jax', 'torch', 'matplotlib', 'tqdm', 'scipy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize("seed", range(6))
def test_a_sort_of_three_tied_entries(seed):
    def vjp(g, x):
        return np.take_along_axis(g, np.argsort(np.argsort(x, kind="stable")), axis=-1)

    x = np.ones((2, 3))
    ua.check_gradients(np.sort, x, vjp=vjp, seed=seed)
    assert ua.gradient_report(np.sort, x, vjp=times(vjp, 1.01), seed=seed).verdict == "fail"


@pytest.mark.parametrize("seed", range(3))
def test_a_tiny_divisor_is_no_fault_of_a_remainder(seed):
    def vjp(g, a, b):
        return g, -g * (a // b)

    a, b = normal(6, seed=seed), normal(6, seed=seed + 10)
    ua.check_gradients(np.remainder, a, b, vjp=vjp, probe=True)
    assert ua.gradient_report(np.remainder, a, b, vjp=lambda g, a, b: (g, 0 * g)).verdict == "fail"


def test_a_gradient_that_is_too_long_to_be_a_subgradient_fails():
    def vjp(g, x):
        length = np.linalg.norm(x)
        return g * (x / length if length else np.array([0.8, -0.8]))

    assert ua.gradient_report(np.linalg.norm, np.zeros(2), vjp=vjp).verdict == "fail"


def test_a_probe_finds_a_forward_that_ignores_strides():
    f, x = lambda x: np.sin(x.ravel(order="K")).reshape(x.shape), np.arange(6.0).reshape(2, 3)
    report = ua.gradient_report(f, x, vjp=lambda g, x: g * np.cos(x), probe=True)
    assert report.findings[0].probe == "transposed inputs"


def test_an_array_keeps_its_class():
    x = np.ma.array([1.0, 2.0, 3.0], mask=[False, True, False])
    assert ua.gradient_report(np.ma.sum, x, vjp=lambda g, x: g * ~x.mask)
    assert ua.gradient_report(np.ma.sum, x, vjp=lambda g, x: g * np.ones(3)).verdict == "fail"
