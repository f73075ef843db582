"""`GradientTape`: a context that records the ops that touch what it watches."""

import itertools
import threading
from collections.abc import Sequence
from typing import Any, NoReturn, Self, final

from unified_api.core import (
    Attrs,
    Cell,
    Op,
    Operand,
    Tensor,
    Tensors,
    Tree,
    current,
    kept,
    shapes_agree,
    strays,
    user_line,
)
from unified_api.core.attributes import NO_ATTRS
from unified_api.core.program import call_op
from unified_api.core.trees import flatten, leaves, leaves_like, paths
from unified_api.errors import (
    ArgumentError,
    ArgumentTypeError,
    DTypeError,
    GradientError,
    ShapeError,
)
from unified_api.gradients.cotangents import Cotangents, accumulate, unmasked
from unified_api.gradients.deferred import defer_backward, has_partial_shapes
from unified_api.gradients.linearize import linearize
from unified_api.gradients.masks import Key
from unified_api.gradients.reverse import Recorder, backpropagate, descendants, seeded
from unified_api.gradients.segments import without_values
from unified_api.gradients.table import MISSED, no_gradient
from unified_api.ops.conversion import cast, to_tensor
from unified_api.ops.creation import ones_like, zeros_like
from unified_api.ops.elementwise import conj
from unified_api.ops.markers import identity, reassign
from unified_api.ops.variable import Variable

_watch_lock = threading.Lock()


def _refuse(*_: object) -> NoReturn:
    raise no_gradient("an op", MISSED)


# Stands on a tape for an op that it missed.
missed_op = Op("missed", _refuse, definition=_refuse, multiple=True)


