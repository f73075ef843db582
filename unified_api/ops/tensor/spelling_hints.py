"""Errors that give our spelling of a name from NumPy, JAX or PyTorch, such as `ua.jit`.

In the two tables, each key lists other libraries' names, separated by spaces, and its value is what
to write here.
"""

import contextlib
import dis
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn, final

# For attributes of `ua` and its modules. A name that is merely in another module needs no entry.
FUNCTIONS = {
    # Transforms and control flow
    "jit compile": "ua.function",
    "disable_jit": "ua.eager()",
    "make_jaxpr": "ua.function(f).trace(*args)",
    "jacfwd jacrev": "ua.jacobian",
    "checkpoint": "ua.remat",
    "vectorize": "ua.vmap",
    "custom_vjp": "ua.custom_gradient",
    "custom_jvp pure_callback": "ua.custom_op",
    "custom_root": "ua.fixed_point",
    "gradcheck check_grads": "ua.check_gradients",
    "detach no_grad": "ua.stop_gradient(x)",
    "fori_loop": "ua.scan or ua.while_loop",
    "tree_map": "ua.tree.map",
    "tree_leaves": "ua.tree.leaves",
    "tree_util": "ua.tree",
    # Making and arranging
    "array tensor as_tensor from_numpy constant": "ua.asarray",
    "ndarray Array": "ua.Tensor",
    "Parameter": "ua.Variable",
    "ShapeDtypeStruct": "ua.TensorSpec",
    "bool_": "ua.bool",
    "cast": "ua.astype",
    "identity": "ua.eye",
    "cat": "ua.concat",
    "hstack vstack": "ua.concat or ua.stack, with an axis",
    "column_stack": "ua.stack(arrays, axis=1)",
    "unbind": "ua.unstack",
    "chunk": "ua.split",
    "unsqueeze": "ua.expand_dims",
    "permute": "ua.permute_dims",
    "movedim": "ua.moveaxis",
    "ravel flatten": "ua.reshape(x, -1)",
    "repeat_interleave": "ua.repeat",
    "gather take_along_dim": "ua.take_along_axis",
    "index_select": "ua.take",
    "diag": "ua.linalg.diagonal(matrix), or ua.eye(n) * vector",
    # Elementwise
    "arccos": "ua.acos",
    "arccosh": "ua.acosh",
    "arcsin": "ua.asin",
    "arcsinh": "ua.asinh",
    "arctan": "ua.atan",
    "arctan2": "ua.atan2",
    "arctanh": "ua.atanh",
    "absolute fabs": "ua.abs",
    "power": "ua.pow",
    "mod": "ua.remainder",
    "mul": "ua.multiply",
    "sub": "ua.subtract",
    "div true_divide": "ua.divide",
    "neg": "ua.negative",
    "rsqrt": "1 / ua.sqrt(x)",
    "conjugate": "ua.conj",
    "angle": "ua.atan2(x.imag, x.real)",
    "around rint": "ua.round",
    "clamp": "ua.clip",
    "invert bitwise_not": "ua.bitwise_invert",
    "left_shift": "ua.bitwise_left_shift",
    "right_shift": "ua.bitwise_right_shift",
    "expit": "ua.nn.sigmoid",
    "swish": "ua.nn.silu",
    "logsigmoid log_expit": "ua.nn.log_sigmoid",
    "lgamma loggamma": "ua.special.gammaln",
    "psi": "ua.special.digamma",
    # Reductions and products
    "cumsum": "ua.cumulative_sum",
    "cumprod": "ua.cumulative_prod",
    "amax reduce_max": "ua.max",
    "amin reduce_min": "ua.min",
    "reduce_sum": "ua.sum",
    "reduce_mean": "ua.mean",
    "topk": "ua.top_k",
    "unique": "ua.unique_values",
    "segment_sum index_add scatter_add": "x.at[indices].add(values)",
    "segment_max": "x.at[indices].max(values)",
    "allclose": "ua.testing.assert_close",
    "dot mm bmm": "ua.matmul",
    "inner vdot": "ua.vecdot",
    "norm": "ua.linalg.vector_norm or ua.linalg.matrix_norm",
    "inverse": "ua.linalg.inv",
    "matrix_exp": "ua.linalg.expm",
    "triangular_solve": "ua.linalg.solve_triangular",
    "cholesky_solve": "ua.linalg.cho_solve",
    **{
        f"{name}2": f"ua.fft.{name}n(x, axes=(-2, -1))" for name in ("fft", "ifft", "rfft", "irfft")
    },
    # Networks and random numbers
    "cross_entropy": "ua.nn.sparse_softmax_cross_entropy",
    "binary_cross_entropy_with_logits": "ua.nn.sigmoid_cross_entropy",
    "scaled_dot_product_attention dot_product_attention": "ua.nn.attention",
    "max_pool2d": "ua.nn.max_pool",
    "avg_pool2d": "ua.nn.avg_pool",
    "key PRNGKey default_rng seed manual_seed": "ua.random.Generator(seed)",
    "randn normal": "ua.random.Generator(seed).normal",
    "rand uniform": "ua.random.Generator(seed).uniform",
    "randint": "ua.random.Generator(seed).integers",
}

