"""Tests that an op accepts exactly the attributes that it declares."""

from unittest import mock

import numpy as np
import pytest

import unified_api as ua
from unified_api.core import OPS


@pytest.fixture
def make_scale_op():
    """A maker of a user's op with the attribute `n`. The op is forgotten after the test."""
    with mock.patch.dict(OPS):
        yield lambda **options: ua.Op(
            "scale", lambda x, n: x, definition=lambda x, n: x * n, **options
        )


@pytest.mark.parametrize("wrap", [lambda f: f, ua.function], ids=["eager", "traced"])
def test_an_undeclared_attribute_is_refused_with_its_declaration(make_scale_op, wrap):
    scale = make_scale_op()
    with pytest.raises(ua.errors.ArgumentTypeError, match=r"ua.Op\(..., attrs=\{'n': int\}\)"):
        wrap(lambda x: scale(ua.asarray(x), n=3))(np.ones(2))


def test_an_attribute_of_type_object_takes_any_value(make_scale_op):
    scale = make_scale_op(attrs={"n": object})
    assert [scale(ua.ones(()), n=n).item() for n in (3, 0.5)] == [3, 0.5]
