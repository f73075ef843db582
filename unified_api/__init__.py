"""Write a model once; run it eagerly or traced, on any backend, with checked gradients."""

import importlib as _importlib
import typing as _typing
from math import e, inf, nan, pi

from unified_api import debug, errors, fft, linalg, nn, optim, random, special, tree
from unified_api._migration import names as _moved_names
from unified_api.bridges import from_jax, from_torch
from unified_api.core import Backend, ImmediateContext, Node, Op, Program, Tensor, TensorSpec
from unified_api.core.context import AbstractContext
from unified_api.core.dtypes import (
    bfloat16, bool, complex64, complex128, float16, float32, float64, int8, int16, int32, int64,
    uint8, uint16, uint32, uint64,
)  # fmt: skip
from unified_api.core.facades import publish as _publish
from unified_api.gradients import rules as _rules  # noqa: F401
from unified_api.gradients.remat import remat
from unified_api.gradients.tape import GradientTape
from unified_api.gradients.transforms import grad, hessian, jacobian, jvp, value_and_grad, vjp
from unified_api.ops import composites as _composites  # noqa: F401
from unified_api.ops.tensor import methods as _methods  # noqa: F401
from unified_api.ops.partial import size_rules as _sizes  # noqa: F401
from unified_api.ops.tensor import spelling_hints as _spellings
from unified_api.ops.arranging import flip, pad, repeat, roll, split, tile
from unified_api.ops.tensor.casting import asarray, astype
from unified_api.ops.creation import (
    arange, empty, empty_like, eye, full, full_like, linspace, meshgrid, ones, ones_like, tril,
    triu, zeros, zeros_like,
)  # fmt: skip
from unified_api.ops.cumulative import cumulative_prod, cumulative_sum, diff
from unified_api.ops.tensor.dlpack import from_dlpack
from unified_api.ops.tensor.dtype_info import can_cast, finfo, iinfo, isdtype, result_type
from unified_api.ops.einsum import einsum, tensordot
from unified_api.ops.elementwise import (
    abs, acos, acosh, add, asin, asinh, atan, atan2, atanh, bitwise_and, bitwise_invert,
    bitwise_left_shift, bitwise_or, bitwise_right_shift, bitwise_xor, ceil, clip, conj, copysign,
    cos, cosh, divide, divide_no_nan, equal, erf, exp, expm1, floor, floor_divide, greater,
    greater_equal, hypot, imag, isfinite, isinf, isnan, less, less_equal, log, log1p, log2, log10,
    logaddexp, logical_and, logical_not, logical_or, logical_xor, maximum, minimum, multiply,
    negative, nextafter, not_equal, positive, pow, real, reciprocal, remainder, round, sign,
    signbit, sin, sinh, sqrt, square, subtract, tan, tanh, trunc, where,
)  # fmt: skip
from unified_api.ops.indexing.reads import take, take_along_axis
from unified_api.ops.tensor.namespace_info import API_VERSION as __array_api_version__
from unified_api.ops.tensor.namespace_info import NamespaceInfo as __array_namespace_info__
from unified_api.ops.manipulation import (
    broadcast_arrays, broadcast_shapes, broadcast_to, concat, concatenate, expand_dims, moveaxis,
    permute_dims, reshape, squeeze, stack, swapaxes, transpose, unstack,
)  # fmt: skip
from unified_api.ops.markers import stop_gradient
from unified_api.ops.products import matmul, matrix_transpose, vecdot
from unified_api.ops.reductions import (
    all, any, argmax, argmin, count_nonzero, max, mean, min, prod, sum,
)  # fmt: skip
from unified_api.ops.sets import (
    isin, nonzero, unique_all, unique_counts, unique_inverse, unique_values,
)  # fmt: skip
from unified_api.ops.shapes import ensure_shape, shape
from unified_api.ops.sorting import argsort, searchsorted, sort, top_k
from unified_api.ops.special import sinc
from unified_api.ops.statistics import logsumexp, std, var
from unified_api.ops.variable import Variable
from unified_api.tracing.batching.vmap import vmap
from unified_api.tracing.function.compiled import eager, function
from unified_api.tracing.function.modes import Mode, modes, run
from unified_api.tracing.graph import Graph
from unified_api.tracing.tracing_context import TracingContext
from unified_api.tracing.nested.control import cond, scan, switch, while_loop
from unified_api.tracing.nested.custom_gradient import custom_gradient
from unified_api.tracing.nested.custom_op import custom_op
from unified_api.tracing.nested.fixed_point import fixed_point

newaxis = None

_moved_names.install()  # lets old pickles find the classes and functions that have moved

