"""`custom_op`, which turns a user's NumPy code into an op that runs in every mode.

All custom ops share the one op `custom_op`, which has the user's `CustomOp` as an attribute. It is
a host op: every backend can run it by calling back into Python with NumPy arrays. A second host op,
`custom_vjp`, runs a gradient that is written in NumPy. `gradients/rules/custom.py` chooses among
the user's derivative rules.
"""

import contextvars
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar, final, overload

import numpy as np

from unified_api._migration.objects import upgrade_custom_op
from unified_api.core import (
    Cell,
    Data,
    Op,
    Operand,
    Tensor,
    Tensors,
    TensorSpec,
    dtypes,
    make_spec,
    user_line,
)
from unified_api.core.spec import broadcast_shape
from unified_api.core.static import Template, split
from unified_api.errors import (
    ArgumentError,
    ArgumentTypeError,
    DTypeError,
    GradientError,
    ShapeError,
)
from unified_api.ops.inference import demand
from unified_api.ops.tensor.conversion import cast, common_dtype, scalar_type, to_tensor
from unified_api.tracing.callables import parameters_of
from unified_api.tracing.nested.local_variables import LocalVariablesLayer

Code: TypeAlias = Callable[..., Any]

# What a call of the op returns. Python's own `TypeVar` has no default before version 3.13.
if TYPE_CHECKING:
    import typing_extensions

    Result = typing_extensions.TypeVar("Result", covariant=True, default=Any)
else:
    Result = TypeVar("Result", covariant=True)


class CustomOp(Generic[Result]):
    """The function that `custom_op` returns. Its attributes are the arguments of `custom_op`."""

    kernel: Code
    infer: Code | None
    vjp: Code | None
    backward: Code | None
    jvp: Code | None
    jax: Code | None
    torch: Code | None

    # A trace may run these functions, so its guards must cover the Python state that they read.
    _run_by_traces = ("infer", "backward", "jvp", "jax")

    def __init__(
        self,
        kernel: Code,
        *,
        name: str | None = None,
        surrogate: bool = False,
        infer: Code | None = None,
        vjp: Code | None = None,
        backward: Code | None = None,
        jvp: Code | None = None,
        jax: Code | None = None,
        torch: Code | None = None,
    ) -> None:
        self.kernel = _require_callable("kernel", kernel)
        self.vjp = _callable_or_none("vjp", vjp)
        self.infer = _callable_or_none("infer", infer)
        self.jax = _callable_or_none("jax", jax)
        self.backward = _callable_or_none("backward", backward)
        self.jvp = _callable_or_none("jvp", jvp)
        self.torch = _callable_or_none("torch", torch)
        if self.vjp and self.backward:
            raise ArgumentError(
                "custom_op: `vjp` and `backward` are two forms of one rule, so pass only one"
            )
        self.name = str(name or getattr(self.kernel, "__name__", "custom_op"))
        self.surrogate = surrogate
        self.location = user_line()
        self._wants_outputs = wants_outputs(self.vjp)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        upgrade_custom_op(self)

    @property
    def meaning(self) -> tuple[Any, ...]:
        """The functions that define the op. Ops that share a name in a file must agree in these."""
        return self.kernel, self.vjp, self.infer, self.backward, self.jvp

    def __call__(self, *args: Data, **attrs: object) -> Result:
        """Apply the op. Positional arguments are its tensors, and keywords are static options."""
        options, tensors = split(attrs, Operand)
        if tensors:
            raise ArgumentTypeError(
                f"{self.name}: keywords are static, so pass tensors as positional arguments"
            )
        operands = [x if scalar_type(x) else to_tensor(x) for x in args]
        inputs: list[Any] = [
            cast(x, self._scalar_dtype(x, operands)) if scalar_type(x) else x for x in operands
        ]
        outputs = custom_op_op.apply(*inputs, op=self, options=options)
        result: Any = outputs
        if len(outputs) == 1:
            _, returns_tuple = self._specs([x.spec for x in inputs], options)
            result = outputs if returns_tuple else outputs[0]
        return result  # type: ignore[no-any-return]

    def _scalar_dtype(self, x: Any, operands: Sequence[Any]) -> dtypes.DType:
        """Return the dtype for the Python number `x`, which follows the tensors among `operands`.

        Unless the op is elementwise, an integer may be an index or a count, so it stays an integer.
        """
        tensors = [other for other in operands if not scalar_type(other)]
        if self.infer is None:
            return common_dtype([x, *tensors])
        if scalar_type(x) in (bool, int):
            return common_dtype([x])
        return common_dtype([x, *(tensor for tensor in tensors if tensor.spec.inexact)])

    def _specs(
        self, specs: Sequence[TensorSpec], options: Template
    ) -> tuple[tuple[TensorSpec, ...], bool]:
        """Return the output specs for these input specs, and whether the op returns a tuple."""
        if self.infer is None:
            shape = broadcast_shape(*[spec.shape for spec in specs])
            dtype = common_dtype([spec.dtype for spec in specs])
            return (make_spec(shape, dtype),), False
        inferred = self.infer(*specs, **options.fill())
        returns_tuple = isinstance(inferred, tuple | list)
        output_specs = tuple(inferred) if returns_tuple else (inferred,)
        has_unknown_input = not all(spec.static for spec in specs)
        for spec in output_specs:
            if not isinstance(spec, TensorSpec) or not (spec.static or has_unknown_input):
                raise ArgumentTypeError(
                    f"`infer` of {self.name!r} must return a ua.TensorSpec with every size known, "
                    f"or a tuple of them; got {inferred!r}"
                )
        return output_specs, returns_tuple

    def __repr__(self) -> str:
        return repr(self.name)


