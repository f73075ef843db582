"""`cond`, `while_loop` and `scan`, the control flow that works in every mode.

Eagerly, each is a plain Python branch or loop. Under a trace, `subgraphs.py` records it as one op.
Under an eager `vmap` the predicate may be *mapped*, which means that it has a value for each
example. `selection.py` then runs a branch or a step for just the examples that take it.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from unified_api.core import Operand, Tensor, current, dtypes, with_own_memory
from unified_api.core.trees import flatten, map_leaves, paths
from unified_api.core.types import Data, R, Tree
from unified_api.errors import (
    ArgumentError,
    ArgumentTypeError,
    DTypeError,
    NumericsError,
    ShapeError,
)
from unified_api.ops.creation import arange
from unified_api.ops.elementwise import where
from unified_api.ops.manipulation import reshape, stack, unstack
from unified_api.ops.markers import identity, require
from unified_api.ops.partial.deferred import is_pending_size
from unified_api.ops.shapes import as_int
from unified_api.ops.tensor.conversion import (
    arrays_to_tensors,
    as_results,
    is_array,
    scalar_type,
    to_tensor,
)
from unified_api.ops.tensor.idle_gradient import with_idle_marks
from unified_api.tracing.guards.copies import call_on_copies
from unified_api.tracing.guards.purity import purity_checked
from unified_api.tracing.nested.selection import (
    any_example_op,
    is_mapped,
    run_for_active,
    step_active,
)
from unified_api.tracing.nested.subgraphs import (
    ScanStep,
    check_branches,
    check_specs,
    traced_cond,
    traced_scan,
    traced_while_with_flag,
)

Y = TypeVar("Y")


def cond(pred: Data, if_true: Callable[..., R], if_false: Callable[..., R], *operands: Tree) -> R:
    """Return `if_true(*operands)` if `pred` holds, and otherwise `if_false(*operands)`.

    Only the chosen branch is computed, so the other cannot raise an error that depends on values,
    or put a NaN in the gradient. Under `vmap`, each example chooses for itself. The branches may
    capture tensors, assign variables and draw random numbers.

    A trace runs the Python of both branches once, unless `pred` is a Python `bool`. Their results
    must then agree in structure, order of dict keys, shapes and dtypes. The same holds under `vmap`
    if the examples take both branches.

    Args:
        pred: A boolean with one element. A number is not taken for a truth value.
        if_true: The function to call if `pred` holds.
        if_false: The function to call otherwise.
        *operands: The arguments of either function. They may be trees. A branch gets its own copy
            of their containers, with tensors in place of arrays.

    Returns:
        The chosen branch's result, with tensors in place of its numbers and arrays.

    Raises:
        DTypeError: If `pred` is not boolean, or the branches' results differ in dtype.
        ShapeError: If `pred` does not have exactly one element, or the results differ in shape.
        ArgumentTypeError: If the results differ in structure, or in a leaf that is not a tensor.
        TraceError: If a branch changes a container among its operands and does not return it, or a
            traced branch has a Python side effect, such as advancing a counter.

    Example:
        >>> ua.function(lambda x: ua.cond(x > 0, ua.sqrt, ua.negative, x))(np.float64(9))
        Tensor(3., dtype=float64)
    """
    operands = arrays_to_tensors(operands)

    def with_operands(branch: Callable[..., R]) -> Callable[[], R]:
        def run() -> R:
            # A trace runs both branches, and neither may see what the other did to a container.
            copies = map_leaves(lambda x: x, operands)
            return _numbers_to_tensors(call_on_copies(branch, copies, {}))

        return run

    if type(pred) is not bool:
        pred = _as_predicate("cond", pred)
        if current().tracing:
            true_branch = with_operands(purity_checked(if_true, repeats=False))
            false_branch = with_operands(purity_checked(if_false, repeats=False))
            return traced_cond(pred, true_branch, false_branch)  # type: ignore[no-any-return]
        if is_mapped(pred):
            return _mapped_cond(pred, with_operands(if_true), with_operands(if_false))
    chosen = if_true if pred else if_false
    return with_operands(chosen)()


def _mapped_cond(pred: Tensor, if_true: Callable[[], R], if_false: Callable[[], R]) -> R:
    """Run an eager `cond` whose predicate has a value for each example of a `vmap`."""
    results = []
    for active, branch in [(pred, if_true), (~pred, if_false)]:
        if any_example_op(active):
            results.append(run_for_active(active, branch))
    if not results:  # There are no examples, so only a trace can tell the result's shapes.
        return traced_cond(pred, if_true, if_false)  # type: ignore[no-any-return]
    # If all the examples took one branch, its result stands for both.
    true_leaves, structure = flatten(results[0])
    false_leaves = check_branches(results[0], results[-1])
    pairs = zip(true_leaves, false_leaves)
    chosen = [where(pred, a, b) if type(a) is Tensor else a for a, b in pairs]
    return structure.unflatten(chosen)  # type: ignore[no-any-return]


def while_loop(
    cond: Callable[[Any], Any], body: Callable[[Any], R], state: Tree, max_steps: int | None = None
) -> R:
    """Repeat `state = body(state)` for as long as `cond(state)` holds.

    The loop is differentiable in both directions and to any order, with or without `max_steps`.
    Under `vmap`, each example takes its own number of steps. A trace records one step, however many
    the loop then takes. `cond` and `body` may capture tensors, assign variables and draw random
    numbers.

    Args:
        cond: A function from the state to a boolean with one element. To stop after a number of
            steps on purpose, count them in the state, and test the count here.
        body: A function from the state to the next state, which must have the same structure,
            shapes and dtypes.
        state: The first state, a tree of tensors and numbers. A Python `int` becomes int64 and a
            `float` becomes float64, so start a float32 state from a tensor.
        max_steps: The number of steps after which a loop that has not ended raises an error. By
            default there is no limit.

    Returns:
        The first state for which `cond` is false, as a tree of tensors.

    Raises:
        NumericsError: If `cond` still holds after `max_steps` steps.
        DTypeError: If `cond` does not return a boolean, or `body` changes a dtype.
        ShapeError: If `cond` does not return exactly one element, or `body` changes a shape.
        ArgumentTypeError: If a leaf of the state is not a tensor or a number, or `body` changes the
            state's structure.
        ArgumentError: If `max_steps` is negative.
        TraceError: If a traced `cond` or `body` has a Python side effect.

    Example:
        >>> ua.while_loop(lambda x: x < 100, lambda x: 2 * x, 3)
        Tensor(192, dtype=int64)
        >>> first_large_power = lambda x: ua.while_loop(lambda y: y < 10, lambda y: y * x, x)
        >>> ua.grad(first_large_power)(2.0)  # the derivative of x**4
        Tensor(32., dtype=float64)
    """
    if max_steps is not None:
        max_steps = as_int("while_loop", "max_steps", max_steps)
        if max_steps < 0:
            raise ArgumentError(f"while_loop: max_steps cannot be negative, got {max_steps}")
    carry: Carry[R] = Carry("while_loop", "state", state)
    cond = purity_checked(cond)
    body = purity_checked(body)

    def test(leaves: Sequence[Tensor]) -> Tensor:
        return _as_predicate("while_loop", cond(carry.tree(leaves)))

    def step(leaves: Sequence[Tensor]) -> list[Tensor]:
        """Return whether to go on after one more step, and then the leaves of the next state."""
        leaves = carry.leaves(body(carry.tree(leaves)))
        return [test(leaves), *leaves]

    leaves = carry.first
    going = test(leaves)
    if current().tracing:
        going, *leaves = traced_while_with_flag(step, going, leaves, max_steps)
    else:
        allowed_steps = itertools.count() if max_steps is None else range(max_steps)
        for _ in allowed_steps:
            if is_mapped(going):
                if not any_example_op(going):
                    break
                going, *leaves = step_active(step, going, leaves)
            elif going:
                going, *leaves = step(leaves)
            else:
                break
    if max_steps is not None:
        require(
            ~going,
            NumericsError,
            f"while_loop: the condition still holds after max_steps={max_steps} steps. Raise "
            "max_steps or drop it. To stop there on purpose, count the steps in the state, and "
            "put the cap in the condition.",
        )
    return carry.tree(leaves)


def scan(
    step: Callable[[Any, Any], tuple[R, Y]],
    carry: Tree,
    xs: Tree = None,
    *,
    length: int | Tensor | None = None,
    reverse: bool = False,
) -> tuple[R, Y]:
    """Run `carry, y = step(carry, x)` for each `x` along the first axis of `xs`, and stack the `y`.

    A trace records `step` once, so the graph does not grow with the number of steps, as it does for
    a Python loop. The scan is differentiable in both directions and to any order. `step` may
    capture tensors, assign variables and draw random numbers.

    Args:
        step: A function from the carry and one `x` to the pair `(carry, y)`. The carry must keep
            its structure, shapes and dtypes. `y` is a tree of tensors and numbers, or `None`, and
            must be alike at every step.
        carry: The first carry, a tree of tensors and numbers. A Python `int` becomes int64 and a
            `float` becomes float64, so start a float32 carry from a tensor.
        xs: A tree of tensors whose first axes have one length. Each `x` is the same tree, with one
            element of each tensor. If `xs` is `None`, so is each `x`.
        length: The number of steps, which is needed only if `xs` has no tensor. Under a trace it
            may be a size from `ua.shape`, but no other traced value.
        reverse: Whether to go from the last `x` to the first. Each `y` is still stacked at the
            position of its own `x`.

    Returns:
        The last carry, and the tree `y` with each tensor stacked along a new first axis.

    Raises:
        ShapeError: If a tensor in `xs` has no axis, the lengths differ or are negative, or the
            carry or `y` changes its shape.
        DTypeError: If the carry or `y` changes its dtype.
        ArgumentTypeError: If `step` does not return a pair, a leaf is not a tensor or a number, or
            the carry or `y` changes its structure.
        ArgumentError: If `xs` has no tensor and there is no `length`.
        TraceError: If a traced `step` has a Python side effect.

    Example:
        >>> ua.scan(lambda total, x: (total + x, total), 0, np.arange(1, 5))
        (Tensor(10, dtype=int64), Tensor([0, 1, 3, 6], dtype=int64))
    """
    state: Carry[R] = Carry("scan", "carry", carry)
    step = purity_checked(step)
    sequences, xs_structure = flatten(_as_tree_of_tensors("scan", "xs", xs))
    xs_count = len(sequences)
    if isinstance(length, Tensor) and is_pending_size(length):
        # The length is known only when the graph is called. One more sequence brings it to the op.
        sequences = [*sequences, arange(length)]
        length = None
    length = _number_of_steps(sequences, length)
    # What the latest step returned. It shows which leaves are idle gradients, the marked zeros of a
    # variable that a loss did not use. Conversion to tensors drops that mark, so it is put back.
    returned: Any = None

    def flat_step(leaves: Sequence[Tensor], x: Sequence[Tensor]) -> tuple[list[Tensor], Any]:
        nonlocal returned
        returned = step(state.tree(leaves), xs_structure.unflatten(x[:xs_count]))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise ArgumentTypeError(
                f"scan: the step must return a pair (carry, y), got {returned!r}"
            )
        next_carry, y = returned
        return state.leaves(next_carry), _as_tree_of_tensors("scan", "y", y)

    if current().tracing or not length:  # With no steps, only a trace can tell the shapes of `y`.
        leaves, ys = traced_scan(flat_step, state.first, sequences, length, reverse)
    else:
        leaves, ys = _eager_scan(flat_step, state.first, sequences, length, reverse)
    return with_idle_marks((state.tree(leaves), ys), tuple(returned))


def _eager_scan(
    step: ScanStep, carry: Sequence[Tensor], xs: Sequence[Tensor], length: int, reverse: bool
) -> tuple[list[Tensor], Any]:
    """Run at least one step in Python, and return the last carry and the tree of stacked `y`s."""
    elements = [unstack(x) for x in xs]
    positions = reversed(range(length)) if reverse else range(length)
    ys: list[Any] = []
    for position in positions:
        carry, y = step(carry, [of_one_x[position] for of_one_x in elements])
        if ys:
            check_specs("scan: every step must give the same `y`", "y", ys[0], y)
        ys.append(y)
    if reverse:
        ys.reverse()
    return list(carry), map_leaves(lambda *leaves: stack(leaves), *ys)


class Carry(Generic[R]):
    """Converts a loop's carry between the user's tree and a flat list of tensors.

    Args:
        name: The public function that runs the loop, for error messages.
        role: What that function calls its carry, for error messages.
        tree: The first carry.

    Attributes:
        first: The leaves of the first carry.
    """

    def __init__(self, name: str, role: str, tree: Any) -> None:
        self._name = name
        self._role = role
        self._initial = _as_tree_of_tensors(name, role, tree)
        first, self._structure = flatten(self._initial)
        self.first = _with_own_identities(first)

    def tree(self, leaves: Sequence[Tensor]) -> R:
        """Return the carry that has these leaves."""
        return self._structure.unflatten(leaves)  # type: ignore[no-any-return]

    def leaves(self, tree: Any) -> list[Tensor]:
        """Return the leaves of a step's result, after checking that it is like the first carry."""
        rule = f"{self._name}: the {self._role} must come back as it went in"
        tree = _as_tree_of_tensors(self._name, self._role, tree)
        leaves = check_specs(rule, self._role, self._initial, tree)
        has_repeats = len(set(leaves)) < len(leaves)
        return _with_own_identities(leaves) if has_repeats else leaves


