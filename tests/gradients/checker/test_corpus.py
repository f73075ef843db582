"""Tests the checker for misses and false alarms, on the benchmark's corpus and random programs."""

import numpy as np
import pytest

import unified_api as ua
from benchmarks.checker import corpus, programs

CASES = corpus.cases()


def for_each_case(*truths):
    chosen = [case for case in CASES if case.truth in truths]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case.name)


def report_on(case, **options):
    return ua.gradient_report(case.f, *case.args, vjp=case.vjp, **case.options, **options)


@pytest.mark.sampled(5)
@for_each_case("right")
def test_a_right_gradient_passes_even_when_probed(case):
    report = report_on(case, probe=case.size < 100)
    assert report.verdict == "pass", report


@pytest.mark.sampled(5)
@for_each_case("wrong")
def test_a_wrong_gradient_fails(case):
    report = report_on(case)
    assert report.verdict == "fail", report


@for_each_case("latent")
def test_a_latent_mistake_needs_a_probe(case):
    assert report_on(case).verdict == "pass"
    report = report_on(case, probe=True)
    assert report.verdict == "fail"
    assert all(finding.probe and finding.inputs for finding in report.findings)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("sin: sign", "sign is flipped"),
        ("sin: factor 2", "every entry is 2 times"),
        ("sin: missing", "gradient is missing"),
        ("matmul: transposed", "gradient is transposed"),
        ("matmul: no transpose", "transpose is missing"),
        ("matmul: swapped", "are swapped"),
        ("row sum: mean", "a mean over 5 where f takes a sum"),
        ("gather: set", "should accumulate"),
        ("smoothing: boundary", "at the boundary"),
        ("gelu: short constant", "rounded constant"),
        ("exp: ignored", "cotangent is ignored"),
        ("exp: clipped at 100", "clipped"),
        ("exp: read in memory order", "contiguous"),
        ("two outputs: second ignored", "cotangent of output[1] is ignored"),
        ("complex exp: no conjugate", "conjugate is missing"),
        ("modulus: conjugated", "conjugate is missing"),
        ("relu at 0: slope 2", "exactly 0"),
        ("maximum of equals: both win", "tied entries"),
        ("round: through", "surrogate=True"),
    ],
)
def test_the_mistake_is_named(name, words):
    (case,) = (case for case in CASES if case.name == name)
    assert words in str(report_on(case))


def test_no_diagnosis_is_offered_when_none_fits():
    report = ua.gradient_report(np.sin, corpus.normal(6), vjp=lambda g, x: g * np.exp(x))
    assert [finding.diagnosis for finding in report.findings] == [None]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_random_correct_programs_never_fail(dtype):
    verdicts = []
    for seed in range(10_000, 10_050):
        program = programs.random_program(seed, dtype)
        verdicts.append(ua.gradient_report(program.forward, *program.inputs, vjp=program.backward))
    assert [report for report in verdicts if report.verdict == "fail"] == []
    assert sum(report.verdict == "inconclusive" for report in verdicts) <= 2


@pytest.mark.parametrize(
    ("seed", "dtype"), [(50_091, np.float32), (51_885, np.float32), (51_944, np.float64)]
)
def test_a_program_that_loses_its_digits_does_not_fail(seed, dtype):
    program = programs.random_program(seed, dtype)
    report = ua.gradient_report(
        program.forward, *program.inputs, vjp=program.backward, upcast=False
    )
    assert report.verdict != "fail", report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "size"),
    [
        (502, 7),
        (805, 7),
        (1111, 24),
        (3483, 3),
        (3492, 3),
        (3902, 7),
        (4032, 3),
        (4361, 3),
        (4671, 3),
        (103_941, 3),
    ],
)
def test_a_program_whose_terms_cancel_does_not_fail(seed, size):
    program = programs.random_program(seed, np.float32 if seed % 2 else np.float64, size)
    report = ua.gradient_report(program.forward, *program.inputs, vjp=program.backward)
    assert report.verdict != "fail", report


@pytest.mark.parametrize("seed", [1921, 60_456])
def test_a_program_that_is_pure_noise_is_inconclusive(seed):
    program = programs.random_program(seed, np.float32)
    report = ua.gradient_report(program.forward, *program.inputs, vjp=program.backward)
    assert report.verdict == "inconclusive", report


def test_underflow_in_a_backward_is_not_taken_for_clipping():
    program = programs.random_program(60_691, np.float32)
    ua.check_gradients(program.forward, *program.inputs, vjp=program.backward)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("seed", "upcast"),
    [
        pytest.param(200_688, True, id="a term that is lost beside a large input"),
        pytest.param(202_578, True, id="a term that is lost in a hypotenuse"),
        pytest.param(101_073, True, id="a term that is lost up to a kink"),
        pytest.param(203_151, False, id="a quotient that is lost in float32"),
        pytest.param(103_351, False, id="a term that is lost before its neighbour cancels"),
        pytest.param(1111, False, id="a difference that is lost in a large input"),
        pytest.param(201_227, True, id="an oscillation that is sampled at its peaks"),
        pytest.param(202_043, True, id="large terms that cancel in the backward"),
        pytest.param(202_601, True, id="a backward that is ill-conditioned at one point"),
        pytest.param(202_603, True, id="an ill-conditioned backward behind a maximum"),
        pytest.param(210_763, True, id="a term that f loses in float32 and its backward keeps"),
        pytest.param(216_530, True, id="rounding jumps that rise alike on both sides"),
    ],
)
def test_what_rounding_hides_is_no_fault(seed, upcast):
    right, _ = programs.trial(seed, np.float32 if seed % 2 else np.float64, upcast)
    assert right.verdict != "fail", right