class JointOp(CustomOp, ABC):
    """A custom op that the library makes, such as a bridged JAX or PyTorch function.

    Its one rule gives the gradients of all inputs jointly. Unlike a user's rule, it is told which
    gradients are wanted, and it is known to be linear in the cotangents.
    """

    @abstractmethod
    def pull_back(
        self, gs: Sequence[Tensor | None], ys: Tensors, xs: Tensors, wanted: Any, **options: Any
    ) -> list[Tensor | None]:
        """Return a cotangent for each of the inputs `xs` that is `wanted`, and `None` for others.

        `gs` are the cotangents of the outputs `ys`, with `None` for an output that has none.
        """


@overload
def custom_op(
    kernel: Code,
    vjp: Code | None = None,
    infer: Callable[..., TensorSpec] | None = None,
    jax: Code | None = None,
    name: str | None = None,
    *,
    surrogate: bool = False,
    backward: Code | None = None,
    jvp: Code | None = None,
    torch: Code | None = None,
) -> CustomOp[Tensor]: ...
@overload
def custom_op(
    kernel: Code,
    vjp: Code | None = None,
    infer: Code | None = None,
    jax: Code | None = None,
    name: str | None = None,
    *,
    surrogate: bool = False,
    backward: Code | None = None,
    jvp: Code | None = None,
    torch: Code | None = None,
) -> CustomOp[Any]: ...
def custom_op(
    kernel: Code,
    vjp: Code | None = None,
    infer: Code | None = None,
    jax: Code | None = None,
    name: str | None = None,
    *,
    surrogate: bool = False,
    backward: Code | None = None,
    jvp: Code | None = None,
    torch: Code | None = None,
) -> CustomOp:
    """Make an op from NumPy code, such as a call of SciPy, Numba or C. It runs in every mode.

    The op takes tensors by position, and static options by keyword. Each function below receives
    those keywords too. `vjp`, `backward` and `jvp` also receive the kernel's result, if they have
    a parameter named `outputs`.

    Args:
        kernel: `kernel(*arrays)` returns an array, or a tuple of arrays. It gets read-only copies
            of the inputs. It should be pure, since a graph may skip a call or repeat it. Under
            `vmap` it is called for one example after another.
        vjp: The gradient, written in NumPy. `vjp(g, *arrays)` returns a tuple with a gradient, or
            `None`, for each input. `g` is the gradient with respect to the result, and is a tuple
            if the result is. This gives only first derivatives, in reverse mode.
        infer: `infer(*specs)` returns the `TensorSpec` of the result, or a tuple of specs. By
            default there is one result, with the inputs' broadcast shape and promoted dtype.
        jax: The kernel written in `jax.numpy`. Without it, the JAX backend calls back to `kernel`.
        name: The op's name in messages and saved graphs. By default it is the kernel's name.
        surrogate: Whether the gradient is meant to differ from the true one, as a straight-through
            estimator's does. The gradient checker then does not count that as a mistake.
        backward: Like `vjp`, but written in this library's ops. It can be compiled and mapped, and
            gives derivatives in both directions and to any order.
        jvp: The forward derivative, written in this library's ops. `jvp(tangents, *inputs)` takes a
            tuple with a tangent for each input, and returns a tangent for each result. It serves
            for reverse mode too, if there is no `vjp` or `backward`.
        torch: The kernel written in PyTorch, for the tensors of that backend.

    Returns:
        The op, which returns a tensor, or a tuple of tensors if `infer` returns a tuple. A call
        raises `ShapeError` or `DTypeError` if the kernel's result is not what `infer` says. It
        raises `GradientError` if the kernel reads a trainable `Variable`, which must be passed as
        an argument instead. So does asking for a derivative that the given rules do not cover.

    Raises:
        ArgumentTypeError: If one of the functions is not callable.
        ArgumentError: If both `vjp` and `backward` are given.

    Example:
        >>> cube = ua.custom_op(lambda x: x**3, vjp=lambda g, x: (3 * g * x**2,))
        >>> ua.grad(cube)(2.0)
        Tensor(12., dtype=float64)
        >>> cube = ua.custom_op(lambda x: x**3, backward=lambda g, x: (3 * g * x**2,))
        >>> ua.grad(ua.grad(cube))(5.0)
        Tensor(30., dtype=float64)
    """
    return CustomOp(
        kernel,
        name=name,
        surrogate=surrogate,
        infer=infer,
        vjp=vjp,
        backward=backward,
        jvp=jvp,
        jax=jax,
        torch=torch,
    )


