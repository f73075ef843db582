"""What `from_jax` and `from_torch` share: a custom op that runs another library's function.

The op works on flat lists of arrays. A `Template`, which is a tree with its arrays taken out, turns
such a list back into arguments or results. The gradient of the op is the same op, with one more
entry in its option `orders`, and its kernel then runs the other library's VJP. So derivatives of
every order need only this one rule.
"""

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

# A function from the other library's arrays, by position, to a sequence of its arrays.
FlatFunction: TypeAlias = Callable[..., Sequence[Array]]
Specs: TypeAlias = tuple[TensorSpec, ...]
Flags: TypeAlias = tuple[bool, ...]
# A pair `(wanted, given)` for each time that the function has been differentiated. `wanted` flags
# the inputs that need a gradient, and `given` flags the outputs that have a cotangent.
Orders: TypeAlias = tuple[tuple[Flags, Flags], ...]

# Stands for an unknown size when we look for the results' ranks and dtypes. It has many divisors,
# in case the function reshapes its argument.
_TRIAL_SIZE = 12


class InspectedCall(NamedTuple):
    """What the bridged function does for one combination of static arguments and input specs."""

    results: Template  # the tree of results, with a slot for each array
    specs: Specs  # the shape and dtype of each of those arrays
    function: FlatFunction  # from the arrays among the arguments to the arrays among the results


class BridgedOp(JointOp):
    """The custom op of a function `f`. A subclass supplies what is particular to one library.

    The op has two options: `call`, the template of `(args, kwargs)`, and `orders`. With no orders
    its inputs are the arrays among the arguments. Each order appends the cotangents that were
    given and then, if `checks_outputs`, the outputs that those cotangents belong to.
    """

    # Whether a gradient runs `f` again, and compares what it gives with the earlier outputs.
    checks_outputs = False

    def __init__(self, f: Callable[..., Any], **kernels: Any) -> None:
        if not callable(f):
            raise ArgumentTypeError(f"a bridge needs a function to call, got {f!r}")
        super().__init__(self._on_host, name=name_of(f), infer=self._infer, **kernels)
        self._f = f
        self._inspected: dict[tuple[Template, Specs], InspectedCall] = {}

    @abstractmethod
    def _inspect(self, call: Template, inputs: Sequence[Tensor]) -> InspectedCall:
        """Find out what `f` returns for inputs like these, which may have no values."""

    @abstractmethod
    def _pullback(self, function: FlatFunction, wanted: Flags, given: Flags) -> FlatFunction:
        """Return the VJP of a function, written in the other library's own ops."""

    @abstractmethod
    def _on_host(self, *arrays: Array, call: Template, orders: Orders) -> tuple[Array, ...]:
        """Run the op on NumPy arrays, for every backend but the other library's own."""

    def call_on_trees(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return `f(*args, **kwargs)` as an application of this op, with tensors for arrays."""
        call, operands = split(map_leaves(_tensor_if_array, (args, kwargs)), Operand)
        inputs = [
            cast(x, self._scalar_dtype(x, operands)) if scalar_type(x) else to_tensor(x)
            for x in operands
        ]
        results = self._inspect_once(call, inputs).results
        outputs = self(*inputs, call=call, orders=()) if results.slots else ()
        return results.fill(outputs)

    def pull_back(
        self, gs: Sequence[Tensor | None], ys: Tensors, xs: Tensors, wanted: Flags, **options: Any
    ) -> list[Tensor | None]:
        """Return the wanted gradients of the inputs `xs`, from the outputs' cotangents `gs`."""
        given = tuple([g is not None for g in gs])
        cotangents = [g for g in gs if g is not None]
        outputs = map(stop_gradient_op, compress(ys, given)) if self.checks_outputs else ()
        options["orders"] += ((wanted, given),)
        return spread(self(*xs, *cotangents, *outputs, **options), wanted)

    @property
    def meaning(self) -> tuple[Any, ...]:
        """The values that decide the op's results. Ops with equal values are interchangeable."""
        return type(self), self._f

    def _inspect_once(self, call: Template, inputs: Sequence[Tensor]) -> InspectedCall:
        """Return the result of `_inspect`, which is cached by the call and the inputs' specs."""
        key = call, tuple([x.spec for x in inputs])
        if key not in self._inspected:
            examples = [x if x.spec.static else self._with_trial_sizes(x.spec) for x in inputs]
            inspected = self._inspect(call, examples)
            result_leaves = leaves(inspected.results.fill(inspected.specs))
            if any(isinstance(y, Operand) for y in result_leaves):
                raise ArgumentTypeError(
                    f"{self.name} returned a ua tensor, but a bridged function must compute with "
                    "its own library's arrays. Pass it any tensor that it reads as an argument."
                )
            self._inspected[key] = inspected
        return self._inspected[key]

    def _with_trial_sizes(self, spec: TensorSpec) -> Tensor:
        """Return a tensor without values, with `_TRIAL_SIZE` for each unknown size of the spec."""
        if spec.shape is None:
            raise ShapeError(
                f"{self.name} needs to know how many axes each argument has; state that with "
                "ua.ensure_shape"
            )
        shape = tuple([_TRIAL_SIZE if n is None else n for n in spec.shape])
        return Tensor(None, make_spec(shape, spec.dtype))

    def _infer(self, *specs: TensorSpec, call: Template, orders: Orders) -> Specs:
        """Return the specs of the op's outputs, for inputs of these specs."""
        if orders:  # each gradient has the spec of its input
            wanted, _ = orders[-1]
            return tuple(compress(specs, wanted))
        outputs = self._inspect_once(call, [Tensor(None, spec) for spec in specs]).specs
        if all(spec.static for spec in specs):
            return outputs
        # A run at trial sizes shows the ranks, but proves nothing about the sizes.
        return tuple([y.with_shape((None,) * len(y.dims)) for y in outputs])

    def _flat_function(self, specs: Specs, call: Template, orders: Orders) -> FlatFunction:
        """Return what the op computes for inputs of these specs: `f`, or a derivative of `f`."""
        arguments = [Tensor(None, spec) for spec in specs[: call.slots]]
        function = self._inspect_once(call, arguments).function
        for wanted, given in orders:
            function = self._pullback(function, wanted, given)
        return function

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._f,)


def _tensor_if_array(x: Any) -> Any:
    """Return any library's array as a tensor, and any other leaf as it is."""
    needs_converting = is_foreign(x) or (is_array(x) and not isinstance(x, Tensor))
    return to_tensor(x) if needs_converting else x


def restricted(
    function: FlatFunction, inputs: Sequence[Array], wanted: Flags, given: Flags
) -> FlatFunction:
    """Return the function from only the wanted inputs to only the outputs with a cotangent.

    The inputs that are not wanted keep their values from `inputs`.
    """

    def call(*wanted_inputs: Array) -> list[Array]:
        remaining = iter(wanted_inputs)
        merged = [next(remaining) if is_wanted else x for x, is_wanted in zip(inputs, wanted)]
        return list(compress(function(*merged), given))

    return call
