"""`cond`, `switch`, `while_loop` and `scan`, the control flow that works in every mode.

Eagerly, each is a plain Python branch or loop. Under a trace, `subgraphs.py` records it as ops.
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
from unified_api.ops.indexing.reads import checked_index
from unified_api.ops.indexing.subscripts import out_of_range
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
    if type(pred) is not bool:
        pred = _as_predicate("cond", pred)
        if current().tracing or is_mapped(pred):
            return _either(pred, _bound(if_true, operands), _bound(if_false, operands))
    chosen = if_true if pred else if_false
    return _call_branch(chosen, operands)


def switch(index: Data, branches: Sequence[Callable[..., R]], *operands: Tree) -> R:
    """Return `branches[index](*operands)`, for an index that may be a tensor.

    This is `cond` for any number of branches, and has the same rules for operands and results. Only
    the chosen branch is computed, and under `vmap` each example chooses for itself. A trace runs
    the Python of every branch once, unless `index` is a Python `int`.

    Args:
        index: An integer with one element. A negative index counts from the end, as in a list. An
            index out of range raises, whereas `jax.lax.switch` clamps it.
        branches: A list or a tuple of functions, with at least one.
        *operands: The arguments of the chosen function. They may be trees. A branch gets its own
            copy of their containers, with tensors in place of arrays.

    Returns:
        The chosen branch's result, with tensors in place of its numbers and arrays.

    Raises:
        IndexingError: If `index` is out of range.
        DTypeError: If `index` is not an integer, or the branches' results differ in dtype.
        ShapeError: If `index` does not have exactly one element, or the results differ in shape.
        ArgumentTypeError: If `branches` is not a sequence of functions, or the results differ in
            structure, or in a leaf that is not a tensor.
        ArgumentError: If `branches` is empty.
        TraceError: If a branch changes a container among its operands and does not return it, or a
            traced branch has a Python side effect, such as advancing a counter.

    Example:
        >>> apply = lambda i, x: ua.switch(i, [ua.negative, ua.sqrt, ua.square], x)
        >>> ua.vmap(apply)(np.array([2, 0, 1]), np.array([3.0, -1.0, 4.0]))
        Tensor([9., 1., 2.], dtype=float64)
    """
    _check_are_branches(branches)
    count = len(branches)
    operands = arrays_to_tensors(operands)
    if type(index) is int:
        if not -count <= index < count:
            raise out_of_range(index, count, lowest=-count, name="switch")
        return _call_branch(branches[index], operands)
    index = checked_index("switch", _as_branch_index(index), count)
    if not (current().tracing or is_mapped(index)):
        return _call_branch(branches[int(index)], operands)
    position = where(index < 0, index + count, index)
    return _search_branches(position, [_bound(branch, operands) for branch in branches])


def _search_branches(position: Tensor, branches: Sequence[Callable[[], R]]) -> R:
    """Run the branch at a traced or mapped position, by a balanced tree of `cond`s."""
    first_run: list[tuple[int, Any]] = []  # the number and the result of the first branch to run

    def run_checked(number: int) -> R:
        result = branches[number]()
        if not first_run:
            first_run.append((number, map_leaves(lambda leaf: leaf, result)))
        first_number, expected = first_run[0]
        rule = f"switch: branches {first_number} and {number} must give the same"
        check_branches(expected, result, rule)
        return result

    def search(start: int, stop: int) -> R:
        if stop - start == 1:
            return run_checked(start)
        middle = (start + stop) // 2
        return _either(
            position < middle, lambda: search(start, middle), lambda: search(middle, stop)
        )

    return search(0, len(branches))


def _call_branch(branch: Callable[..., R], operands: tuple[Tree, ...]) -> R:
    # A trace runs every branch, and no branch may see what another did to a container.
    copies = map_leaves(lambda x: x, operands)
    return _numbers_to_tensors(call_on_copies(branch, copies, {}))


def _bound(branch: Callable[..., R], operands: tuple[Tree, ...]) -> Callable[[], R]:
    """Return a function that calls the branch, and under a trace checks it for side effects."""
    if current().tracing:
        branch = purity_checked(branch, repeats=False)
    return lambda: _call_branch(branch, operands)


def _either(pred: Tensor, if_true: Callable[[], R], if_false: Callable[[], R]) -> R:
    """Choose between two functions by a predicate that is traced or mapped."""
    if current().tracing:
        return traced_cond(pred, if_true, if_false)  # type: ignore[no-any-return]
    return _mapped_cond(pred, if_true, if_false)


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


def _check_are_branches(branches: Any) -> None:
    """Check that the `branches` of a `switch` are a sequence of at least one function."""
    if not isinstance(branches, Sequence):
        raise ArgumentTypeError(
            f"switch: branches must be a list or a tuple of functions, got {branches!r}"
        )
    if not branches:
        raise ArgumentError("switch: branches is empty; pass at least one function")
    for number, branch in enumerate(branches):
        if not callable(branch):
            raise ArgumentTypeError(
                f"switch: branch {number} is {branch!r}, which is not a function; "
                "write `lambda *operands: value` for a branch that returns a fixed value"
            )


def _as_branch_index(index: Any) -> Tensor:
    """Return the index of a `switch` as an integer tensor with no axes."""
    tensor = to_tensor(index)
    if tensor.dtype not in dtypes.INTEGRAL:
        raise DTypeError(
            f"switch: the index must be an integer, got {tensor.dtype}; "
            "convert it with astype, or branch on a bool with ua.cond"
        )
    if tensor.size not in (1, None):
        raise ShapeError(
            f"switch: the index must be one value, got shape {tensor.shape}; "
            "to choose a branch for each element, use ua.vmap"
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
