"""What everything else is built on. It knows no backend, and no op but `call`."""

from unified_api.core.attributes import Attrs, Ints
from unified_api.core.backend import Backend, Kernel, get_backend
from unified_api.core.context import OPS, Op, current
from unified_api.core.dtypes import DType
from unified_api.core.immediate import ImmediateContext, current_backend
from unified_api.core.layer import Layer
from unified_api.core.memory import with_own_memory
from unified_api.core.program import Node, Program
from unified_api.core.source import Location, user_line
from unified_api.core.spec import TensorSpec, broadcast_shape, make_spec, shapes_agree
from unified_api.core.static import Template
from unified_api.core.tensor import Array, Cell, Operand, Placeholder, Tensor, Tensors, WeakScalar
from unified_api.core.trees import flatten, leaves, map_leaves
from unified_api.core.types import Axes, Data, Device, DTypeLike, Size, Sizes, Tree