# For attributes of tensors and variables.
METHODS = {
    "detach": "ua.stop_gradient(x)",
    "numpy": "np.asarray(x)",
    "backward grad requires_grad_": "ua.grad(f)(x), or a ua.GradientTape",
    "to": "x.astype(dtype) or x.to_device(device)",
    "cpu cuda": "x.to_device(device)",
    "float double long": "x.astype(dtype)",
    "view": "x.reshape(shape)",
    "permute": "x.transpose(axes)",
    "numel": "x.size",
    "dim": "x.ndim",
    "copy clone": "ua.asarray(x, copy=True)",
    "dot": "x @ y",
    "unsqueeze": "ua.expand_dims(x, axis)",
    "expand": "ua.broadcast_to(x, shape)",
    "masked_fill": "ua.where(mask, value, x)",
    "cumsum": "ua.cumulative_sum(x, axis)",
    "cumprod": "ua.cumulative_prod(x, axis)",
    "clamp": "x.clip(low, high)",
    "topk": "ua.top_k(x, k)",
    "norm": "ua.linalg.vector_norm(x)",
    "softmax": "ua.nn.softmax(x)",
    "conjugate": "x.conj()",
    **{name: f"ua.{name}(x)" for name in ("abs", "argsort", "exp", "log", "sqrt")},
}

# The modules to search for a name that was looked up in the wrong place.
_MODULES = ("nn", "linalg", "special", "fft")


def suggestion(name: str) -> str | None:
    """Return what to write for a name that one of our modules lacks, or `None` if nothing fits."""
    package = sys.modules["unified_api"]
    if name in package.__all__:
        return f"ua.{name}"
    for module in _MODULES:
        if name in getattr(vars(package).get(module), "__all__", ()):
            return f"ua.{module}.{name}"
    return next((ours for theirs, ours in FUNCTIONS.items() if name in theirs.split()), None)


def no_attribute(module: str, name: str) -> Exception:
    """Return the error for a module's `__getattr__` to raise, with any suggestion for the name."""
    message = f"module {module!r} has no attribute {name!r}"
    ours = None if name.startswith("_") else suggestion(name)
    if ours is None:
        return AttributeError(message)
    caller = sys._getframe(1).f_back  # past the module's `__getattr__`
    if caller and caller.f_code.co_code[caller.f_lasti] == dis.opmap["IMPORT_FROM"]:
        # Python would replace an AttributeError by an ImportError of its own.
        return ImportError(f"cannot import name {name!r} from {module!r}; use {ours}", name=module)
    return AttributeError(f"{message}; use {ours}", name=name)  # so Python adds no guess of its own


def add_suggestions(module: ModuleType) -> None:
    """Give a module a `__getattr__` that tries any existing one, and then raises `no_attribute`."""
    existing: Callable[[str], Any] | None = vars(module).get("__getattr__")

    def find(name: str) -> Any:
        if existing is not None:
            with contextlib.suppress(AttributeError):
                return existing(name)
        raise no_attribute(module.__name__, name)

    vars(module)["__getattr__"] = find


@final
class MissingAttribute:
    """A descriptor that raises `AttributeError`, with our spelling, for a method that we lack.

    A `__getattr__` on the class would do the same, but would slow the reading of every attribute.
    """

    def __init__(self, name: str, ours: str) -> None:
        self._name = name
        self._ours = ours
        self.__doc__ = f"There is no such attribute; use {ours}."

    def __get__(self, instance: object, owner: type) -> NoReturn:
        message = f"{owner.__name__!r} object has no attribute {self._name!r}; use {self._ours}"
        raise AttributeError(message, name=self._name)