def _require_callable(role: str, function: Code) -> Code:
    if not callable(function):
        raise ArgumentTypeError(f"custom_op: `{role}` must be callable, got {function!r}")
    return function


def _callable_or_none(role: str, function: Code | None) -> Code | None:
    return None if function is None else _require_callable(role, function)


def wants_outputs(rule: Code | None) -> bool:
    """Return whether a user's derivative rule asks for the kernel's result, as `outputs`."""
    return rule is not None and any(p.name == "outputs" for p in parameters_of(rule))


def _run_kernel(*arrays: np.ndarray, op: CustomOp, options: Template) -> list[np.ndarray]:
    """Run the user's kernel, and return checked copies of its results."""
    specs, _ = op._specs([make_spec(x.shape, x.dtype) for x in arrays], options)
    returned = _call_isolated(op.kernel, list(map(_read_only_copy, arrays)), options.fill())
    if not isinstance(returned, tuple):
        returned = (returned,)
    results = [np.array(y) for y in returned]
    check_results(op, "kernel", results, specs)
    return results


def check_results(
    op: CustomOp, role: str, results: Sequence[Any], specs: Sequence[TensorSpec]
) -> None:
    """Check that a kernel's results have the specs that `infer` gave. `role` names the kernel."""
    source = "`infer`" if op.infer else "the default `infer`, which is for elementwise ops,"
    prefix = f"{op.name}: the {role} returned"
    fix = "fix the kernel, or pass an `infer` that fits it"
    if len(results) != len(specs):
        raise ShapeError(f"{prefix} {len(results)} results but {source} gave {len(specs)}; {fix}")
    for y, spec in zip(results, specs):
        if y.shape != spec.shape:
            raise ShapeError(f"{prefix} shape {y.shape} but {source} gave {spec.shape}; {fix}")
        if y.dtype != spec.dtype:
            raise DTypeError(f"{prefix} {y.dtype} but {source} gave {spec.dtype}; {fix}")


def _run_vjp(
    *arrays: np.ndarray, op: CustomOp, options: Template, results: int, wanted: tuple[bool, ...]
) -> list[np.ndarray]:
    """Run the user's `vjp`, and return the gradients of the inputs that are `wanted`."""
    assert op.vjp is not None
    arrays = tuple(map(_read_only_copy, arrays))
    inputs_end = results + len(wanted)
    cotangents, inputs, outputs = arrays[:results], arrays[results:inputs_end], arrays[inputs_end:]
    _, returns_tuple = op._specs([make_spec(x.shape, x.dtype) for x in inputs], options)
    keywords = options.fill()
    if op._wants_outputs:
        keywords["outputs"] = outputs if returns_tuple else outputs[0]
    g = cotangents if returns_tuple else cotangents[0]
    gradients = _call_isolated(op.vjp, (g, *inputs), keywords)
    if not isinstance(gradients, tuple | list):
        gradients = (gradients,)
    if len(gradients) != len(inputs):
        raise GradientError(
            f"{op.name}: the vjp returned {len(gradients)} gradients for {len(inputs)} arguments; "
            "return a tuple with one for each, and None for those that have none"
        )
    elementwise_shape = cotangents[0].shape if op.infer is None else None
    return [
        _fit_gradient(op, index, gradients[index], inputs[index], elementwise_shape)
        for index, is_wanted in enumerate(wanted)
        if is_wanted
    ]


