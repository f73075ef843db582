"""Tests the text of the fusion report."""

import numpy as np
import pytest

import unified_api as ua


def report(f, *arrays, **options):
    return ua.debug.fusion_report(ua.function(f).trace(*arrays), **options).splitlines()


def test_the_report_names_what_numpy_runs_and_where():
    ordered = ua.custom_op(np.sort, infer=lambda x: x)
    lines = report(lambda x: ordered(x * 2) + 1, np.ones(9), loops=True)
    assert lines[0] == "kernels: 2 native, 1 on NumPy"
    assert any(x.startswith("NumPy: ") and f"(tensor<9xf64>) at {__file__}:" in x for x in lines)
    assert any("for i0 < 9" in x for x in lines)


def test_the_report_refuses_what_it_cannot_describe():
    with pytest.raises(TypeError, match="needs a graph"):
        ua.debug.fusion_report(ua.function(ua.exp))
    with pytest.raises(ua.errors.ShapeError, match="every size"):
        report(ua.exp, ua.TensorSpec((None,), ua.float32))
