"""`print` and `dump`: ops that act on the world at every call, in program order."""

import os
import re
import string
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, final

import numpy as np

from unified_api.core import Op, Operand, TensorSpec, Tree, dtypes
from unified_api.core.static import Template, split
from unified_api.core.trees import leaves, map_leaves, paths
from unified_api.errors import ArgumentError, ArgumentTypeError
from unified_api.ops.inference import demand
from unified_api.ops.tensor.conversion import arrays_to_tensors, is_numeric, scalar_type, to_tensor

_dump_lock = threading.Lock()


def print(*values: Tree, **named: Tree) -> None:
    """Print a line to standard output each time this point is reached, traced or not.

    Values are tensors, trees or anything else. They are joined with spaces, unless the first is a
    string with `str.format` fields and others follow it.

    >>> @ua.function
    ... def double(x):
    ...     ua.debug.print("doubling", x, total=x.sum())
    ...     ua.debug.print("the mean is {:.2f}", x.mean())
    ...     return 2 * x
    >>> y = double(np.array([1.0, 2.0]))
    doubling [1. 2.] total=3.0
    the mean is 1.50
    """

    def fixed(x: Any) -> Any:
        return x if isinstance(x, Operand) or scalar_type(x) else str(x)

    text, tensors = split(map_leaves(fixed, arrays_to_tensors((values, named))), Operand)
    print_op.apply(*map(to_tensor, tensors), text=text)


def dump(folder: str | os.PathLike[str], /, *values: Tree, **named: Tree) -> None:
    """Write each tensor to a new .npy file each time this point is reached, traced or not.

    Files are named like `000012_loss.npy`: the number of the dump within the folder, then the
    keyword or position, and the path within a tree. bfloat16, which .npy lacks, becomes float32.
    """
    if not isinstance(folder, str | os.PathLike):
        raise ArgumentTypeError(f"dump: the first argument is the folder, got {folder!r}")
    trees = [*((str(i), tree) for i, tree in enumerate(values)), *named.items()]
    found = [pair for name, tree in trees for pair in zip(paths(tree, name), leaves(tree))]
    for path, x in found:
        if not is_numeric(x):
            raise ArgumentTypeError(f"dump: {path} is {x!r}, which is no tensor or number")
    tensors, names = [to_tensor(x) for _, x in found], tuple(path for path, _ in found)
    dump_op.apply(*tensors, folder=os.fspath(folder), names=names)


@final
class _Shown:
    """An array that reads the same inside a list or dict as on its own."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def __repr__(self) -> str:
        return str(self._array)

    def __format__(self, spec: str) -> str:
        if not spec:
            return repr(self)
        if not self._array.ndim:
            return format(self._array.item(), spec)
        formatter: Any = {"all": lambda x: format(x.item(), spec)}
        return np.array2string(self._array, formatter=formatter)


def _print(*arrays: np.ndarray, text: Template) -> tuple[()]:
    values, named = text.fill([_Shown(array) for array in arrays])
    if len(values) + len(named) > 1 and values and _has_fields(values[0]):
        try:
            line = values[0].format(*values[1:], **named)
        except (LookupError, ValueError, TypeError) as error:
            raise ArgumentError(f"print: cannot fill in {values[0]!r}: {error!r}") from None
    else:
        line = " ".join([*map(str, values), *(f"{name}={x}" for name, x in named.items())])
    sys.stdout.write(f"{line}\n")  # one write, so that threads do not mix their lines
    return ()


def _has_fields(text: Any) -> bool:
    """Whether it has format fields, and only plain ones: a loaded graph must reach no attribute."""
    try:
        parts = [(name, spec) for _, name, spec, _ in string.Formatter().parse(text)]
    except (TypeError, ValueError):
        return False
    fields = [(name, spec or "") for name, spec in parts if name is not None]
    return bool(fields) and all(re.fullmatch(r"\w*", n) and "{" not in s for n, s in fields)


def _dump(*arrays: np.ndarray, folder: str, names: tuple[str, ...]) -> tuple[()]:
    with _dump_lock:
        os.makedirs(folder or ".", exist_ok=True)
        earlier = (re.match(r"(\d{6,})_.*\.npy$", file) for file in os.listdir(folder or "."))
        number = 1 + max((int(match[1]) for match in earlier if match), default=-1)
        for name, array in zip(names, arrays):
            stem = f"{number:06}_" + "_".join(re.findall(r"\w+", name))
            while (file := Path(folder, f"{stem}.npy")).exists():  # two names may reduce to one
                stem += "_"
            np.save(file, array.astype(np.float32) if array.dtype == dtypes.bfloat16 else array)
    return ()


def _effect(name: str, host: Callable[..., Any], places: Callable[..., int], **attrs: Any) -> Op:
    def infer(*specs: TensorSpec, **given: Any) -> tuple[()]:
        demand(len(specs) == places(**given), f"it has no place for {len(specs)} tensors")
        return ()

    return Op(name, infer, attrs=attrs, multiple=True, effect=True, host=host)


print_op = _effect("print", _print, lambda text: text.slots, text=Template)
dump_op = _effect(
    "dump", _dump, lambda folder, names: len(names), folder=str, names=tuple[str, ...]
)
