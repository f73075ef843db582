"""Finding the classes and functions that old pickles name, wherever they are now.

A pickle names each class and function by its module. Today a public object's module is its
*facade*, the public module that exports it, which never moves. Earlier releases named the private
module that defined the object. All the module names in these tables are relative to `unified_api`,
which is itself written as the empty string.
"""

import functools
import importlib
import sys
import types
from typing import Any

# For each facade, the modules that once defined some of its names, and no longer do.
_FORMER_HOMES = {
    "": """
        backend context dlpack dtype_info op spec tensor variable
        ops.casting ops.dlpack ops.dtype_info ops.indexing
        tracing.builder tracing.control tracing.custom_gradient tracing.custom_op tracing.function
        tracing.modes
    """,
    "debug": "tracing.effects tracing.numerics",
    "linalg": "ops.factorizations ops.least_squares ops.norms ops.solving",
    "nn": """
        modules.convolution modules.layers
        ops.activations ops.attention ops.convolution ops.layers ops.losses
    """,
    "optim": "modules.optimizers",
    "random": "ops.generator",
    "tree": "structure",
}

# The old and the new `module:name` of each object that the table above cannot find. Such an object
# is private, is in another facade than the rest of its old module, or has been renamed.
_MOVED = {
    "dtype_info:FloatInfo": "ops.tensor.dtype_info:FloatInfo",
    "dtype_info:IntegerInfo": "ops.tensor.dtype_info:IntegerInfo",
    "inspection:NamespaceInfo": ":__array_namespace_info__",
    "modules.optimizers:_Parameters": "modules.optimizers.parameters:Parameters",
    "op:_find": "core.context:_find",
    "ops.dtype_info:FloatInfo": "ops.tensor.dtype_info:FloatInfo",
    "ops.dtype_info:IntegerInfo": "ops.tensor.dtype_info:IntegerInfo",
    "ops.factorizations:EigResult": "ops.linalg.factorizations:EigResult",
    "ops.factorizations:QRResult": "ops.linalg.factorizations:QRResult",
    "ops.factorizations:SVDResult": "ops.linalg.factorizations:SVDResult",
    "ops.generator:Stream": "ops.random.generator:Stream",
    "ops.generator:dropout": "nn:dropout",
    "ops.inspection:NamespaceInfo": ":__array_namespace_info__",
    "ops.least_squares:LstsqResult": "ops.linalg.least_squares:LstsqResult",
    "ops.solving:SlogdetResult": "ops.linalg.solving:SlogdetResult",
    "random:dropout": "nn:dropout",
    "source:Location": "core.source:Location",
    "spec:UnknownShapeError": "core.spec:UnknownShapeError",
    "structure:map_leaves": "tree:map",
    "tracing.custom_gradient:CustomGradient": "tracing.nested.custom_gradient:CustomGradient",
    "tracing.custom_op:CustomOp": "tracing.nested.custom_op:CustomOp",
    "tracing.graph:TracingContext": ":TracingContext",
}


def install() -> None:
    """Give each module in the tables a `__getattr__` that finds its former names.

    A module that no longer exists gets an empty stand-in in `sys.modules`, which is where `pickle`
    looks. The stand-in is not set as an attribute of its package. A module that does exist must
    have been imported by now, or the stand-in would hide it.
    """
    facades = {old: facade for facade, homes in _FORMER_HOMES.items() for old in homes.split()}
    for old in {*facades, *(key.partition(":")[0] for key in _MOVED)}:
        full_name = _full_name(old)
        module = sys.modules.setdefault(full_name, types.ModuleType(full_name))
        vars(module)["__getattr__"] = functools.partial(_find, old, facades.get(old))


def _find(old: str, facade: str | None, name: str) -> Any:
    """Return what the module `old` once called `name`. `facade` now exports its public names."""
    if new := _MOVED.get(f"{old}:{name}"):
        module, _, new_name = new.partition(":")
        return getattr(importlib.import_module(_full_name(module)), new_name)
    if facade is not None:
        public = importlib.import_module(_full_name(facade))
        if name in public.__all__:
            return getattr(public, name)
    raise AttributeError(f"module {_full_name(old)!r} has no attribute {name!r}")


def _full_name(module: str) -> str:
    return f"unified_api.{module}" if module else "unified_api"
