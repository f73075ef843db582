"""`custom_op`: opaque NumPy code as an op that runs in every mode."""

import contextvars
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, final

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


class CustomOp:
    """What `custom_op` returns. Positional arguments are tensors, and keywords are static."""

    _run_by_traces = ("infer", "backward", "jvp", "jax")  # so guards follow what these read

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
                "custom_op: `vjp` and `backward` are two forms of one rule; give one"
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
        return self.kernel, self.vjp, self.infer, self.backward, self.jvp

    def __call__(self, *args: Data, **attrs: object) -> Any:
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
        if len(outputs) == 1 and not self._specs([x.spec for x in inputs], options)[1]:
            return outputs[0]
        return outputs

    def _scalar_dtype(self, x: Any, operands: Sequence[Any]) -> dtypes.DType:
        """A Python number is weak. But unless the op is elementwise, an integer may be an index."""
        arrays = [other for other in operands if not scalar_type(other)]
        if self.infer is None:
            return common_dtype([x, *arrays])
        integral = scalar_type(x) in (bool, int)
        return common_dtype([x, *(a for a in arrays if a.spec.inexact and not integral)])

    def _specs(
        self, specs: Sequence[TensorSpec], options: Template
    ) -> tuple[tuple[TensorSpec, ...], bool]:
        """The output specs, and whether they come as a tuple."""
        if self.infer is None:
            shape = broadcast_shape(*[spec.shape for spec in specs])
            return (make_spec(shape, common_dtype([spec.dtype for spec in specs])),), False
        inferred = self.infer(*specs, **options.fill())
        several = isinstance(inferred, tuple | list)
        found = tuple(inferred) if several else (inferred,)
        known = all(spec.static for spec in specs)
        if not all(isinstance(x, TensorSpec) and (x.static or not known) for x in found):
            raise ArgumentTypeError(
                f"`infer` of {self.name!r} must return a ua.TensorSpec with every size known, or a "
                f"tuple of them; got {inferred!r}"
            )
        return found, several

    def __repr__(self) -> str:
        return repr(self.name)


class JointOp(CustomOp, ABC):
    """A custom op of our own making, whose rule is told which gradients are wanted."""

    @abstractmethod
    def pull_back(
        self, gs: Sequence[Tensor | None], ys: Tensors, xs: Tensors, wanted: Any, **options: Any
    ) -> list[Tensor | None]:
        """As a formula of `define_joint`."""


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
    """An op from NumPy code, such as SciPy, Numba or C. It runs in every mode.

    `kernel(*arrays, **attrs)` returns an array or a tuple of them. `vjp(g, *arrays, **attrs)`
    returns a gradient or `None` for each array, and is handed the kernel's results too if it has
    a keyword parameter `outputs`. `infer(*specs, **attrs)` gives the specs of the results; by
    default there is one, as for an elementwise op. Under XLA the kernel is a host callback, unless
    `jax` gives one in `jax.numpy`, and `torch` gives one for that backend's tensors. `surrogate`
    tells the checker that `vjp` is meant to be untrue.

    `backward` is `vjp` written in ua's ops, so that it compiles, maps and differentiates.
    `jvp(tangents, *inputs, **attrs)` is the forward rule, in ua's ops too: from a tangent for each
    input to one for each result. Either of the two serves for both directions.

    >>> cube = ua.custom_op(lambda x: x**3, vjp=lambda g, x: (3 * g * x**2,))
    >>> ua.grad(cube)(2.0)
    Tensor(12., dtype=float64)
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
    return rule is not None and any(p.name == "outputs" for p in parameters_of(rule))


def _run_kernel(*arrays: np.ndarray, op: CustomOp, options: Template) -> list[np.ndarray]:
    specs, _ = op._specs([make_spec(x.shape, x.dtype) for x in arrays], options)
    results = _call_isolated(op.kernel, list(map(_read_only_copy, arrays)), options.fill())
    results = [np.array(y) for y in (results if isinstance(results, tuple) else (results,))]
    check_results(op, "kernel", results, specs)
    return results


def check_results(
    op: CustomOp, role: str, results: Sequence[Any], specs: Sequence[TensorSpec]
) -> None:
    """Raise unless a kernel gave what `infer` promised."""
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
    assert op.vjp is not None
    arrays = tuple(map(_read_only_copy, arrays))
    inputs, attrs = arrays[results : results + len(wanted)], options.fill()
    _, several = op._specs([make_spec(x.shape, x.dtype) for x in inputs], options)
    if op._wants_outputs:
        attrs["outputs"] = arrays[-results:] if several else arrays[-1]
    gradients = _call_isolated(op.vjp, (arrays[:results] if several else arrays[0], *inputs), attrs)
    if not isinstance(gradients, tuple | list):
        gradients = (gradients,)
    if len(gradients) != len(inputs):
        raise GradientError(
            f"{op.name}: the vjp returned {len(gradients)} gradients for {len(inputs)} arguments; "
            "return a tuple with one for each, and None for those that have none"
        )
    broadcast = arrays[0].shape if op.infer is None else None
    chosen = [i for i, want in enumerate(wanted) if want]
    return [_fitted(op, i, gradients[i], inputs[i], broadcast) for i in chosen]


def _fitted(
    op: CustomOp, index: int, gradient: Any, x: np.ndarray, broadcast: tuple[int, ...] | None
) -> np.ndarray:
    """A gradient in the shape and dtype of its argument, summed back if that was broadcast."""
    array = np.zeros_like(x) if gradient is None else np.asarray(gradient)
    if array.shape != x.shape:
        if array.shape != broadcast:
            raise ShapeError(
                f"{op.name}: the vjp returned a gradient of shape {array.shape} for argument "
                f"{index}, which has shape {x.shape}"
            )
        sizes = (1,) * (array.ndim - x.ndim) + x.shape
        array = array.sum(tuple(i for i, n in enumerate(sizes) if n == 1)).reshape(x.shape)
    with np.errstate(all="ignore"):
        return np.array(array if x.dtype in dtypes.COMPLEX else array.real, x.dtype)


def _call_isolated(function: Code, args: Sequence[Any], attrs: dict[str, Any]) -> Any:
    """Call user code as XLA's callback thread would: in no context."""

    def call() -> Any:
        with np.errstate(all="ignore"), _NoTrainedVariables():
            return function(*args, **attrs)

    return contextvars.Context().run(call)


