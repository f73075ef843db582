"""`GradientTape`: a context that records the ops that touch what it watches."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self, final

from unified_api.core.context import Layer, Tensors, current
from unified_api.core.op import Attrs, Op
from unified_api.core.source import user_line
from unified_api.core.spec import TensorSpec, shapes_agree
from unified_api.core.tensor import Operand, Tensor
from unified_api.core.trees import flatten, leaves, leaves_like, paths
from unified_api.errors import (
    ArgumentError,
    ArgumentTypeError,
    DTypeError,
    GradientError,
    ShapeError,
)
from unified_api.gradients import calls, partial
from unified_api.gradients.backward import (
    RULES,
    Entry,
    Key,
    add_cotangent,
    backpropagate,
    descendants,
)
from unified_api.gradients.cotangents import Cotangent, accumulate, unmasked
from unified_api.ops.casting import cast
from unified_api.ops.conversion import to_tensor
from unified_api.ops.creation import ones_like, zeros_like
from unified_api.ops.elementwise import conj
from unified_api.ops.markers import identity, stop_gradient_op
from unified_api.ops.variable import Variable
from unified_api.tracing.builder import trace

if TYPE_CHECKING:
    from unified_api.core.program import Program

_next_key = itertools.count().__next__
_watch_lock = threading.Lock()


@final
class GradientTape(Layer):
    """Records ops, immediate or traced, so that `gradient` can differentiate them.

    It follows the tensors given to `watch`, and every float `Variable`.

    >>> x = ua.asarray(3.0)
    >>> with ua.GradientTape() as tape:
    ...     tape.watch(x)
    ...     y = x * x
    >>> tape.gradient(y, x)
    Tensor(6., dtype=float64)
    """

    def __init__(self, persistent: bool = False) -> None:
        self.persistent = persistent
        self._entries: list[Entry] = []
        self._tracked: set[Key] = set()
        self._watched: set[Key] = set()
        self._late: list[tuple[Key, int]] = []  # watched only from that entry on
        self._reads: dict[Variable, list[Tensor]] = {}
        self._variables: set[Variable] | None = None  # those to follow, if not all
        self._state = {"active": False, "spent": False}  # shared with copies for other backends

    def watch(self, *trees: Any) -> None:
        """Follow these tensors from now on. Integer and boolean ones have no gradient."""
        for x in leaves(trees):
            if not isinstance(x, Operand):
                raise ArgumentTypeError(
                    f"watch: a tape follows tensors and variables, not {type(x).__name__}; "
                    "write x = ua.asarray(x) first, and compute with that"
                )
            if isinstance(x, Tensor) and x.spec.inexact:
                x = to_tensor(x)
                late = self._entries and x._key not in self._tracked
                with _watch_lock:
                    self._follow(x)
                if late:
                    self._late.append((x._key, len(self._entries)))

    def _follow(self, x: Tensor) -> None:
        if x._key is None:
            x._key = _next_key()
        self._tracked.add(x._key)
        self._watched.add(x._key)

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        outputs = self.parent.execute(op, inputs, attrs)
        tracked = self._tracked
        for x in inputs:
            if x._key in tracked:
                break
        else:
            return outputs
        if op.multiple:
            self._record(op, inputs, attrs, outputs, [y for y in outputs if y.spec.inexact])
            return outputs
        # The same as `_record`, for one output: this runs once for every op of a model.
        y = outputs[0]
        if y.spec.inexact and op is not stop_gradient_op:
            if y._key is None:
                y._key = _next_key()
            tracked.add(y._key)
            if self.locates:
                self._entries.append((op, inputs, attrs, outputs, user_line()))
            elif y.spec.large or x.spec.large:
                *kept, y = self._only_needed(op, inputs, attrs, y)
                self._entries.append((op, tuple(kept), attrs, (y,), None))
            else:
                self._entries.append((op, inputs, attrs, outputs, None))
        return outputs

    def _record(
        self, op: Op, inputs: Tensors, attrs: Attrs, outputs: Tensors, follow: Sequence[Tensor]
    ) -> None:
        for y in follow:
            y._key = _next_key() if y._key is None else y._key
            self._tracked.add(y._key)
        if follow:
            self._entries.append(
                (op, inputs, attrs, outputs, user_line() if self.locates else None)
            )

    def _only_needed(self, op: Op, inputs: Tensors, attrs: Attrs, y: Tensor) -> list[Tensor]:
        """The inputs and the output, without the values that the op's rules will not read."""
        tensors = [*inputs, y]
        wanted = tuple([x._key in self._tracked for x in inputs])
        needed = _values_read(op, tuple([x.spec for x in tensors]), tuple(attrs.items()), wanted)
        for index, (x, need) in enumerate(zip(tensors, needed)):
            if not need:
                tensors[index] = Tensor(None, x.spec)
                tensors[index]._key = x._key
        return tensors

    def call(self, program: Program, inputs: Tensors) -> Tensors:
        wanted = tuple([x._key in self._tracked for x in inputs])
        if not any(wanted):
            return self.parent.call(program, inputs)
        if self.locates:
            return program.replay(inputs)
        split = program.derive((calls.Split, wanted), lambda: calls.Split(program, wanted))
        outputs = self.parent.call(split.forward, inputs)
        follow = [y for y, depends in zip(outputs, split.depends) if depends]
        self._record(calls.call_op, inputs, {"split": split}, outputs, follow)
        return outputs[: len(program.outputs)]

    def read(self, variable: Variable) -> Tensor:
        value = self.parent.read(variable)
        if variable.spec.inexact and (self._variables is None or variable in self._variables):
            self._follow(value)
            self._reads.setdefault(variable, []).append(value)
        return value

    def is_recording(self, tensor: Tensor) -> bool:
        return tensor._key in self._tracked or self.parent.is_recording(tensor)

    def __enter__(self) -> Self:
        if self._state["active"]:
            raise GradientError("this tape is recording already; nest a second GradientTape")
        self._state["active"] = True
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        self._state["active"] = False
        super().__exit__(*exception)

    def gradient(
        self, target: Any, sources: Any, cotangent: Any = None, unconnected: str = "none"
    ) -> Any:
        """The gradient of `target` with respect to `sources`, as a tree like `sources`.

        Both are trees. `cotangent` weights the target, and defaults to ones. A source that the
        target does not depend on gets `None`, `"zeros"` or an `"error"`, as `unconnected` says.
        """
        if unconnected not in ("none", "zeros", "error"):
            raise ArgumentError(f"unconnected is 'none', 'zeros' or 'error', not {unconnected!r}")
        found, structure = flatten(sources)
        for x in found:
            if not isinstance(x, Operand):
                raise ArgumentTypeError(
                    f"gradient: a source is a watched tensor or a variable, not {type(x).__name__}"
                )
        targets, seeds = flatten_seeds(target, cotangent)
        recorded = any(y._key in self._tracked for y in targets)
        watched = [type(x) is Variable or x._tensor()._key in self._tracked for x in found]
        gradients = self._gradients(targets, seeds, found)
        for index, (x, gradient) in enumerate(zip(found, gradients)):
            if gradient is None and unconnected == "zeros":
                gradients[index] = zeros_like(x)
            elif gradient is None and unconnected == "error":
                reason = (
                    "that source was never watched; call tape.watch before using it"
                    if not watched[index]
                    else "no differentiable ops lead from it to the target"
                    if recorded
                    else "the tape did not record the target; it may have been computed after the "
                    "tape's `with` block, or not from anything watched"
                )
                path = paths(sources, "sources")[index]
                raise GradientError(f"gradient: the target is unconnected to {path}: {reason}")
        return structure.unflatten(gradients)

    def _gradients(
        self, targets: Sequence[Tensor], seeds: Sequence[Tensor], sources: Sequence[Operand]
    ) -> list[Tensor | None]:
        """Gradients as users see them. A variable's is the sum over all its reads."""
        groups = [
            self._reads.get(x, ()) if type(x) is Variable else (x._tensor(),) for x in sources
        ]
        flat = iter(self._backward(targets, list(map(conj, seeds)), [x for g in groups for x in g]))
        gradients: list[Tensor | None] = []
        for group in groups:
            total = None
            for part in itertools.islice(flat, len(group)):
                total = (
                    total if part is None else part if total is None else accumulate(total, part)
                )
            gradients.append(None if total is None else conj(unmasked(total)))
        if current().locates and not current().tracing:
            identity(to_tensor(0.0))  # so that `check_numerics` sees that the last rule is over
        return gradients

    def _backward(
        self,
        targets: Sequence[Tensor],
        seeds: Sequence[Cotangent | None],
        sources: Sequence[Tensor],
    ) -> list[Cotangent | None]:
        """The engine's own cotangents of `sources`, given those of `targets`."""
        if self._state["spent"]:
            raise GradientError(
                "this tape has given its gradient and freed what it recorded; "
                "use GradientTape(persistent=True) to ask more than once"
            )
        keys = {x._key for x in sources} & self._tracked
        entries = list(self._entries)
        live = set(self._tracked) if keys >= self._watched else descendants(entries, keys)
        if not self.persistent:
            self._state["spent"] = True
            for record in (self._entries, self._tracked, self._watched, self._reads):
                record.clear()
        given = [(y, g) for y, g in zip(targets, seeds) if g is not None and y._key in live]
        if current().tracing and partial.has_partial_shapes(entries):
            return partial.defer_backward(entries, given, sources, live)
        cotangents: dict[Key, Cotangent] = {}
        for y, g in given:
            add_cotangent(cotangents, y._key, g)
        for key, start in reversed(self._late):
            backpropagate(entries, cotangents, live, keys, start)
            live.discard(key)
        backpropagate(entries, cotangents, live, keys, 0)
        return [cotangents.get(x._key) for x in sources]


