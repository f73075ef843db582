"""Tests that when a check passes, an error of the size that it states would have failed."""

import numpy as np
import pytest

import unified_api as ua
from benchmarks.checker import programs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "upcast"), [(np.float64, True), (np.float32, True), (np.float32, False)]
)
@pytest.mark.parametrize("seeds", [range(20_020, 20_028), range(20_000, 20_080, 2)])
def test_an_error_of_three_times_the_resolution_never_passes(dtype, upcast, seeds):
    trials = [programs.trial(seed, dtype, upcast) for seed in seeds]
    assert [planted for _, planted in trials if planted] == []
    assert sum(planted is not None for _, planted in trials) >= len(trials) / 2


@pytest.mark.parametrize(
    ("seed", "dtype"), [(85, np.float32), (100_953, np.float32), (102_680, np.float64)]
)
def test_the_resolution_allows_for_what_a_second_measurement_would_excuse(seed, dtype):
    right, planted = programs.trial(seed, dtype)
    assert right and not planted


@pytest.mark.parametrize("seed", [200_210, 203_516])
def test_a_mismatch_is_not_cleared_by_a_wider_error_bar(seed):
    right, planted = programs.trial(seed, np.float64)
    assert right and not planted


def test_a_derivative_that_is_small_beside_the_others_is_not_taken_for_zero():
    right, planted = programs.trial(203_942, np.float64)
    assert right and not planted


@pytest.mark.parametrize("seed", [104_841, 202_211, 203_141])
def test_a_kink_that_f_is_too_coarse_to_place_excuses_nothing(seed):
    right, _ = programs.trial(seed, np.float32, upcast=False)
    assert right.verdict == "inconclusive"


@pytest.mark.parametrize("ulps", [1, 2, 10])
def test_a_pole_within_a_few_ulps(ulps):
    x = np.array([3 + ulps * np.spacing(3.0)])
    for f in lambda x: 1 / (x - 3), lambda x: ua.log(ua.abs(x - 3)):
        assert ua.gradient_report(f, x).verdict == "inconclusive"
    spurious = ua.gradient_report(np.sin, x, vjp=lambda g, x: (g / (x - 3) ** 2,))
    assert not spurious


@pytest.mark.sampled(7)
@pytest.mark.parametrize("upcast", [True, False])
@pytest.mark.parametrize("seed", range(18))
def test_a_function_whose_outputs_sum_to_zero(seed, upcast):
    x = (1e5 + np.random.default_rng(seed).normal(size=9)).astype(np.float32)
    f, vjp = lambda x: np.sin(x) - np.sin(x).mean(), lambda g, x: 1.1 * (g - g.mean()) * np.cos(x)
    assert ua.gradient_report(f, x, vjp=vjp, upcast=upcast).verdict != "pass"


@pytest.mark.parametrize("upcast", [True, False])
def test_one_steep_entry(upcast):
    x = np.array([0.1, -0.5, 0.996, 0.999, 0.3], np.float32)
    vjp = lambda g, x: g / (1 - x * x) * np.array([1, 1, 1.01, 1, 1], x.dtype)
    report = ua.gradient_report(np.arctanh, x, vjp=vjp, upcast=upcast)
    assert report.verdict == "fail" or report.resolution > 0.01 * (1 - 0.999**2) / (1 - 0.996**2)


@pytest.mark.parametrize("x", [15.0, 19.0, 30.0])
def test_a_gradient_that_vanishes_is_not_resolved_perfectly(x):
    report = ua.check_gradients(np.tanh, np.array([x]), vjp=lambda g, x: g / np.cosh(x) ** 2)
    assert report.resolution > 1e-6


def test_floats_that_were_not_moved_are_named():
    weights, scale = np.ones(3), 0.5
    f = lambda x, y, *, shift: scale * weights * x * y + shift
    vjp = lambda g, x, y, *, shift: (scale * g * y, None)
    options = {"vjp": vjp, "argnums": 0, "kwargs": {"shift": np.ones(3)}}
    report = ua.check_gradients(f, np.ones(3), np.ones(3), **options)
    assert set(report.unmoved) == {"y", "shift", "weights", "scale"}


@pytest.mark.parametrize("size", [5, 300])
def test_a_cast_to_float32_within_plain_numpy(size):
    narrow = np.float32
    x, f = (
        np.random.default_rng(0).normal(size=size),
        lambda x: np.sin(x.astype(narrow)).astype(float),
    )
    vjp = lambda factor: (
        lambda g, x: (factor * g.astype(narrow) * np.cos(x.astype(narrow))).astype(float)
    )
    report = ua.check_gradients(f, x, vjp=vjp(1))
    assert report.resolution > np.finfo(narrow).eps
    assert ua.gradient_report(f, x, vjp=vjp(1 + 3 * report.resolution)).verdict == "fail"


@pytest.mark.parametrize("size", [2, 100, 5000])
def test_kinks_that_cancel_in_a_sum_allow_any_subgradient(size):
    w = np.random.default_rng(0).normal(size=size)
    f, vjp = lambda x: w @ np.maximum(x, x / 10), lambda g, x: g * w * np.where(x > 0, 1, 0.1)
    ua.check_gradients(f, np.zeros(size), vjp=vjp)


@pytest.mark.parametrize("size", [5, 400])
def test_a_gradient_of_zero_passes_with_no_resolution(size):
    x = np.random.default_rng(0).uniform(-9, 9, size)
    assert ua.check_gradients(np.round, x, vjp=lambda g, x: 0 * g).resolution == np.inf
    assert ua.gradient_report(np.round, x, vjp=lambda g, x: g).verdict == "fail"


def root_by_bisection(steps):
    def root(a):
        low, high = np.zeros_like(a), np.full_like(a, 4)
        for _ in range(steps):
            middle = (low + high) / 2
            is_below = middle * middle < a
            low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
        return (low + high) / 2

    return root


@pytest.mark.parametrize("upcast", [True, False])
@pytest.mark.parametrize("steps", [16, 19])
@pytest.mark.parametrize("scale", [1, 1e-3])
def test_a_noisy_solver_never_passes_coarsely(scale, steps, upcast):
    root = root_by_bisection(steps)
    f, vjp = lambda a: scale * root(a), lambda g, a: scale * g / (2 * root(a))
    for a in np.float32([[0.7], [2.0], [5.9]]):
        report = ua.gradient_report(f, a, vjp=vjp, upcast=upcast)
        assert report.verdict == "inconclusive" or (report and report.resolution <= 0.03), report
        wrong = lambda g, a: 1.04 * vjp(g, a)
        assert not ua.gradient_report(f, a, vjp=wrong, upcast=upcast)


def test_a_coarse_check_says_how_to_accept_it():
    root, a = root_by_bisection(14), np.float32([2.0])
    vjp = lambda g, a: g / (2 * root(a))
    assert "give a `tolerance`" in ua.gradient_report(root, a, vjp=vjp).reasons[0]
    ua.check_gradients(root, a, vjp=vjp, tolerance=0.02)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [ua.float16, ua.bfloat16])
@pytest.mark.parametrize("scale", [1, 1e-3])
@pytest.mark.parametrize("size", [6, 3000])
def test_half_precision_is_held_to_three_percent(size, scale, dtype):
    x = np.random.default_rng(0).normal(size=size).astype(dtype)
    sine = lambda factor: ua.custom_gradient(
        lambda x: (scale * ua.sin(x), lambda g: factor * scale * g * ua.cos(x))
    )
    assert ua.check_gradients(sine(1), x).resolution <= 0.03
    assert not ua.gradient_report(sine(1.035), x)
