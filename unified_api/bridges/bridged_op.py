"""Another library's function as a custom op, whose gradients are that same op again."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple, TypeAlias

from unified_api.core import Array, Operand, Template, Tensor, Tensors, TensorSpec, make_spec
from unified_api.core.static import split, spread
from unified_api.core.trees import leaves, map_leaves
from unified_api.errors import ArgumentTypeError, ShapeError
from unified_api.ops.markers import stop_gradient_op
from unified_api.ops.tensor.conversion import cast, is_array, is_foreign, scalar_type, to_tensor
from unified_api.tracing.callables import name_of
from unified_api.tracing.nested.custom_op import JointOp

Flat: TypeAlias = Callable[..., Sequence[Array]]
Specs: TypeAlias = tuple[TensorSpec, ...]
Mask: TypeAlias = tuple[bool, ...]
# For each time that it was differentiated: the inputs that were wanted, the cotangents given.
Orders: TypeAlias = tuple[tuple[Mask, Mask], ...]

_TRIAL_SIZE = 12  # for a size that is not known. It has many divisors, in case `f` reshapes.


class Signature(NamedTuple):
    results: Template
    specs: Specs
    function: Flat  # from the arrays among the arguments to those among the results


class Foreign(JointOp):
    """Its options are `call`, the template of `(args, kwargs)`, and `orders`.

    A gradient takes the inputs of the order below, then the cotangents that were given, and then,
    if it `repeats` the function, the outputs that those belong to.
    """

    repeats = False

    def __init__(self, f: Callable[..., Any], **kernels: Any) -> None:
        if not callable(f):
            raise ArgumentTypeError(f"a bridge needs a function to call, got {f!r}")
        code = {"kernel": self._on_host, "vjp": None, "infer": self._infer, "jax": None}
        code |= {"backward": None, "jvp": None, "torch": None}
        super().__init__(name_of(f), False, **code | kernels)
        self._f = f
        self._signatures: dict[tuple[Template, Specs], Signature] = {}

    @abstractmethod
    def _inspect(self, call: Template, inputs: Sequence[Tensor]) -> Signature:
        """What `f` gives for inputs such as these, which may have no values."""

    @abstractmethod
    def _pullback(self, function: Flat, wanted: Mask, given: Mask) -> Flat:
        """The next order of a function, in the library's own ops."""

    @abstractmethod
    def _on_host(self, *arrays: Array, call: Template, orders: Orders) -> tuple[Array, ...]:
        """The kernel for NumPy's arrays."""

    def over_trees(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """`f(*args, **kwargs)`, with tensors for arrays."""
        call, operands = split(map_leaves(as_data, (args, kwargs)), Operand)
        inputs = [
            cast(x, self._scalar_dtype(x, operands)) if scalar_type(x) else to_tensor(x)
            for x in operands
        ]
        results = self._signature(call, inputs).results
        return results.fill(self(*inputs, call=call, orders=()) if results.slots else ())

    def pull_back(
        self, gs: Sequence[Tensor | None], ys: Tensors, xs: Tensors, wanted: Mask, **options: Any
    ) -> list[Tensor | None]:
        given = tuple([g is not None for g in gs])
        outputs = map(stop_gradient_op, compress(ys, given)) if self.repeats else ()
        options["orders"] += ((wanted, given),)
        cotangents = [g for g in gs if g is not None]
        return spread(self(*xs, *cotangents, *outputs, **options), wanted)

    @property
    def meaning(self) -> tuple[Any, ...]:
        return type(self), self._f

    def _signature(self, call: Template, inputs: Sequence[Tensor]) -> Signature:
        key = call, tuple([x.spec for x in inputs])
        if key not in self._signatures:
            examples = [x if x.spec.static else self._stand_in(x.spec) for x in inputs]
            found = self._inspect(call, examples)
            if any(isinstance(y, Operand) for y in leaves(found.results.fill(found.specs))):
                raise ArgumentTypeError(
                    f"{self.name} returned a ua tensor, but a bridged function must compute with "
                    "its own library's arrays. Pass it any tensor that it reads as an argument."
                )
            self._signatures[key] = found
        return self._signatures[key]

    def _stand_in(self, spec: TensorSpec) -> Tensor:
        if spec.shape is None:
            raise ShapeError(f"{self.name} needs to know how many axes each argument has")
        shape = tuple([_TRIAL_SIZE if n is None else n for n in spec.shape])
        return Tensor(None, make_spec(shape, spec.dtype))

    def _infer(self, *specs: TensorSpec, call: Template, orders: Orders) -> Specs:
        if orders:
            return tuple(compress(specs, orders[-1][0]))
        found = self._signature(call, [Tensor(None, spec) for spec in specs]).specs
        if all(spec.static for spec in specs):
            return found
        return tuple([y.with_shape((None,) * len(y.dims)) for y in found])  # a trial proves no size

    def _function(self, specs: Specs, call: Template, orders: Orders) -> Flat:
        function = self._signature(call, [Tensor(None, x) for x in specs[: call.slots]]).function
        for wanted, given in orders:
            function = self._pullback(function, wanted, given)
        return function

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._f,)


def as_data(x: Any) -> Any:
    """Any library's array as a tensor."""
    return to_tensor(x) if is_foreign(x) or (is_array(x) and not isinstance(x, Tensor)) else x


def with_some(function: Flat, inputs: Sequence[Array], wanted: Mask, given: Mask) -> Flat:
    """The function from just the wanted inputs to just the outputs that have a cotangent."""

    def narrowed(*some: Array) -> list[Array]:
        rest = iter(some)
        merged = [next(rest) if want else x for x, want in zip(inputs, wanted)]
        return list(compress(function(*merged), given))

    return narrowed
