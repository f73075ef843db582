"""The core, on which everything else is built: tensors, ops, contexts, programs and backends.

To read it, start with context.py, where an `Op` is sent to the current context. immediate.py has
the context that runs ops at once, and layer.py has the contexts that wrap another context, as a
gradient tape does. program.py has the flat form of a traced function, lowering.py simplifies that
form, and backend.py says what a backend must do to run it.

The core finds backends by name, and imports none. The only op that it declares is `call`, though
immediate.py knows `stop_gradient` by its name. It does know of the libraries that share memory with
tensors (memory.py), and of a user's own `jax.jit` around our code (jax_traces.py).
"""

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
