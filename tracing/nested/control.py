"""`cond`, `while_loop` and `scan`: plain Python when run immediately, subgraphs when traced."""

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
from unified_api.tracing.nested.selection import advance, among, any_example_op, is_mapped
from unified_api.tracing.nested.subgraphs import (
    check_branches,
    check_specs,
    traced_cond,
    traced_scan,
    traced_while_with_flag,
)

Y = TypeVar("Y")


def cond(pred: Data, if_true: Callable[..., R], if_false: Callable[..., R], *operands: Tree) -> R:
    """`if_true(*operands)` if `pred` holds, else `if_false(*operands)`. Only that branch runs.

    Both must give the same structure, order of dict keys, shapes and dtypes.

    >>> ua.function(lambda x: ua.cond(x > 0, ua.sqrt, ua.negative, x))(np.float64(9))
    Tensor(3., dtype=float64)
    """
    operands = arrays_to_tensors(operands)

    def branch(function: Callable[..., R]) -> Callable[[], R]:
        # Each has containers of its own, so that what one does to them shows in no mode.
        return lambda: _as_tensors(call_on_copies(function, map_leaves(lambda x: x, operands), {}))

    if type(pred) is not bool:
        pred = _predicate("cond", pred)
        if current().tracing:
            branches = [branch(purity_checked(f, repeats=False)) for f in (if_true, if_false)]
            return traced_cond(pred, *branches)  # type: ignore[no-any-return]
        if is_mapped(pred):
            return _selected(pred, branch(if_true), branch(if_false))
    return branch(if_true if pred else if_false)()


def _selected(pred: Tensor, if_true: Callable[[], R], if_false: Callable[[], R]) -> R:
    """An immediate `cond` under `vmap`."""
    branches = [(pred, if_true), (~pred, if_false)]
    results = [among(active, branch) for active, branch in branches if any_example_op(active)]
    if not results:  # as there are no examples
        return traced_cond(pred, if_true, if_false)  # type: ignore[no-any-return]
    firsts, structure = flatten(results[0])
    seconds = check_branches(results[0], results[-1])
    chosen = [where(pred, a, b) if type(a) is Tensor else a for a, b in zip(firsts, seconds)]
    return structure.unflatten(chosen)  # type: ignore[no-any-return]


def while_loop(
    cond: Callable[[Any], Any], body: Callable[[Any], R], state: Tree, max_steps: int | None = None
) -> R:
    """Repeat `state = body(state)` while `cond(state)` holds.

    The state keeps its structure, shapes and dtypes. Gradients need no bound on the steps.

    Args:
        cond: Gives one bool for a state. A deliberate cap on the steps belongs here.
        body: Gives the next state.
        state: A tree of tensors and numbers.
        max_steps: A guard against a loop that does not end.

    Raises:
        NumericsError: `cond` still holds after `max_steps` steps.

    >>> ua.while_loop(lambda s: s[0] < s[1], lambda s: (s[0] + s[1] + 1, s[1]), (2, 5))[0]
    Tensor(8, dtype=int64)
    """
    if max_steps is not None and (max_steps := as_int("while_loop", "max_steps", max_steps)) < 0:
        raise ArgumentError(f"while_loop: max_steps cannot be negative, got {max_steps}")
    carry: Carry[R] = Carry("while_loop", "state", state)
    cond, body = purity_checked(cond), purity_checked(body)

    def test(leaves: Sequence[Tensor]) -> Tensor:
        return _predicate("while_loop", cond(carry.tree(leaves)))

    def step(leaves: Sequence[Tensor]) -> list[Tensor]:
        leaves = carry.leaves(body(carry.tree(leaves)))
        return [test(leaves), *leaves]

    going, *leaves = test(carry.first), *carry.first
    if current().tracing:
        going, *leaves = traced_while_with_flag(step, going, leaves, max_steps)
    else:
        for _ in itertools.count() if max_steps is None else range(max_steps):
            if not (any_example_op(going) if is_mapped(going) else going):
                break
            going, *leaves = advance(step, going, leaves) if is_mapped(going) else step(leaves)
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
    """Run `carry, y = step(carry, x)` for each `x` along the first axis of `xs`; stack the `y`s.

    `xs` is a tree of tensors, or `None` with a `length`. Traced, the step is recorded once.

    >>> ua.scan(lambda total, x: (total + x, total), 0, np.arange(1, 5))
    (Tensor(10, dtype=int64), Tensor([0, 1, 3, 6], dtype=int64))
    """
    state: Carry[R] = Carry("scan", "carry", carry)
    step = purity_checked(step)
    sequences, xs_structure = flatten(_only_tensors("scan", "xs", xs))
    used = len(sequences)
    if isinstance(length, Tensor) and is_pending_size(length):
        sequences, length = [*sequences, arange(length)], None  # which brings it at the call
    length = _length(sequences, length)
    result: Any = None  # of the latest step, with the marks of idle gradients

    def flat_step(leaves: Sequence[Tensor], x: Sequence[Tensor]) -> tuple[list[Tensor], Any]:
        nonlocal result
        result = step(state.tree(leaves), xs_structure.unflatten(x[:used]))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ArgumentTypeError(f"scan: the step must return a pair (carry, y), got {result!r}")
        return state.leaves(result[0]), _only_tensors("scan", "y", result[1])

    if current().tracing or not length:  # with no steps, only a trace can tell the shapes of `y`
        leaves, ys = traced_scan(flat_step, state.first, sequences, length, reverse)
        return with_idle_marks((state.tree(leaves), ys), tuple(result))
    leaves, columns = state.first, [unstack(x) for x in sequences]
    rows: list[Any] = []
    for i in range(length)[:: -1 if reverse else 1]:
        leaves, y = flat_step(leaves, [column[i] for column in columns])
        if rows:
            check_specs("scan: every step must give the same `y`", "y", rows[0], y)
        rows.append(y)
    rows = rows[::-1] if reverse else rows
    ys = map_leaves(lambda *column: stack(column), *rows)
    return with_idle_marks((state.tree(leaves), ys), tuple(result))


