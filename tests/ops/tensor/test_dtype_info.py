"""Tests the functions that describe dtypes, such as `result_type`, and the constants."""

import math

import numpy as np
import pytest

import unified_api as ua


def test_limits_are_python_numbers():
    assert ua.finfo(ua.bfloat16)[:2] == (16, 2.0**-7)
    assert ua.finfo(ua.ones(2, ua.complex64)) == ua.finfo(np.float32)
    assert ua.iinfo(np.ones(2, np.uint64)) == (64, 2**64 - 1, 0, ua.uint64)
    assert (ua.ones(2, ua.float16) * ua.finfo(ua.float64).eps * ua.pi).dtype is ua.float16


def test_kinds():
    assert ua.isdtype(ua.float16, "real floating")
    assert ua.isdtype(ua.uint8, ("bool", ua.uint8))
    assert not ua.isdtype(ua.bool, "numeric")
    assert not ua.isdtype(ua.uint8, ("signed integer", ua.int8))


@pytest.mark.parametrize(
    ("operands", "expected"),
    [
        ((ua.int8, ua.uint8), ua.int16),
        ((ua.float16, ua.bfloat16), ua.float32),
        ((np.ones(2, np.float32), 1j), ua.complex64),
        ((ua.Variable(np.ones(2, np.int8)), 1, True), ua.int8),
        ((np.float64(1), ua.float32), ua.float64),
    ],
)
def test_result_type(operands, expected):
    assert ua.result_type(*operands) is expected


def test_can_cast():
    assert ua.can_cast(ua.uint8, ua.int16)
    assert ua.can_cast(ua.ones(2, ua.bfloat16), ua.complex64)
    assert not ua.can_cast(ua.float64, ua.float32)
    assert not ua.can_cast(ua.int64, ua.uint64)
    assert not ua.can_cast(ua.int64, ua.float16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ua.finfo(ua.int8), "use iinfo"),
        (lambda: ua.iinfo(ua.bool), "not an integer dtype"),
        (lambda: ua.isdtype(ua.int8, ("integral", "float")), "no kind 'float'"),
        (ua.result_type, "at least one"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ua.errors.Error, match=message):
        call()


def test_constants():
    assert (ua.e, ua.pi, ua.inf) == (math.e, math.pi, math.inf)
    assert math.isnan(ua.nan)
    assert ua.ones(2)[ua.newaxis].shape == (1, 2)
