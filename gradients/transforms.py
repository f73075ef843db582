"""The public transforms that differentiate a function: `grad`, `vjp`, `jvp` and their kin.

`jvp` runs the function in forward mode. The others record it once, in a `Recording`.

Pickled transforms name `_grad` and `_value_and_grad`, so those keep their names and their module.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeVar, overload

from unified_api.core import Operand, Tensor, dtypes, with_own_memory
from unified_api.core.context import run_isolated
from unified_api.core.trees import flatten, leaves, leaves_like, map_leaves
from unified_api.core.types import ArrayLike, Data, P, R, Tree
from unified_api.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError
from unified_api.gradients.cotangents import filled
from unified_api.gradients.engine.forward import ForwardMode, Tangent
from unified_api.gradients.jacobians import Method, jacobian_at
from unified_api.gradients.recording import (
    AnyFunction,
    Recording,
    read_assigned,
    with_plain_tensors,
)
from unified_api.gradients.sources import (
    Argnums,
    argument_positions,
    as_source,
    is_differentiable,
    picks_several,
    with_new_identity,
)
from unified_api.gradients.tape import as_seed
from unified_api.ops.elementwise import isnan
from unified_api.ops.markers import require
from unified_api.ops.shapes import ensure_shape
from unified_api.ops.tensor.conversion import cast, is_array, to_tensor
from unified_api.ops.variable import Variable
from unified_api.tracing.arguments import Arguments
from unified_api.tracing.callables import Derived

Result = TypeVar("Result", covariant=True)
Aux = TypeVar("Aux")


class TensorFunction(Protocol[P, Result]):
    """A function whose first parameter is a tensor.

    This is a protocol because mypy would match any lambda to the equivalent `Callable`.
    """

    def __call__(self, x: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> Result: ...


class DerivativeFunction(Protocol[P, Result]):
    """A derivative of a `TensorFunction`, which also takes an array or a number as the tensor."""

    def __call__(self, x: ArrayLike | complex, /, *args: P.args, **kwargs: P.kwargs) -> Result: ...


# In each set of overloads, the result keeps the parameters of `f`. The derivative is known to be a
# tensor only if it is taken with respect to a first parameter that is a tensor.
@overload
def grad(  # type: ignore[overload-overlap]
    f: TensorFunction[P, Data], argnums: Literal[0] = 0, has_aux: Literal[False] = False
) -> DerivativeFunction[P, Tensor]: ...
@overload
def grad(  # type: ignore[overload-overlap]
    f: TensorFunction[P, tuple[Data, Aux]], argnums: Literal[0] = 0, *, has_aux: Literal[True]
) -> DerivativeFunction[P, tuple[Tensor, Aux]]: ...
@overload
def grad(
    f: Callable[P, tuple[Data, Aux]], argnums: Argnums = 0, *, has_aux: Literal[True]
) -> Callable[P, tuple[Any, Aux]]: ...
@overload
def grad(f: Callable[P, Tree], argnums: Argnums = 0, has_aux: bool = False) -> Callable[P, Any]: ...
def grad(f: AnyFunction, argnums: Argnums = 0, has_aux: bool = False) -> AnyFunction:
    """Return a function that computes the gradient of `f`, in reverse mode.

    A differentiated argument may be any tree of tensors, arrays, variables and Python floats, such
    as a dict of parameters or a module. Its gradient is a tree like it. A leaf that `f` does not
    use gets zeros. An integer, a variable that is not trainable, or any other leaf gets `None`.

    For a complex `z = x + iy` the gradient is `df/dx + i df/dy`, so subtracting it descends. This
    is PyTorch's convention, and the conjugate of JAX's.

    Args:
        f: A function that returns a real floating scalar.
        argnums: The position of the argument to differentiate with respect to, or a sequence of
            positions. Keyword arguments are never differentiated.
        has_aux: Whether `f` returns a pair `(value, aux)`, of which only `value` is differentiated.

    Returns:
        A function with the parameters of `f`. It returns the gradient, or a tuple of gradients if
        `argnums` is a sequence. With `has_aux`, it returns `(gradient, aux)`. That function raises
        the errors below.

    Raises:
        ShapeError: If `f` returns a tensor that is not a scalar.
        DTypeError: If `f` returns a tensor that is not real and floating, or if a chosen argument
            has no floating or complex leaf.
        ArgumentTypeError: If `f` returns no number or tensor or, with `has_aux`, no pair.
        ArgumentError: If `argnums` is out of range or repeats a position, or if a chosen argument
            has only variables that are not trainable.
        GradientError: If the gradient would pass through an op that has none, an assignment to a
            variable, or a conversion such as `float(x)`.

    Example:
        >>> ua.grad(lambda p: ua.sum(p["w"] ** 2))({"w": np.array([1.0, 2.0])})
        {'w': Tensor([2., 4.], dtype=float64)}
        >>> ua.grad(ua.multiply, argnums=(0, 1))(2.0, 5.0)
        (Tensor(5., dtype=float64), Tensor(2., dtype=float64))
    """
    return Derived(f, _grad, argnums, has_aux)


def _grad(f: AnyFunction, args: Any, kwargs: Any, argnums: Argnums, has_aux: bool) -> Any:
    """Compute `grad(f, argnums, has_aux)(*args, **kwargs)`."""
    result, gradients = _value_and_grad(f, args, kwargs, argnums, has_aux)
    if not has_aux:
        return gradients
    _, aux = result
    return gradients, aux


@overload
def value_and_grad(  # type: ignore[overload-overlap]
    f: TensorFunction[P, Data], argnums: Literal[0] = 0, has_aux: Literal[False] = False
) -> DerivativeFunction[P, tuple[Tensor, Tensor]]: ...
@overload
def value_and_grad(  # type: ignore[overload-overlap]
    f: TensorFunction[P, tuple[Data, Aux]], argnums: Literal[0] = 0, *, has_aux: Literal[True]
) -> DerivativeFunction[P, tuple[tuple[Tensor, Aux], Tensor]]: ...
@overload
def value_and_grad(
    f: Callable[P, Data], argnums: Argnums = 0, has_aux: Literal[False] = False
) -> Callable[P, tuple[Tensor, Any]]: ...
@overload
def value_and_grad(
    f: Callable[P, tuple[Data, Aux]], argnums: Argnums = 0, *, has_aux: Literal[True]
) -> Callable[P, tuple[tuple[Tensor, Aux], Any]]: ...
@overload
def value_and_grad(
    f: Callable[P, Tree], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[P, tuple[Any, Any]]: ...
def value_and_grad(f: AnyFunction, argnums: Argnums = 0, has_aux: bool = False) -> AnyFunction:
    """Return a function that computes both the value and the gradient of `f`, from one call of `f`.

    It takes the same arguments as `grad`, gives the same gradients, and raises the same errors.

    Args:
        f: A function that returns a real floating scalar.
        argnums: The position of the argument to differentiate with respect to, or a sequence of
            positions, for which the gradient is a tuple.
        has_aux: Whether `f` returns a pair `(value, aux)`, of which only `value` is differentiated.

    Returns:
        A function with the parameters of `f`. It returns `(value, gradient)` or, with `has_aux`,
        `((value, aux), gradient)`.

    Example:
        >>> ua.value_and_grad(lambda x: x * x)(3.0)
        (Tensor(9., dtype=float64), Tensor(6., dtype=float64))
        >>> (value, aux), gradient = ua.value_and_grad(lambda x: (x * x, "log"), has_aux=True)(3.0)
        >>> aux
        'log'
    """
    return Derived(f, _value_and_grad, argnums, has_aux)


def _value_and_grad(f: AnyFunction, args: Any, kwargs: Any, argnums: Argnums, has_aux: bool) -> Any:
    """Compute `value_and_grad(f, argnums, has_aux)(*args, **kwargs)`."""
    positions = argument_positions("grad", argnums, len(args))
    recording = Recording(f, args, kwargs, positions, persistent=False)
    value = recording.result
    if has_aux:
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise ArgumentTypeError("grad: with has_aux, the function must return (value, aux)")
        value, aux = value
        aux = map_leaves(lambda y: with_own_memory(y) if type(y) is Tensor else y, aux)
    recording.require_sources("grad", positions)
    value = _as_real_scalar(value)
    # The seed may come back as the gradient, so it must not be a constant that others share.
    seed = with_new_identity(cast(1, value.dtype))
    gradients = recording.gradients([value], [seed])
    result = (value, aux) if has_aux else value
    return result, gradients if picks_several(argnums) else gradients[0]


def _as_real_scalar(value: Any) -> Tensor:
    """Check that a function's value is a real scalar, and return it as a tensor."""
    if type(value) is Tensor and value.spec.ndim == 0 and value.spec.dtype in dtypes.FLOATING:
        return with_own_memory(value)
    if not (isinstance(value, (Operand, int, float)) or is_array(value)):
        raise ArgumentTypeError(
            f"grad: the function must return a scalar, not {type(value).__name__}; "
            "use has_aux=True to return more, or ua.vjp"
        )
    y = with_own_memory(to_tensor(float(value) if type(value) is int else value))
    if y.ndim:
        raise ShapeError(
            f"grad: the function must return a scalar, got shape {y.shape}; "
            "sum it, or use ua.vjp or ua.jacobian"
        )
    if y.dtype not in dtypes.FLOATING:
        raise DTypeError(f"grad: the function must return a real float, got {y.dtype}")
    return y if y.ndim == 0 else ensure_shape(y, ())  # its rank may be unknown