@final
class _NoTrainedVariables(LocalVariablesLayer):
    """Refuses to let a kernel read a variable behind the back of every tape and graph."""

    def read(self, variable: Cell) -> Tensor:
        is_trained = variable.spec.inexact and getattr(variable, "trainable", False)
        if is_trained and variable not in self.local_variables:
            raise GradientError(
                "a custom op's kernel reads a trainable Variable, which would get no gradient "
                "from it. Pass the variable to the op as an argument, or set trainable=False."
            )
        return self.parent.read(variable)


def _read_only_copy(array: np.ndarray) -> np.ndarray:
    """A copy, since C code, PyTorch, `ufunc.at` and SciPy's `overwrite_a` ignore the flag."""
    copy = np.array(array)
    copy.flags.writeable = False
    return copy


def _infer(*specs: TensorSpec, op: CustomOp, options: Template) -> Sequence[TensorSpec]:
    demand(options.structure.type is dict, "its options must be a dict")
    return op._specs(specs, options)[0]


def _infer_vjp(
    *specs: TensorSpec, op: CustomOp, options: Template, results: int, wanted: Sequence[bool]
) -> list[TensorSpec]:
    demand(op.vjp is not None, f"the custom op {op!r} was saved with a vjp, but now has none")
    inputs = specs[results : results + len(wanted)]
    ys = _infer(*inputs, op=op, options=options)
    expected = [*ys, *inputs, *(ys if op._wants_outputs else ())]
    fits = len(specs) == len(expected) and all(map(TensorSpec.is_compatible, specs, expected))
    demand(fits and results == len(ys), f"its inputs do not fit the custom op {op!r}")
    return [spec for spec, want in zip(inputs, wanted) if want]


_ATTRS = {"op": CustomOp, "options": Template}
custom_op_op = Op("custom_op", _infer, attrs=_ATTRS, multiple=True, host=_run_kernel)
# Inputs: a cotangent for each result, the op's inputs, and its results if the vjp wants them.
_VJP_ATTRS = _ATTRS | {"results": int, "wanted": tuple[bool, ...]}
custom_vjp_op = Op("custom_vjp", _infer_vjp, attrs=_VJP_ATTRS, multiple=True, host=_run_vjp)