# Make the error for a missing name in these modules suggest our spelling of it.
for _module in (fft, linalg, nn, random, special):
    _spellings.add_suggestions(_module)

# What a model does not need in order to run is imported on first use.
if _typing.TYPE_CHECKING:
    from unified_api import export, testing
    from unified_api.gradients.checker import (
        GradientReport, Verdict, check_gradients, gradient_report, numerical_gradient,
    )  # fmt: skip
    from unified_api.tracing.files.reader import load
    from unified_api.tracing.files.state import load_state, save_state
    from unified_api.tracing.files.writer import save
else:
    _LATER = {
        "gradients.checker": (
            "GradientReport Verdict check_gradients gradient_report numerical_gradient"
        ),
        "tracing.files.reader": "load",
        "tracing.files.state": "load_state save_state",
        "tracing.files.writer": "save",
    }

    def __getattr__(name):
        if name in ("export", "testing"):
            return _importlib.import_module(f"{__name__}.{name}")
        for module, names in _LATER.items():
            if name in names.split():
                globals()[name] = getattr(_importlib.import_module(f"{__name__}.{module}"), name)
                _publish(__name__, globals(), [name])
                return globals()[name]
        raise _spellings.no_attribute(__name__, name)

    def __dir__():
        return __all__


__all__ = [
    "AbstractContext", "Backend", "GradientReport", "GradientTape", "Graph", "ImmediateContext",
    "Mode", "Node", "Op", "Program", "Tensor", "TensorSpec", "TracingContext", "Variable",
    "Verdict", "__array_api_version__", "__array_namespace_info__", "abs", "acos", "acosh", "add",
    "all", "any", "arange", "argmax", "argmin", "argsort", "asarray", "asin", "asinh", "astype",
    "atan", "atan2", "atanh", "bfloat16", "bitwise_and", "bitwise_invert", "bitwise_left_shift",
    "bitwise_or", "bitwise_right_shift", "bitwise_xor", "bool", "broadcast_arrays",
    "broadcast_shapes", "broadcast_to", "can_cast", "ceil", "check_gradients", "clip", "complex64",
    "complex128", "concat", "concatenate", "cond", "conj", "copysign", "cos", "cosh",
    "count_nonzero", "cumulative_prod", "cumulative_sum", "custom_gradient", "custom_op", "debug",
    "diff", "divide", "divide_no_nan", "e", "eager", "einsum", "empty", "empty_like",
    "ensure_shape", "equal", "erf", "errors", "exp", "expand_dims", "expm1", "export", "eye", "fft",
    "finfo", "fixed_point", "flip", "float16", "float32", "float64", "floor", "floor_divide",
    "from_dlpack", "from_jax", "from_torch", "full", "full_like", "function", "grad",
    "gradient_report", "greater", "greater_equal", "hessian", "hypot", "iinfo", "imag", "inf",
    "int8", "int16", "int32", "int64", "isdtype", "isfinite", "isin", "isinf", "isnan", "jacobian",
    "jvp", "less", "less_equal", "linalg", "linspace", "load", "load_state", "log", "log1p", "log2",
    "log10", "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor", "logsumexp",
    "matmul", "matrix_transpose", "max", "maximum", "mean", "meshgrid", "min", "minimum", "modes",
    "moveaxis", "multiply", "nan", "negative", "newaxis", "nextafter", "nn", "nonzero", "not_equal",
    "numerical_gradient", "ones", "ones_like", "optim", "pad", "permute_dims", "pi", "positive",
    "pow", "prod", "random", "real", "reciprocal", "remainder", "remat", "repeat", "reshape",
    "result_type", "roll", "round", "run", "save", "save_state", "scan", "searchsorted", "shape",
    "sign", "signbit", "sin", "sinc", "sinh", "sort", "special", "split", "sqrt", "square",
    "squeeze", "stack", "std", "stop_gradient", "subtract", "sum", "swapaxes", "switch", "take",
    "take_along_axis", "tan", "tanh", "tensordot", "testing", "tile", "top_k", "transpose", "tree",
    "tril", "triu", "trunc", "uint8", "uint16", "uint32", "uint64", "unique_all", "unique_counts",
    "unique_inverse", "unique_values", "unstack", "value_and_grad", "var", "vecdot", "vjp", "vmap",
    "where", "while_loop", "zeros", "zeros_like",
]  # fmt: skip

# Set each public object's `__module__` to its public module, which pickles and `help` then show.
_publish(__name__, globals(), __all__)
for _module in (debug, fft, linalg, nn, optim, random, special, tree):
    _publish(_module.__name__, vars(_module), _module.__all__)