def _with_own_identities(carry: list[Tensor]) -> list[Tensor]:
    """Return the carry as new tensors, which a tape cannot confuse with any other tensor.

    A traced step has a separate input for each leaf, even if two leaves are the same tensor, or the
    step also captures a leaf. A gradient that is taken inside an eager step must see the same.
    """
    if current().tracing:
        return carry
    return [identity(x) if x.spec.inexact else x for x in carry]


def _numbers_to_tensors(tree: R) -> R:
    """Return the tree with tensors for its numbers, arrays and variables. Other leaves stay."""

    def convert(x: Any) -> Any:
        is_numeric = isinstance(x, Operand) or is_array(x) or scalar_type(x)
        return with_own_memory(to_tensor(x)) if is_numeric else x

    return as_results(tree) if type(tree) is Tensor else map_leaves(convert, tree)


def _as_tree_of_tensors(name: str, role: str, tree: Any) -> Any:
    """Convert every leaf to a tensor, or raise an error that names the function and the tree."""
    tree = _numbers_to_tensors(tree)
    leaves, _ = flatten(tree)
    for index, leaf in enumerate(leaves):
        if type(leaf) is not Tensor:
            raise ArgumentTypeError(
                f"{name}: {paths(tree, role)[index]} is {leaf!r}, which is not a tensor or a "
                "number; close over it instead"
            )
    return tree


