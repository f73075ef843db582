"""Tests the pictures of graphs that are drawn with Graphviz."""

import shutil
from xml.etree import ElementTree

import pytest

import unified_api as ua

NAME = '"]; evil [URL="x"] <b>&lt;\\N\\'


def graph():
    count = ua.Variable(0)
    with ua.TracingContext(NAME) as context:
        x = context.add_parameter(ua.TensorSpec((None,), ua.float32), NAME + "\n\0")
        count.assign_add(1)
        y = ua.cond(count > 2, ua.exp, ua.custom_op(abs, name="{a|b}"), x - 1)
    return context.finalize(y)


def test_dot_has_the_ops_and_their_edges():
    text = ua.export.to_dot(
        ua.function(lambda x: ua.exp(x) - x).trace(ua.TensorSpec((2,), ua.float32))
    )
    assert 'n2 [label="subtract\\ntensor<2xf32>"' in text
    assert "n1 -> n2 [headlabel=0]" in text
    assert "n0 -> n2 [headlabel=1]" in text


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_the_picture_shows_names_as_text():
    svg = ElementTree.fromstring(graph()._repr_svg_())
    shown = {element.text for element in svg.iterfind(".//{*}text")}
    assert {NAME, NAME + r"\n\x00", "op='{a|b}'", "if_true", "exp", "assign variable 0"} <= shown
    assert svg.find(".//{*}a") is None


def test_without_graphviz_a_notebook_shows_the_text(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert graph()._repr_svg_() is None