def vjp(f: Callable[..., R], *args: Tree) -> tuple[R, Callable[[Tree], tuple[Any, ...]]]:
    """Call `f`, and return its result and a function that computes vector-Jacobian products.

    This is reverse mode for a function with any results, where `grad` needs a scalar.

    Args:
        f: A function that returns a tensor or a tree of tensors.
        *args: Its arguments, all of which are differentiated. Each may be a tree, as for `grad`.

    Returns:
        `(f(*args), pullback)`. `pullback(cotangent)` takes a tree like the result, with a weight
        for each of its entries, and returns a tuple with a gradient for each argument. It may be
        called many times, and keeps the intermediate values of `f` alive. It raises the errors
        below.

    Raises:
        ArgumentTypeError: If the cotangent does not have the structure of the result.
        ShapeError: If a cotangent does not have the shape of its result.
        DTypeError: If a real result is given a complex cotangent.
        GradientError: If a gradient would pass through an op that has none, or an assignment.

    Example:
        >>> y, pullback = ua.vjp(ua.multiply, 2.0, 5.0)
        >>> [g.item() for g in pullback(1.0)]
        [5.0, 2.0]
    """
    recording = Recording(f, args, {}, range(len(args)), persistent=True)
    result = with_plain_tensors(recording.result)
    return result, lambda cotangent: recording.vjp(result, cotangent)