class Carry(Generic[R]):
    """A tree that goes round a loop, and must come back as it went."""

    def __init__(self, name: str, role: str, tree: Any) -> None:
        self._name, self._role = name, role
        self._initial = _only_tensors(name, role, tree)
        first, self._structure = flatten(self._initial)
        self.first = _distinct(first)

    def tree(self, leaves: Sequence[Tensor]) -> R:
        return self._structure.unflatten(leaves)  # type: ignore[no-any-return]

    def leaves(self, tree: Any) -> list[Tensor]:
        rule = f"{self._name}: the {self._role} must come back as it went in"
        tree = _only_tensors(self._name, self._role, tree)
        found = check_specs(rule, self._role, self._initial, tree)
        return found if len(set(found)) == len(found) else _distinct(found)


def _distinct(carry: list[Tensor]) -> list[Tensor]:
    """Tensors that a tape in the step can tell from all others, as it can in a traced step."""
    return carry if current().tracing else [identity(x) if x.spec.inexact else x for x in carry]


def _as_tensors(tree: R) -> R:
    def convert(x: Any) -> Any:
        numeric = isinstance(x, Operand) or is_array(x) or scalar_type(x)
        return with_own_memory(to_tensor(x)) if numeric else x

    return as_results(tree) if type(tree) is Tensor else map_leaves(convert, tree)


def _only_tensors(name: str, role: str, tree: Any) -> Any:
    tree = _as_tensors(tree)
    for index, leaf in enumerate(flatten(tree)[0]):
        if type(leaf) is not Tensor:
            raise ArgumentTypeError(
                f"{name}: {paths(tree, role)[index]} is {leaf!r}, which is no tensor or number; "
                "close over it instead"
            )
    return tree


def _predicate(name: str, pred: Any) -> Tensor:
    tensor = to_tensor(pred)
    if tensor.dtype is not dtypes.bool:
        raise DTypeError(f"{name}: the condition must be a bool, got {tensor.dtype}; compare it")
    if tensor.size not in (1, None):
        raise ShapeError(
            f"{name}: the condition must be one value, got shape {tensor.shape}; "
            "reduce it with ua.any or ua.all, or choose elementwise with ua.where"
        )
    return reshape(tensor, ())


def _length(sequences: Sequence[Tensor], length: Any) -> int | None:
    """The number of steps, or `None` if it is known only at the call."""
    if any(x.ndim == 0 for x in sequences):
        raise ShapeError("scan: every tensor in xs needs a first axis to scan over")
    lengths = {x.shape[0] for x in sequences if x.shape is not None} - {None}
    if length is not None:
        lengths.add(as_int("scan", "the length", length))
    elif not sequences:
        raise ArgumentError("scan: without any tensor in xs, it needs a `length`")
    if len(lengths) > 1 or min(lengths, default=0) < 0:
        raise ShapeError(f"scan: there must be one length, at least 0; got {sorted(lengths)}")
    return lengths.pop() if lengths else None
