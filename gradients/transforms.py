"""Derivatives of functions: `grad`, `vjp`, `jvp`, `jacobian` and `hessian`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar, overload

from unified_api.core import Operand, Tensor, dtypes, with_own_memory
from unified_api.core.context import contained
from unified_api.core.trees import flatten, leaves, leaves_like, map_leaves
from unified_api.core.types import ArrayLike, Data, P, R, Tree
from unified_api.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError
from unified_api.gradients.cotangents import filled
from unified_api.gradients.engine.forward import Forward, Tangent
from unified_api.gradients.jacobians import Method, jacobian_at
from unified_api.gradients.recording import Function, Recording, plain, read_assigned
from unified_api.gradients.sources import (
    Argnums,
    as_source,
    is_differentiable,
    picked,
    renamed,
    several,
)
from unified_api.gradients.tape import fitted
from unified_api.ops.elementwise import isnan
from unified_api.ops.markers import require
from unified_api.ops.shapes import ensure_shape
from unified_api.ops.tensor.conversion import cast, is_array, to_tensor
from unified_api.ops.variable import Variable
from unified_api.tracing.arguments import Arguments
from unified_api.tracing.callables import Derived

Y = TypeVar("Y", covariant=True)


class OfTensor(Protocol[P, Y]):  # as a `Callable`, it would make a lambda's parameter a tensor
    def __call__(self, x: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> Y: ...


class Derivative(Protocol[P, Y]):  # of such a function; an array or a float may be the tensor
    def __call__(self, x: ArrayLike | complex, /, *args: P.args, **kwargs: P.kwargs) -> Y: ...


@overload
def value_and_grad(f: OfTensor[P, Data]) -> Derivative[P, tuple[Tensor, Tensor]]: ...  # type: ignore[overload-overlap]
@overload
def value_and_grad(
    f: Callable[P, Data], argnums: Argnums = 0
) -> Callable[P, tuple[Tensor, Any]]: ...
@overload
def value_and_grad(
    f: Callable[P, Tree], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[P, tuple[Any, Any]]: ...
def value_and_grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Like `grad`, but the function gives `(value, gradient)`, or `((value, aux), gradient)`."""
    return Derived(f, _value_and_grad, argnums, has_aux)


def _value_and_grad(f: Function, args: Any, kwargs: Any, argnums: Argnums, has_aux: bool) -> Any:
    positions = picked("grad", argnums, len(args))
    recording = Recording(f, args, kwargs, positions, persistent=False)
    value = recording.result
    if has_aux:
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise ArgumentTypeError("grad: with has_aux, the function must return (value, aux)")
        value, aux = value
        aux = map_leaves(lambda y: with_own_memory(y) if type(y) is Tensor else y, aux)
    recording.require_sources("grad", positions)
    value = _scalar(value)
    gradients = recording.gradients([value], [renamed(cast(1, value.dtype))])
    result = (value, aux) if has_aux else value
    return result, gradients if several(argnums) else gradients[0]