def pull_back(
    function: Callable[[Tensors], Sequence[Tensor]],
    inputs: Sequence[Tensor],
    wanted: Sequence[bool],
    cotangents: Sequence[Cotangent | None],
) -> list[Cotangent | None]:
    """Run a flat function under a new tape, and give the cotangent of each wanted input."""
    inputs = tuple(identity(x) if want else x for x, want in zip(inputs, wanted))
    with GradientTape() as tape:
        tape.watch([x for x, want in zip(inputs, wanted) if want])
        outputs = function(inputs)
    return tape._backward(outputs, cotangents, inputs)


def flatten_seeds(target: Any, cotangent: Any) -> tuple[list[Tensor], list[Tensor]]:
    """The inexact tensors of the target, and the cotangent of each."""
    found, structure = flatten(target)
    if type(target) in (list, tuple) and type(cotangent) in (list, tuple):
        cotangent = type(target)(cotangent)
    given = (
        [...] * len(found)
        if cotangent is None
        else leaves_like(structure, cotangent, "the cotangent")
    )
    targets, seeds = [], []
    for y, g in zip(found, given):
        if not isinstance(y, Operand) or not y.spec.inexact or g is None:
            continue
        seed = ones_like(y) if g is ... else to_tensor(g)
        if not shapes_agree(seed.shape, y.shape):
            raise ShapeError(
                f"the cotangent has shape {seed.shape} but its target has shape {y.shape}"
            )
        if seed.dtype.kind == "c" != y.dtype.kind:
            raise DTypeError(f"the cotangent is {seed.dtype} but its target is {y.dtype}")
        targets.append(to_tensor(y))
        seeds.append(cast(seed, y.dtype))
    return targets, seeds


@functools.lru_cache(maxsize=4096)
def _values_read(
    op: Op,
    specs: tuple[TensorSpec, ...],
    attrs: tuple[tuple[str, Any], ...],
    wanted: tuple[bool, ...],
) -> tuple[bool, ...]:
    """Which of an op's inputs and output its rules read, as tracing them shows."""
    if op not in RULES:
        return (True,) * len(specs)

    def apply_rules(g: Tensor, *tensors: Tensor) -> list[Any]:
        rules = [rule for rule, want in zip(RULES[op], wanted) if want and rule is not None]
        return [rule(g, tensors[-1], *tensors[:-1], **dict(attrs)) for rule in rules]

    try:
        program = trace(apply_rules, (specs[-1], *specs))._program
    except GradientError:  # which is for the backward pass to raise, if it ever gets here
        return (True,) * len(specs)
    used = {*program.outputs, *(value for node in program.nodes for value in node.inputs)}
    return tuple(value in used for value in program.inputs[1:])
