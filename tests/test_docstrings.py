"""Every public name has a docstring, which describes its result, and each parameter in `Args:`."""

import enum
import inspect
import re

import pytest

import unified_api as ua
from tests.released.record import MODULES
from unified_api.core.layer import Transform


def is_ours(value):
    return str(getattr(value, "__module__", None)).partition(".")[0] == "unified_api"


def public_objects():
    """Each function, class, method and property that users may call, by its name."""
    facades = {"": ua} | {f"{name}.": getattr(ua, name) for name in MODULES.split()}
    exported = {p + name: getattr(m, name) for p, m in facades.items() for name in m.__all__}
    found = {name: x for name, x in exported.items() if callable(x) and is_ours(x)}
    found["Transform"] = Transform
    classes = {name: x for name, x in found.items() if inspect.isclass(x)}
    classes["function()"] = type(ua.function(abs))
    classes["custom_op()"] = type(ua.custom_op(abs))
    classes["at[]"] = type(ua.ones(1).at[0])
    for label, cls in classes.items():
        names = {name for base in cls.__mro__ if is_ours(base) for name in vars(base)}
        is_layer = issubclass(cls, ua.nn.Module)
        for name in sorted(names):
            member = getattr(cls, name, None)
            is_public = not name.startswith("_") or (name == "__call__" and is_layer)
            if is_public and (inspect.isroutine(member) or isinstance(member, property)):
                found[f"{label}.{name}"] = member
    return found


def parameters_of(value):
    if not callable(value) or isinstance(value, enum.EnumType):  # a property takes nothing
        return []
    if inspect.isclass(value) and issubclass(value, BaseException):
        return []
    names = inspect.signature(value).parameters
    return [name for name in names if name not in ("self", "cls") and not name.startswith("_")]


def returns_a_value(value):
    annotations = getattr(value, "__annotations__", {}) if inspect.isfunction(value) else {}
    return annotations.get("return") not in (None, "None")


def described_parameters(docstring):
    """The names that have an entry such as `x: text`, `*args: text` or `a, b: text`."""
    sections = re.findall(r"^(?:Args|Attributes):\n((?: .*\n?|\n)+)", docstring, re.MULTILINE)
    entries = re.findall(r"^    (\S[\w, *]*): +\S", "\n".join(sections), re.MULTILINE)
    return {name for entry in entries for name in re.findall(r"\w+", entry)}


def gaps(value):
    """What the docstring of a public object lacks."""
    docstring = inspect.getdoc(value)
    if not docstring:
        return ["a docstring"]
    described = described_parameters(docstring)
    missing = [name for name in parameters_of(value) if name not in described]
    if returns_a_value(value) and not re.search(r"\b(return|yield)s?\b", docstring, re.IGNORECASE):
        missing.append("the result")
    return missing


def test_every_public_parameter_is_described():
    objects = public_objects()
    assert {"grad", "nn.Linear", "nn.Linear.__call__", "Tensor.sum", "at[].add"} <= objects.keys()
    assert {name: gaps(value) for name, value in objects.items() if gaps(value)} == {}


@pytest.mark.parametrize(
    ("docstring", "missing"),
    [
        (None, ["a docstring"]),
        ("Sum `x` along `axis`.", ["x", "axis"]),
        ("Sum.\n\nArgs:\n    x: The tensor to sum along\n        axis: the first.", ["axis"]),
        ("Sum.\n\nArgs:\n    x: A tensor.\n\nReturns:\n    axis: The sum.", ["axis"]),
        ("Sum.\n\nArgs:\n    x: A tensor.\n    axis: Its axis.", []),
    ],
)
def test_a_gap_would_be_seen(docstring, missing):
    def total(x, axis=0): ...

    total.__doc__ = docstring
    assert gaps(total) == missing


def test_an_undescribed_result_would_be_seen():
    def answer() -> int:
        """Think for a long time."""

    assert gaps(answer) == ["the result"]