@overload
def grad(f: OfTensor[P, Data]) -> Derivative[P, Tensor]: ...  # type: ignore[overload-overlap]
@overload
def grad(f: Callable[P, Tree], argnums: Argnums = 0, has_aux: bool = False) -> Callable[P, Any]: ...
def grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The gradient of a function with a real scalar value, for the arguments that `argnums` picks.

    An argument may be a tree of tensors, arrays, variables and Python floats. With `has_aux`, `f`
    returns `(value, aux)` and the result is `(gradient, aux)`.

    >>> ua.grad(lambda p: ua.sum(p["w"] ** 2))({"w": np.array([1.0, 2.0])})
    {'w': Tensor([2., 4.], dtype=float64)}
    """
    return Derived(f, _grad, argnums, has_aux)


def _grad(f: Function, args: Any, kwargs: Any, argnums: Argnums, has_aux: bool) -> Any:
    value, gradients = _value_and_grad(f, args, kwargs, argnums, has_aux)
    return (gradients, value[1]) if has_aux else gradients


def _scalar(value: Any) -> Tensor:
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
    """`f(*args)`, and a function from a cotangent of that to a gradient for each argument.

    >>> y, pullback = ua.vjp(ua.multiply, 2.0, 5.0)
    >>> [g.item() for g in pullback(1.0)]
    [5.0, 2.0]
    """
    recording = Recording(f, args, {}, range(len(args)), persistent=True)
    result = plain(recording.result)
    return result, lambda cotangent: recording.pull_back(result, cotangent)


def jvp(f: Callable[..., R], args: Sequence[Tree], tangents: Sequence[Tree]) -> tuple[R, R]:
    """`f(*args)`, and its derivative along `tangents`, which has one tree for each argument.

    This is forward mode, so it keeps nothing of the steps that are over.

    >>> ua.jvp(ua.multiply, (2.0, 5.0), (1.0, 0.0))
    (Tensor(10., dtype=float64), Tensor(5., dtype=float64))
    """
    if not isinstance(args, tuple | list) or not isinstance(tangents, tuple | list):
        raise ArgumentTypeError("jvp: args and tangents are tuples, with an entry per argument")
    found, structure = flatten(tuple(args))
    directions = leaves_like(structure, tuple(tangents), "jvp: the tangents")
    if any(isinstance(x, Variable) for x in found):  # whose reads only a tape can tell apart
        recording = Recording(f, args, {}, range(len(args)), persistent=True)
        pairs = itertools.compress(zip(recording.leaves, directions), recording.differentiable)
        result = plain(recording.result)
        ys = list(filter(is_differentiable, leaves(result)))
        seeds = [_direction(x, t) for x, t in pairs]
        _require_one_tangent_each(recording.sources, seeds)
        pushed = iter(recording.push(seeds, ys))
        return result, map_leaves(lambda y: next(pushed) if is_differentiable(y) else None, result)
    layer = Forward()
    sources = list(map(as_source, found))
    for x, t in zip(sources, directions):
        if is_differentiable(x):
            layer.give(x._tensor(), Tangent(_direction(x, t)))

    def run() -> Any:
        with layer:
            arguments = Arguments(args, {})
            arguments.replace_each(range(len(args)), structure, found, sources)
            return plain(read_assigned(arguments.pass_to(f), layer))

    def tangent(y: Any) -> Tensor | None:
        return (
            filled(layer.tangent(y._tensor()).value_or_raise(), y) if is_differentiable(y) else None
        )

    result = contained(run)
    return result, map_leaves(tangent, result)


def _require_one_tangent_each(sources: Sequence[Any], tangents: Sequence[Tensor | None]) -> None:
    """A variable that stands in several places can move only one way."""
    first: dict[Variable, Tensor] = {}
    for x, tangent in zip(sources, tangents):
        if isinstance(x, Variable) and tangent is not None:
            other = first.setdefault(x, tangent)
            if other is not tangent:
                require(
                    (other == tangent) | isnan(other),
                    ArgumentError,
                    "jvp: a variable stands in two places with different tangents; give it the "
                    "same one at each, or None at all but one",
                )


def _direction(x: Any, tangent: Any) -> Tensor | None:
    return None if tangent is None else fitted(tangent, x, "tangent", "argument")


@overload
def jacobian(f: OfTensor[P, Tensor], *, method: Method = "auto") -> Derivative[P, Tensor]: ...  # type: ignore[overload-overlap]
@overload
def jacobian(
    f: Callable[P, Tree], argnums: Argnums = 0, method: Method = "auto"
) -> Callable[P, Any]: ...
def jacobian(f: Function, argnums: Argnums = 0, method: Method = "auto") -> Function:
    """The derivative of each output with respect to each input, of shape `(*y.shape, *x.shape)`.

    For trees, the result is a tree like the output whose leaves are trees like the arguments. `f`
    runs once. "forward" takes a pass for each input, "reverse" one for each output, and "auto"
    the fewer, of those for which every op has a rule.
    """
    if method not in ("auto", "forward", "reverse"):
        raise ArgumentError(f"method is 'auto', 'forward' or 'reverse', not {method!r}")
    return Derived(f, jacobian_at, argnums, method)


@overload
def hessian(f: OfTensor[P, Data], *, method: Method = "auto") -> Derivative[P, Tensor]: ...
@overload
def hessian(
    f: Callable[P, Data], argnums: Argnums = 0, method: Method = "auto"
) -> Callable[P, Any]: ...
def hessian(f: Function, argnums: Argnums = 0, method: Method = "auto") -> Function:
    """The second derivatives of a function with a real scalar value: the `jacobian` of its `grad`.

    >>> ua.hessian(lambda x: ua.sum(x**3))(np.array([1.0, 2.0]))
    Tensor([[ 6.,  0.],
            [ 0., 12.]], dtype=float64)
    """
    return jacobian(grad(f, argnums), argnums, method)