def _fit_gradient(
    op: CustomOp,
    index: int,
    gradient: Any,
    x: np.ndarray,
    elementwise_shape: tuple[int, ...] | None,
) -> np.ndarray:
    """Return the gradient of the argument `x`, at position `index`, in the shape and dtype of `x`.

    The `vjp` of an elementwise op may return the result's shape, `elementwise_shape`. That gradient
    is summed over the axes along which `x` was broadcast.
    """
    array = np.zeros_like(x) if gradient is None else np.asarray(gradient)
    if array.shape != x.shape:
        if array.shape != elementwise_shape:
            raise ShapeError(
                f"{op.name}: the vjp returned a gradient of shape {array.shape} for argument "
                f"{index}, which has shape {x.shape}"
            )
        padded_shape = (1,) * (array.ndim - x.ndim) + x.shape
        broadcast_axes = tuple(axis for axis, size in enumerate(padded_shape) if size == 1)
        array = array.sum(broadcast_axes).reshape(x.shape)
    with np.errstate(all="ignore"):
        return np.array(array if x.dtype in dtypes.COMPLEX else array.real, x.dtype)


def _call_isolated(function: Code, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Call a user's NumPy code outside every tape and trace, and with NumPy's warnings off.

    On JAX the code runs in a thread that has no context. This makes every other mode agree.
    """

    def call() -> Any:
        with np.errstate(all="ignore"), _NoTrainableReads():
            return function(*args, **keywords)

    return contextvars.Context().run(call)


@final
class _NoTrainableReads(LocalVariablesLayer):
    """Stops a kernel from reading a trainable variable, since no tape or graph would see that."""

    def read(self, variable: Cell) -> Tensor:
        is_trainable = variable.spec.inexact and getattr(variable, "trainable", False)
        if is_trainable and variable not in self.local_variables:
            raise GradientError(
                "a custom op's kernel reads a trainable Variable, which would get no gradient "
                "from it. Pass the variable to the op as an argument, or set trainable=False."
            )
        return self.parent.read(variable)


def _read_only_copy(array: np.ndarray) -> np.ndarray:
    """Return a copy of the array that is marked read-only.

    The mark alone would not protect a tensor, since C code, PyTorch, `ufunc.at` and SciPy's
    `overwrite_a` all ignore it.
    """
    copy = np.array(array)
    copy.flags.writeable = False
    return copy


def _infer(*specs: TensorSpec, op: CustomOp, options: Template) -> Sequence[TensorSpec]:
    demand(options.structure.type is dict, "its options must be a dict")
    output_specs, _ = op._specs(specs, options)
    return output_specs


def _infer_vjp(
    *specs: TensorSpec, op: CustomOp, options: Template, results: int, wanted: Sequence[bool]
) -> list[TensorSpec]:
    demand(op.vjp is not None, f"the custom op {op!r} was saved with a vjp, but now has none")
    inputs = specs[results : results + len(wanted)]
    outputs = _infer(*inputs, op=op, options=options)
    expected = [*outputs, *inputs]
    if op._wants_outputs:
        expected += outputs
    misfit = f"its inputs do not fit the custom op {op!r}"
    demand(results == len(outputs) and len(specs) == len(expected), misfit)
    demand(all(map(TensorSpec.is_compatible, specs, expected)), misfit)
    return [spec for spec, is_wanted in zip(inputs, wanted) if is_wanted]


# `options` holds the keyword arguments of the call.
custom_op_op = Op(
    "custom_op",
    _infer,
    attrs={"op": CustomOp, "options": Template},
    multiple=True,
    host=_run_kernel,
)
# Inputs: a cotangent for each of the custom op's `results`, then its inputs, and then its results
# if the `vjp` asks for them. `wanted` says for each input whether its gradient is an output.
custom_vjp_op = Op(
    "custom_vjp",
    _infer_vjp,
    attrs={"op": CustomOp, "options": Template, "results": int, "wanted": tuple[bool, ...]},
    multiple=True,
    host=_run_vjp,
)