def jvp(f: Callable[..., R], args: Sequence[Tree], tangents: Sequence[Tree]) -> tuple[R, R]:
    """Call `f`, and return its result and a Jacobian-vector product, in forward mode.

    The product is the derivative of `f` in the direction `tangents`. Forward mode keeps no
    intermediate values, unless an argument holds a `Variable`, in which case the call is recorded.

    Args:
        f: A function that returns a tensor or a tree of tensors.
        args: A tuple or list of its arguments. Each may be a tree, as for `grad`.
        tangents: A tuple or list with a tree like each argument. A leaf of `None` counts as zeros.

    Returns:
        `(f(*args), tangent)`. The tangent is a tree like the result, with `None` for each leaf that
        is not a floating or complex tensor.

    Raises:
        ArgumentTypeError: If `args` or `tangents` is not a tuple or list, or if their structures
            differ.
        ShapeError: If a tangent does not have the shape of its argument.
        DTypeError: If a real argument is given a complex tangent.
        ArgumentError: If a variable appears twice, with different tangents.
        GradientError: If the derivative would pass through an op that has none, an assignment, or
            a custom backward that is not linear in its cotangent.

    Example:
        >>> ua.jvp(ua.multiply, (2.0, 5.0), (1.0, 0.0))
        (Tensor(10., dtype=float64), Tensor(5., dtype=float64))
    """
    if not isinstance(args, tuple | list) or not isinstance(tangents, tuple | list):
        raise ArgumentTypeError(
            "jvp: args and tangents must be tuples with one entry for each argument, as in "
            "ua.jvp(f, (x,), (tangent,))"
        )
    flat_args, structure = flatten(tuple(args))
    flat_tangents = leaves_like(structure, tuple(tangents), "jvp: the tangents")
    if any(isinstance(x, Variable) for x in flat_args):
        return _jvp_over_tape(f, args, flat_tangents)
    forward = ForwardMode()
    sources = list(map(as_source, flat_args))
    for x, t in zip(sources, flat_tangents):
        if is_differentiable(x):
            forward.set_tangent(x._tensor(), Tangent(_as_tangent(t, x)))

    def run() -> Any:
        with forward:
            arguments = Arguments(args, {})
            arguments.replace_each(range(len(args)), structure, flat_args, sources)
            return with_plain_tensors(read_assigned(arguments.pass_to(f), forward))

    def tangent_of(y: Any) -> Tensor | None:
        if not is_differentiable(y):
            return None
        return filled(forward.tangent(y._tensor()).value_or_raise(), y)

    result = run_isolated(run)
    return result, map_leaves(tangent_of, result)


def _jvp_over_tape(
    f: AnyFunction, args: Sequence[Tree], flat_tangents: Sequence[Any]
) -> tuple[Any, Any]:
    """Compute `jvp` for arguments that hold variables, whose reads only a tape keeps track of."""
    recording = Recording(f, args, {}, range(len(args)), persistent=True)
    result = with_plain_tensors(recording.result)
    targets = list(filter(is_differentiable, leaves(result)))
    pairs = itertools.compress(zip(recording.leaves, flat_tangents), recording.differentiable)
    seeds = [_as_tangent(t, x) for x, t in pairs]
    _require_one_tangent_each(recording.sources, seeds)
    tangents = iter(recording.flat_jvp(seeds, targets))
    return result, map_leaves(lambda y: next(tangents) if is_differentiable(y) else None, result)


