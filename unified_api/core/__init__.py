"""What everything else is built on. It knows no backend, and no op but `call`."""

from unified_api.core.attributes import Attrs, Ints
from unified_api.core.backend import Backend, Kernel
from unified_api.core.context import OPS, Op, current
from unified_api.core.dtypes import DType
from unified_api.core.immediate import ImmediateContext
from unified_api.core.layer import Layer
from unified_api.core.program import Node, Program
from unified_api.core.spec import TensorSpec, make_spec
from unified_api.core.tensor import Array, Operand, Tensor, Tensors
from unified_api.core.types import Axes, Data, Device, DTypeLike, Size, Sizes, Tree

# fmt: off
__all__ = [
    "OPS",
    "Array",
    "Attrs",
    "Axes",
    "Backend",
    "DType",
    "DTypeLike",
    "Data",
    "Device",
    "ImmediateContext",
    "Ints",
    "Kernel",
    "Layer",
    "Node",
    "Op",
    "Operand",
    "Program",
    "Size",
    "Sizes",
    "Tensor",
    "TensorSpec",
    "Tensors",
    "Tree",
    "current",
    "make_spec",
]
