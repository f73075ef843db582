"""Tests that no text of a user's reaches the Python source that the shared compiler generates."""

import unified_api as ua


def test_names_never_reach_the_source():
    hostile = "x'); raise SystemExit #\n"
    op = ua.custom_op(lambda x, **_: x, name=hostile)
    with ua.TracingContext(hostile) as context:
        y = op(
            context.add_parameter(ua.TensorSpec((), ua.float32), name=hostile), **{hostile: hostile}
        )
    assert context.finalize(y)(2.0) == 2