def _require_one_tangent_each(sources: Sequence[Any], tangents: Sequence[Tensor | None]) -> None:
    """Check that a variable that appears several times has the same tangent each time."""
    first_tangents: dict[Variable, Tensor] = {}
    for x, tangent in zip(sources, tangents):
        if isinstance(x, Variable) and tangent is not None:
            first = first_tangents.setdefault(x, tangent)
            if first is not tangent:
                require(
                    (first == tangent) | isnan(first),
                    ArgumentError,
                    "jvp: a variable appears twice in the arguments, with different tangents; give "
                    "it the same tangent in each place, or None in all places but one",
                )


def _as_tangent(given: Any, x: Any) -> Tensor | None:
    """Check a user's tangent for the argument `x`, and return it as a tensor or `None`."""
    return None if given is None else as_seed(given, x, "tangent", "argument")


@overload
def jacobian(  # type: ignore[overload-overlap]
    f: TensorFunction[P, Tensor], argnums: Literal[0] = 0, method: Method = "auto"
) -> DerivativeFunction[P, Tensor]: ...
@overload
def jacobian(
    f: Callable[P, Tree], argnums: Argnums = 0, method: Method = "auto"
) -> Callable[P, Any]: ...
def jacobian(f: AnyFunction, argnums: Argnums = 0, method: Method = "auto") -> AnyFunction:
    """Return a function that computes the derivative of each output of `f` for each input.

    `f` is called once, however large the Jacobian is. For a holomorphic function of a complex
    argument, the entries are its complex derivatives.

    Args:
        f: A function that returns a tensor or a tree of tensors.
        argnums: The position of the argument to differentiate with respect to, or a sequence of
            positions. Each of those arguments may be a tree, as for `grad`.
        method: `"forward"` takes one pass for each entry of the inputs, and `"reverse"` takes one
            for each entry of the outputs. `"auto"` picks the mode with fewer passes, but goes in
            reverse if a custom op or gradient has no forward rule, or if sizes are unknown.

    Returns:
        A function with the parameters of `f`. For one input `x` and one output `y`, it returns a
        tensor of shape `(*y.shape, *x.shape)`. In general it returns a tree like the output. Each
        leaf of that is a tree like the argument, or a tuple of such trees if `argnums` is a
        sequence.

    Raises:
        ArgumentError: If `method` is not one of the three choices. The function that is returned
            raises as `grad` does for a bad `argnums` or argument, or a derivative that is missing.

    Example:
        >>> ua.jacobian(lambda x: x * x[0])(np.array([2.0, 3.0]))
        Tensor([[4., 0.],
                [3., 2.]], dtype=float64)
    """
    if method not in ("auto", "forward", "reverse"):
        raise ArgumentError(f"method must be 'auto', 'forward' or 'reverse', not {method!r}")
    return Derived(f, jacobian_at, argnums, method)


@overload
def hessian(
    f: TensorFunction[P, Data], argnums: Literal[0] = 0, method: Method = "auto"
) -> DerivativeFunction[P, Tensor]: ...
@overload
def hessian(
    f: Callable[P, Data], argnums: Argnums = 0, method: Method = "auto"
) -> Callable[P, Any]: ...
def hessian(f: AnyFunction, argnums: Argnums = 0, method: Method = "auto") -> AnyFunction:
    """Return a function that computes the second derivatives of `f`: the `jacobian` of its `grad`.

    To multiply the Hessian by a vector without forming it, use `jvp(grad(f), (x,), (vector,))`.

    Args:
        f: A function that returns a real floating scalar.
        argnums: The position of the argument to differentiate with respect to, or a sequence of
            positions.
        method: How to take the Jacobian of the gradient: `"forward"`, `"reverse"` or `"auto"`.

    Returns:
        A function with the parameters of `f`. For a tensor `x`, it returns a tensor of shape
        `(*x.shape, *x.shape)`. For a tree, it returns a tree like it whose leaves are again trees
        like it, with one block for each pair of leaves.

    Raises:
        ArgumentError: If `method` is not one of the three choices. The function that is returned
            raises as `grad` does.

    Example:
        >>> ua.hessian(lambda x: ua.sum(x**3))(np.array([1.0, 2.0]))
        Tensor([[ 6.,  0.],
                [ 0., 12.]], dtype=float64)
    """
    return jacobian(grad(f, argnums), argnums, method)