@final
class GradientTape(Recorder):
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
        super().__init__()
        self.persistent = persistent
        self._watched: set[Key] = set()
        self._late: dict[Key, int] = {}  # watched only from that entry on
        self._reads: dict[Cell, list[Tensor]] = {}
        self._variables: set[Cell] | None = None  # those to follow, if not all
        self._aliases: dict[Cell, Cell] = {}  # those that it has made, and what each stands for
        self._assigned: dict[Cell, Key] = {}  # the variables that were given a followed value
        self._unguarded: set[Key] = set()  # whose values may leave, as no gradient is to be had
        self._state = {"active": False, "spent": False}  # shared with copies for other backends

    def watch(self, *trees: Tree) -> None:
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
                    self._late[x._key] = len(self._entries)

    def _follow(self, x: Tensor) -> None:
        super()._follow(x)
        self._watched.add(x._key)

    def apply(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors | None:
        if op is not call_op or self.locates:
            return super().apply(op, inputs, attrs)
        # A compiled function stays whole: one compiled forward now, and one compiled backward.
        program = attrs["program"]
        linear = linearize(program, [x._key in self._tracked for x in inputs])
        outputs = current().call(linear.forward, inputs)
        inputs = tuple(map(kept, inputs))
        self._record(op, inputs, {"program": linear.forward}, outputs, linear.depends)
        return outputs[: len(program.outputs)]

    def is_recording(self, tensor: Tensor) -> bool:
        own = self.owns(tensor) and tensor._key not in self._unguarded
        return own or self.parent.is_recording(tensor)

    def read(self, variable: Cell) -> Tensor:
        base = self._aliases.get(variable, variable)
        value = self.parent.read(base)
        if self._follows(variable):
            self._follow(value)
            self._reads.setdefault(variable, []).append(value)
        if base in self._assigned:  # so that the backward pass can tell that it stops here
            new = Tensor(value._data, value.spec)
            new._key = self._assigned[base]
            followed = self.owns(value)
            (value,) = self.execute(reassign, (new, value), NO_ATTRS)
            if not followed:
                self._unguarded.add(value._key)
        return value

    def write(self, variable: Cell, value: Tensor) -> None:
        base = self._aliases.get(variable, variable)
        self.parent.write(base, value)
        self._note(base, value)

    def declare(self, variable: Cell, value: Tensor) -> None:
        self.parent.declare(variable, value)
        self._note(variable, value)

    def _note(self, variable: Cell, value: Tensor) -> None:
        if self.owns(value):
            self._assigned[variable] = value._key

    def _follows(self, variable: Cell) -> bool:
        return variable.spec.inexact and (self._variables is None or variable in self._variables)

    def _unshared(self, variable: Variable, taken: frozenset[int]) -> Variable:
        """A followed variable, or an alias if another argument or an outer `grad` has it too."""
        alias = variable
        while id(alias) in taken and self._follows(variable):
            alias = alias._aliased()
        if alias is not variable and self._variables is not None:
            self._variables.add(alias)
            self._aliases[alias] = variable
        return alias

    def _missed_op(self, inputs: Tensors, outputs: Tensors) -> None:
        if not any(map(self.owns, inputs)):
            return
        floats = [y for y in outputs if y.spec.inexact]
        for y in floats:
            Recorder._follow(self, y)
            if not self._is_private:
                self._unguarded.add(y._key)
        xs, ys = tuple(map(without_values, inputs)), tuple(map(without_values, floats))
        self._entries.append((missed_op, xs, NO_ATTRS, ys, user_line()))

    def _missed_read(self, variable: Cell, value: Tensor) -> None:
        if self._follows(variable):
            self._follow(value)
            self._reads.setdefault(variable, []).append(without_values(value))

    def _would_miss(self, x: Tensor) -> bool:
        shared = x._key in self._unguarded or (x._key in self._watched and not self._is_private)
        return self.owns(x) and not shared

    @property
    def _is_private(self) -> bool:
        """Whether it follows only `grad`'s own copies, so another thread is working for it."""
        return self._variables == set()

    def __enter__(self) -> Self:
        if self._state["active"]:
            raise GradientError("this tape is recording already; nest a second GradientTape")
        self._state["active"] = True
        strays.join(self)
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        strays.leave(self)
        self._assigned.clear()
        self._state["active"] = False

    def gradient(
        self, target: Tree, sources: Tree, cotangent: Tree = None, unconnected: str = "none"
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
        watched = [isinstance(x, Variable) or x._tensor()._key in self._tracked for x in found]
        gradients = self._gradients(targets, seeds, found)
        for index, (x, gradient) in enumerate(zip(found, gradients)):
            if gradient is None and unconnected == "zeros":
                gradients[index] = zeros_like(x)
            elif gradient is None and unconnected == "error":
                reason = _why_unconnected(watched[index], recorded)
                path = paths(sources, "sources")[index]
                raise GradientError(f"gradient: the target is unconnected to {path}: {reason}")
        return structure.unflatten(gradients)

    def _gradients(
        self, targets: Sequence[Tensor], seeds: Cotangents, sources: Sequence[Operand]
    ) -> list[Tensor | None]:
        """Gradients as users see them. A variable's is the sum over all its reads."""
        groups = list(map(self._uses, sources))
        seeds = [conj(g) if type(g) is Tensor else g for g in seeds]  # a masked one is real
        flat = iter(self._backward(targets, seeds, [*itertools.chain(*groups)]))
        gradients: list[Tensor | None] = []
        for group in groups:
            total = None
            for g in itertools.islice(flat, len(group)):
                if g is not None:
                    total = accumulate(total, g)
            gradients.append(None if total is None else conj(unmasked(total)))
        if current().locates and not current().tracing:
            identity(to_tensor(0.0))  # so that `check_numerics` sees that the last rule is over
        return gradients

    def _uses(self, source: Operand) -> list[Tensor]:
        """A tensor itself, or the reads of a variable."""
        if not isinstance(source, Cell):
            return [source._tensor()]
        # A function that ignores an alias means the variable that it closes over.
        base = self._aliases.get(source, source)
        return list(self._reads.get(source) or self._reads.get(base, []))

    def _backward(
        self, targets: Sequence[Tensor], seeds: Cotangents, sources: Sequence[Tensor]
    ) -> Cotangents:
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
        if current().tracing and has_partial_shapes(entries):
            return defer_backward(entries, tuple(targets), seeds, tuple(sources), live, self._late)
        cotangents = seeded(targets, seeds, live)
        for key, start in reversed(self._late.items()):
            backpropagate(entries, cotangents, live, keys, start)
            live.discard(key)
        backpropagate(entries, cotangents, live, keys)
        return [cotangents.get(x._key) for x in sources]


def _why_unconnected(source_watched: bool, target_recorded: bool) -> str:
    if not source_watched:
        return "that source was never watched; call tape.watch before using it"
    if target_recorded:
        return "no differentiable ops lead from it to the target"
    return (
        "the tape did not record the target; it may have been computed after the tape's `with` "
        "block, or not from anything watched"
    )


def flatten_seeds(target: Any, cotangent: Any) -> tuple[list[Tensor], list[Tensor]]:
    """The inexact tensors of the target, and the cotangent of each."""
    found, structure = flatten(target)
    if type(target) in (list, tuple) and type(cotangent) in (list, tuple):
        cotangent = type(target)(cotangent)
    ones = [...] * len(found)
    given = ones if cotangent is None else leaves_like(structure, cotangent, "the cotangent")
    targets, seeds = [], []
    for y, g in zip(found, given):
        if not isinstance(y, Operand) or not y.spec.inexact or g is None:
            continue
        seeds.append(ones_like(y) if g is ... else fitted(g, y, "cotangent", "target"))
        targets.append(to_tensor(y))
    return targets, seeds


def fitted(given: Any, x: Operand, what: str, owner: str) -> Tensor:
    """A user's cotangent or tangent of `x`, in the dtype of that."""
    seed = kept(to_tensor(given))
    if not shapes_agree(seed.shape, x.shape):
        raise ShapeError(f"the {what} has shape {seed.shape} but its {owner} has shape {x.shape}")
    if seed.dtype.kind == "c" and x.dtype.kind != "c":
        raise DTypeError(f"the {what} is {seed.dtype} but its {owner} is {x.dtype}")
    return cast(seed, x.dtype)
