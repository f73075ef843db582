"""Tests the checker's reports as text, as HTML and as a plot."""

import pickle

import numpy as np
import pytest

import unified_api as ua

X = np.array([0.5, 1.0, 2.0])


def halved(key="w"):
    def loss(params):
        return np.sum(params[key] ** 2)

    return ua.gradient_report(loss, {key: X}, vjp=lambda g, params: {key: g * params[key]})


def test_a_failure_as_text():
    heading, worst, diagnosis, _ = str(halved()).splitlines()
    assert heading == "FAIL  gradient of `loss` with respect to params['w']"
    assert worst.startswith("  worst       [2]: claimed 2, measured 4 ± ")
    assert worst.endswith("; 3 of 3 entries are off")
    assert diagnosis == "  looks like  every entry is 0.5 times the true value"


def test_a_pass_states_its_resolution():
    report = ua.gradient_report(np.exp, X, vjp=lambda g, x: g * np.exp(x))
    assert 0 < report.resolution < 1e-7
    assert f"resolution {report.resolution:.0e}, {report.calls} calls" in repr(report)


def test_html_keeps_a_users_text_as_text():
    page = halved("<script>alert(1)</script>")._repr_html_()
    assert "<script>" not in page and "&lt;script&gt;" in page


def test_a_report_can_be_pickled():
    report = halved()
    assert pickle.loads(pickle.dumps(report)) == report


def test_the_plot_shows_claimed_against_measured():
    pytest.importorskip("matplotlib").use("agg")
    from matplotlib import pyplot

    figure = halved().plot()
    try:
        slopes, errors = figure.axes
        points = slopes.containers[0][0]
        ua.testing.assert_close(points.get_xydata(), np.stack([2 * X, X], axis=1))
        assert len(errors.lines) == 3
    finally:
        pyplot.close(figure)
    with pytest.raises(ValueError, match="nothing to plot"):
        ua.gradient_report(np.exp, X, vjp=lambda g, x: g[:1]).plot()
