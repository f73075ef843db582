"""Derivatives of functions: `grad`, `vjp`, `jvp`, `jacobian` and `hessian`."""

import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar, final, overload

import numpy as np

from unified_api.core import Operand, Tensor, WeakScalar, dtypes, kept
from unified_api.core.context import contained
from unified_api.core.trees import flatten, leaves, leaves_like, map_leaves
from unified_api.core.types import ArrayLike, Data, P, R, Tree
from unified_api.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError
from unified_api.gradients.tape import GradientTape, flatten_seeds
from unified_api.ops.conversion import arrays_to_tensors, cast, is_array, to_tensor
from unified_api.ops.creation import arange, zeros_like
from unified_api.ops.deferred import deferrable
from unified_api.ops.elementwise import conj
from unified_api.ops.manipulation import reshape
from unified_api.ops.markers import identity
from unified_api.ops.shapes import ensure_shape, shape
from unified_api.ops.variable import Variable, differentiated
from unified_api.tracing.callables import Wrapper, name_of
from unified_api.tracing.nested.control import scan

Function: TypeAlias = Callable[..., Any]
Argnums: TypeAlias = int | Sequence[int]
Y = TypeVar("Y", covariant=True)


class OfTensor(Protocol[P, Y]):  # as a `Callable`, it would make a lambda's parameter a tensor
    def __call__(self, x: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> Y: ...


class Derivative(Protocol[P, Y]):  # of such a function; an array or a float may be the tensor
    def __call__(self, x: ArrayLike | complex, /, *args: P.args, **kwargs: P.kwargs) -> Y: ...


@final
class _Derived(Wrapper):
    """What `grad` and its kin return: `compute(f, args, kwargs, *options)`, in `f`'s place."""

    def __init__(self, f: Function, compute: Function, *options: Any) -> None:
        super().__init__(f)
        self._compute, self._settings = compute, options

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compute(self.__wrapped__, args, kwargs, *self._settings)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _options(self) -> tuple[Any, ...]:
        return self._compute, *self._settings

    def __repr__(self) -> str:
        return f"<ua.{self._compute.__name__.strip('_')} of {name_of(self.__wrapped__)}>"


class _Recording:
    """One call of a function under a tape that watches some of its arguments."""

    def __init__(
        self, f: Function, args: Any, kwargs: Any, positions: Sequence[int], persistent: bool
    ) -> None:
        found, self._structure = flatten([args[i] for i in positions])
        others = [None if i in positions else x for i, x in enumerate(args)]
        others, kwargs = arrays_to_tensors((others, kwargs))
        self._leaves = list(map(_as_source, found))
        self._tape = tape = GradientTape(persistent)
        tape._variables = {x for x in found if isinstance(x, Variable) and x.spec.inexact}
        if tape._variables:
            taken = differentiated.get().union(map(id, leaves((others, kwargs))))
            self._leaves = [
                tape._unshared(x, taken) if isinstance(x, Variable) else x for x in self._leaves
            ]
        self._differentiable = list(map(_is_differentiable, self._leaves))
        self._sources = list(itertools.compress(self._leaves, self._differentiable))
        for position, tree in zip(positions, self._structure.unflatten(self._leaves)):
            others[position] = tree
        for x in self._sources:
            if not isinstance(x, Variable):
                tape._follow(x._tensor())

        def run() -> Any:
            with tape:
                if not tape._variables:
                    return f(*others, **kwargs)
                token = differentiated.set(differentiated.get().union(map(id, tape._variables)))
                result = f(*others, **kwargs)
                differentiated.reset(token)
                # One that is returned as it is must be read under the tape.
                return map_leaves(lambda y: y.value if isinstance(y, Variable) else y, result)

        self.result = contained(run)

    def pull_back(self, target: Any, cotangent: Any = None) -> tuple[Any, ...]:
        """A tree of gradients for each watched argument: `None` where a leaf cannot have one."""
        return self.gradients(*flatten_seeds(target, cotangent))

    def gradients(self, targets: Sequence[Tensor], seeds: Sequence[Tensor]) -> tuple[Any, ...]:
        found = zip(self._sources, self._tape._gradients(targets, seeds, self._sources))
        filled = iter([zeros_like(x) if gradient is None else gradient for x, gradient in found])
        gradients = [next(filled) if wanted else None for wanted in self._differentiable]
        return tuple(self._structure.unflatten(gradients))

    def require_sources(self, name: str, positions: Sequence[int]) -> None:
        if all(self._differentiable):
            return
        for position, tree in zip(positions, self._structure.unflatten(self._leaves)):
            found = leaves(tree)
            if found and not any(map(_is_differentiable, found)):
                kind = getattr(found[0], "dtype", type(found[0]).__name__)
                raise DTypeError(
                    f"{name}: argument {position} is {kind}, and only floats and complex numbers "
                    "have gradients; convert it, or pick another with `argnums`"
                )


def _as_source(x: Any) -> Any:
    """A leaf with an identity of its own, so that other uses of the same tensor do not count."""
    if type(x) is Tensor:
        return identity(kept(x)) if x.spec.inexact else x
    if type(x) in (float, complex) or (type(x) is WeakScalar and x.spec.inexact):
        return WeakScalar(identity(to_tensor(x)))
    return kept(to_tensor(x)) if is_array(x) and not isinstance(x, Tensor) else x


def _is_differentiable(x: Any) -> bool:
    return isinstance(x, Operand) and x.spec.inexact


def _several(argnums: Argnums) -> bool:
    return isinstance(argnums, (tuple, list, range))


def _positions(name: str, argnums: Any, count: int) -> list[int]:
    if type(argnums) is int and 0 <= argnums < count:
        return [argnums]
    wanted = list(argnums) if _several(argnums) else [argnums]
    if not all(isinstance(i, int | np.integer) and -count <= i < count for i in wanted):
        raise ArgumentError(
            f"{name}: argnums is {argnums!r}, but {count} positional arguments were given"
        )
    positions = [i % count for i in wanted]
    if len(set(positions)) < len(positions):
        raise ArgumentError(f"{name}: argnums {argnums!r} names an argument twice")
    return positions


def _plain(tree: Any) -> Any:
    """A result with arrays and traced Python numbers as ordinary tensors."""
    return map_leaves(lambda y: kept(to_tensor(y)) if is_array(y) else y, tree)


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
    return _Derived(f, _value_and_grad, argnums, has_aux)


def _value_and_grad(f: Function, args: Any, kwargs: Any, argnums: Argnums, has_aux: bool) -> Any:
    positions = _positions("grad", argnums, len(args))
    recording = _Recording(f, args, kwargs, positions, persistent=False)
    value = recording.result
    if has_aux:
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise ArgumentTypeError("grad: with has_aux, the function must return (value, aux)")
        value, aux = value[0], map_leaves(lambda y: kept(y) if type(y) is Tensor else y, value[1])
    recording.require_sources("grad", positions)
    value = _scalar(value)
    gradients = recording.gradients([value], [identity(cast(1, value.dtype))])
    result = (value, aux) if has_aux else value
    return result, gradients if _several(argnums) else gradients[0]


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
    return _Derived(f, _grad, argnums, has_aux)


def _grad(f: Function, args: Any, kwargs: Any, argnums: Argnums, has_aux: bool) -> Any:
    value, gradients = _value_and_grad(f, args, kwargs, argnums, has_aux)
    return (gradients, value[1]) if has_aux else gradients


def _scalar(value: Any) -> Tensor:
    if not (isinstance(value, (Operand, int, float)) or is_array(value)):
        raise ArgumentTypeError(
            f"grad: the function must return a scalar, not {type(value).__name__}; "
            "use has_aux=True to return more, or ua.vjp"
        )
    y = kept(to_tensor(float(value) if type(value) is int else value))
    if y.ndim:
        raise ShapeError(
            f"grad: the function must return a scalar, got shape {y.shape}; "
            "sum it, or use ua.vjp or ua.jacobian"
        )
    if y.dtype not in dtypes.FLOATING:
        raise DTypeError(f"grad: the function must return a real float, got {y.dtype}")
    return y if y.ndim == 0 else ensure_shape(y, ())


def vjp(f: Callable[..., R], *args: Tree) -> tuple[R, Callable[[Tree], tuple[Any, ...]]]:
    """`f(*args)`, and a function from a cotangent of that to a gradient for each argument.

    >>> y, pullback = ua.vjp(ua.multiply, 2.0, 5.0)
    >>> [g.item() for g in pullback(1.0)]
    [5.0, 2.0]
    """
    recording = _Recording(f, args, {}, range(len(args)), persistent=True)
    result = _plain(recording.result)
    return result, lambda cotangent: recording.pull_back(result, cotangent)


def jvp(f: Callable[..., R], args: Sequence[Tree], tangents: Sequence[Tree]) -> tuple[R, R]:
    """`f(*args)`, and its derivative along `tangents`, which has one tree for each argument.

    A pullback is linear in its cotangent, and this is its transpose.
    """
    if not isinstance(args, tuple | list) or not isinstance(tangents, tuple | list):
        raise ArgumentTypeError("jvp: args and tangents are tuples, with an entry per argument")
    directions = leaves_like(flatten(tuple(args))[1], tuple(tangents), "jvp: the tangents")
    result, pullback = vjp(f, *args)
    zeros = map_leaves(lambda y: zeros_like(y) if _is_differentiable(y) else None, result)

    def transposed(cotangent: Any) -> list[Any]:
        return leaves_like(flatten(tuple(args))[1], pullback(cotangent), "jvp: the gradients")

    gradients, push_forward = vjp(transposed, zeros)
    directions = [None if g is None else t for g, t in zip(gradients, directions)]
    return result, push_forward(directions)[0]


@overload
def jacobian(f: OfTensor[P, Tensor]) -> Derivative[P, Tensor]: ...  # type: ignore[overload-overlap]
@overload
def jacobian(f: Callable[P, Tree], argnums: Argnums = 0) -> Callable[P, Any]: ...
def jacobian(f: Function, argnums: Argnums = 0) -> Function:
    """The derivative of each output with respect to each input, of shape `(*y.shape, *x.shape)`.

    For trees, the result is a tree like the output whose leaves are trees like the arguments.
    """
    return _Derived(f, _jacobian, argnums)


def _jacobian(f: Function, args: Any, kwargs: Any, argnums: Argnums) -> Any:
    positions = _positions("jacobian", argnums, len(args))
    recording = _Recording(f, args, kwargs, positions, persistent=True)
    recording.require_sources("jacobian", positions)

    def block(y: Any) -> Any:
        if not _is_differentiable(y):
            return None

        def row(_: None, index: Tensor) -> tuple[None, Any]:
            basis = reshape(cast(indices == index, y.dtype), shape(y))
            return None, map_leaves(conj, recording.pull_back(y, basis))

        indices = arange(shape(reshape(y, -1))[0])
        stacked = scan(row, None, indices)[1]
        rows = map_leaves(lambda each: _unflatten_rows(each, y), stacked)
        return rows if _several(argnums) else rows[0]

    return map_leaves(block, _plain(recording.result))


@deferrable
def _unflatten_rows(rows: Tensor, y: Tensor) -> Tensor:
    return reshape(rows, y.spec.dims + rows.spec.dims[1:])


@overload
def hessian(f: OfTensor[P, Data]) -> Derivative[P, Tensor]: ...
@overload
def hessian(f: Callable[P, Data], argnums: Argnums = 0) -> Callable[P, Any]: ...
def hessian(f: Function, argnums: Argnums = 0) -> Function:
    """The second derivatives of a function with a real scalar value.

    >>> ua.hessian(lambda x: ua.sum(x**3))(np.array([1.0, 2.0]))
    Tensor([[ 6.,  0.],
            [ 0., 12.]], dtype=float64)
    """
    return jacobian(grad(f, argnums), argnums)