def _as_predicate(name: str, pred: Any) -> Tensor:
    """Return a condition as a boolean tensor with no axes. An error names the function `name`."""
    tensor = to_tensor(pred)
    if tensor.dtype is not dtypes.bool:
        raise DTypeError(
            f"{name}: the condition must be a bool, got {tensor.dtype}; "
            "write a comparison, such as `x != 0`"
        )
    if tensor.size not in (1, None):
        raise ShapeError(
            f"{name}: the condition must be one value, got shape {tensor.shape}; "
            "reduce it with ua.any or ua.all, or choose elementwise with ua.where"
        )
    return reshape(tensor, ())


def _number_of_steps(sequences: Sequence[Tensor], length: Any) -> int | None:
    """Return the length of a `scan`, or `None` if it is known only when the graph is called."""
    if any(x.ndim == 0 for x in sequences):
        raise ShapeError("scan: every tensor in xs needs a first axis to scan over")
    lengths = {x.shape[0] for x in sequences if x.shape is not None} - {None}
    if length is not None:
        lengths.add(as_int("scan", "the length", length))
    elif not sequences:
        raise ArgumentError("scan: xs has no tensor, so pass the number of steps as `length`")
    if len(lengths) > 1 or min(lengths, default=0) < 0:
        raise ShapeError(
            "scan: the tensors in xs, and `length` if it is given, must agree on one length, "
            f"which cannot be negative; got {sorted(lengths)}"
        )
    return lengths.pop() if lengths else None
