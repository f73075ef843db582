"""`GradientTape`: a context that records the ops that touch what it watches."""

import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, Self, final

from unified_api.core import (
    Attrs,
    Cell,
    Op,
    Operand,
    Program,
    Tensor,
    Tensors,
    Tree,
    current,
    other_threads,
    shapes_agree,
    user_line,
    with_own_memory,
)
from unified_api.core.attributes import NO_ATTRS
from unified_api.core.dtypes import COMPLEX
from unified_api.core.layer import Layer, Owned, Transform
from unified_api.core.program import call_op
from unified_api.core.static import spread
from unified_api.core.tensor import Key as NewKey
from unified_api.core.tensor import with_key
from unified_api.core.trees import (
    flatten,
    flatten_above,
    is_module,
    leaves,
    leaves_like,
    map_leaves,
    paths,
    unchecked,
)
from unified_api.errors import (
    ArgumentError,
    ArgumentTypeError,
    DTypeError,
    GradientError,
    ShapeError,
)
from unified_api.gradients import origins
from unified_api.gradients.analysis.liveness import Key
from unified_api.gradients.cotangents import Cotangent, Cotangents, accumulate, flag_of, unmasked
from unified_api.gradients.engine.deferred import defer_backward, has_partial_shapes
from unified_api.gradients.engine.hidden_paths import refuse_hidden_paths
from unified_api.gradients.engine.linearize import linearize
from unified_api.gradients.engine.reverse import Recorder, backpropagate, descendants, seeded
from unified_api.gradients.entries import without_values
from unified_api.gradients.table import MISSED, no_gradient
from unified_api.ops.creation import ones_like, zeros_like
from unified_api.ops.elementwise import conj
from unified_api.ops.markers import identity
from unified_api.ops.tensor.conversion import cast, to_tensor
from unified_api.ops.tensor.idle_gradient import IdleGradient
from unified_api.ops.variable import Variable
from unified_api.tracing.builder import Builder, TracedValue, same_tensors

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
        self._namesakes: dict[Key, list[Tensor]] = {}  # a watched tensor's names in a trace
        self._reads: dict[Cell, list[Tensor]] = {}
        self._variables: set[Cell] | None = None  # those to follow, if not all
        self._held: set[Cell] = set()  # those whose values stand in for them in an argument
        self._trace: Builder | None = None  # the one whose ops it records
        self._unguarded: set[Key] = set()  # whose values may leave, as no gradient is to be had
        self._shared: set[Key] = set()  # which other threads may use for work of their own
        # Shared with copies for other backends.
        self._state = {"active": False, "spent": False, "branched": False}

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
                if self._state["active"] and type(x._data) in (TracedValue, Owned):
                    self._require_in_reach("watch", x)
                twins = same_tensors(x) if current().tracing else [x]
                for twin in twins:
                    self._watch(twin)
                if len(twins) > 1:
                    self._namesakes.update({twin._key: twins for twin in twins})

    def _watch(self, x: Tensor) -> None:
        late = self._entries and x._key not in self._tracked
        with _watch_lock:
            self._follow(x)
        self._shared.add(x._key)
        if late:
            self._late[x._key] = len(self._entries)

    def _follow(self, x: Tensor) -> None:
        if x._key is None:  # as in `Recorder._follow`, a call of which would slow every source
            x._key = NewKey()
        self._tracked.add(x._key)
        self._watched.add(x._key)

    def apply(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors | None:
        if _branches(op, attrs):
            self._state["branched"] = True
        if op is not call_op or self.locates:
            return super().apply(op, inputs, attrs)
        # A compiled function stays whole: one compiled forward now, and one compiled backward.
        program = attrs["program"]
        linear = linearize(program, [x._key in self._tracked for x in inputs])
        outputs = current().call(linear.forward, inputs)
        inputs = tuple(map(with_own_memory, inputs))
        self._record(op, inputs, {"program": linear.forward}, outputs, linear.depends)
        return outputs[: len(program.outputs)]

    def is_recording(self, tensor: Tensor) -> bool:
        own = self.owns(tensor) and tensor._key not in self._unguarded
        return own or self.parent.is_recording(tensor)

    def write(self, variable: Cell, value: Tensor) -> None:
        if variable in self._held:
            raise GradientError(
                "a variable is assigned that is in two arguments, one of which is held constant "
                "and so would not see the new value; pass the variable once"
            )
        super().write(variable, value)

    def _note_read(self, variable: Cell, value: Tensor) -> None:
        if self._follows(variable):
            self._follow(value)
            self._reads.setdefault(variable, []).append(value)

    def _follows(self, variable: Cell) -> bool:
        chosen = self._variables is None or variable in self._variables
        return chosen and variable.spec.inexact and not self._state["spent"]

    def _missed_op(self, inputs: Tensors, outputs: Tensors) -> None:
        if not any(map(self.owns, inputs)):
            return
        floats = [y for y in outputs if y.spec.inexact]
        # A thread that holds a tensor which was computed under the tape is working for the tape.
        is_own_work = not any(map(self._would_miss, inputs))
        for y in floats:
            Recorder._follow(self, y)
            if is_own_work:
                self._unguarded.add(y._key)
        xs, ys = tuple(map(without_values, inputs)), tuple(map(without_values, floats))
        self._entries.append((missed_op, xs, NO_ATTRS, ys, user_line()))

    def _missed_read(self, variable: Cell, value: Tensor) -> None:
        if variable in self._assigned:
            super()._missed_read(variable, value)
            if not self._is_private and self.owns(value):
                self._unguarded.add(value._key)
        elif self._follows(variable):
            self._follow(value)
            self._shared.add(value._key)
            self._reads.setdefault(variable, []).append(without_values(value))

    def _would_miss(self, x: Tensor) -> bool:
        return self.owns(x) and x._key not in self._shared and x._key not in self._unguarded

    @property
    def _is_private(self) -> bool:
        """Whether it follows only `grad`'s own copies, so another thread is working for it."""
        return self._variables == set()

    def __enter__(self) -> Self:
        if self._state["active"]:
            raise GradientError("this tape is recording already; nest a second GradientTape")
        self._state["active"] = True
        other_threads.join(self)
        super().__enter__()
        self._trace = self.root if self.tracing else None  # type: ignore[assignment]
        return self

    def _leave(self, interrupted: bool) -> None:
        super()._leave(interrupted)
        other_threads.leave(self)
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
        if self._trace is not None and self._trace.finished:
            raise GradientError(
                f"gradient: this tape recorded inside the trace of {self._trace.name!r}, which has "
                "finished. Ask for the gradient in that function, or open the tape around its call."
            )
        if type(target) is not Tensor:
            target = map_leaves(self._as_target, target)
        targets, seeds = flatten_seeds(target, cotangent)
        for x in (*targets, *found):
            if isinstance(x, Tensor) and type(x._data) in (TracedValue, Owned):
                self._require_in_reach("gradient", x._tensor())
        refuse_hidden_paths(self._entries, found, targets)
        recorded = any(y._key in self._tracked for y in targets)
        watched = [isinstance(x, Variable) or x._tensor()._key in self._tracked for x in found]
        asked = _are_asked_for(sources, found)
        chosen = list(itertools.compress(found, asked))
        gradients = spread(self._gradients(targets, seeds, chosen), asked)
        origins.note(structure, found, gradients)
        for index, (x, gradient) in enumerate(zip(found, gradients)):
            if not asked[index]:
                continue
            if gradient is None and unconnected == "zeros":
                gradients[index] = zeros_like(x)
            elif gradient is None and unconnected == "error":
                reason = _why_unconnected(watched[index], recorded)
                path = paths(sources, "sources")[index]
                raise GradientError(f"gradient: the target is unconnected to {path}: {reason}")
        return unchecked(structure).unflatten(gradients)

    def _as_target(self, y: Any) -> Any:
        """A variable as if it had been read under the tape. Anything else stays as it is."""
        if not isinstance(y, Cell):
            return y
        value = y._tensor()
        if y in self._assigned:
            return with_key(value, self._assigned[y])
        if not self.owns(value):
            self._note_read(y, value)
        return value

    def _require_in_reach(self, method: str, x: Tensor) -> None:
        """Refuse a tensor of a trace or a `vmap` that began after the tape, which sees it whole."""
        data = x._data
        if self.owns(x) or not hasattr(self, "parent"):
            return
        if type(data) is Owned:
            visible = any(isinstance(each, Transform) and each.owns(x) for each in self._beneath())
        else:
            visible = self._trace in (current().root, data.trace)
        if not visible:
            raise GradientError(
                f"{method}: this tensor is from a traced or mapped function, which the tape, being "
                f"outside it, cannot see into. Call `{method}` outside, or open the tape inside."
            )

    def _beneath(self) -> Iterator[Layer]:
        context = self.parent
        while isinstance(context, Layer):
            yield context
            context = context.parent

    def _gradients(
        self, targets: Sequence[Tensor], seeds: Cotangents, sources: Sequence[Operand]
    ) -> list[Tensor | None]:
        """Gradients as users see them. A variable's is the sum over all its reads."""
        seeds = [conj(g) if type(g) is Tensor else g for g in seeds]  # a masked one is real
        gradients: list[Any] = list(self._totals(targets, seeds, sources))
        for index, g in enumerate(gradients):
            if g is not None and (type(g) is not Tensor or g.spec.dtype in COMPLEX):
                gradients[index] = self._as_gradient(g, sources[index])
        if current().locates and not current().tracing:
            identity(to_tensor(0.0))  # so that `check_numerics` sees that the last rule is over
        return gradients

    def _totals(
        self, targets: Sequence[Tensor], seeds: Cotangents, sources: Sequence[Any]
    ) -> Cotangents:
        """Return the cotangent of each source, summed over its uses."""
        if not self._namesakes and set(map(type, sources)) == {Tensor}:  # so each has one use
            return self._backward(targets, seeds, sources)
        groups = list(map(self._uses, sources))
        cotangents = iter(self._backward(targets, seeds, [*itertools.chain(*groups)]))
        totals = []
        for group in groups:
            total = None
            for g in itertools.islice(cotangents, len(group)):
                if g is not None:
                    total = accumulate(total, g)
            totals.append(total)
        return totals

    def _as_gradient(self, cotangent: Cotangent, source: Operand) -> Tensor:
        """Return a source's masked or complex cotangent as the gradient that users see."""
        gradient = conj(unmasked(cotangent))
        used = flag_of(cotangent) if self._state["branched"] else None
        if used is not None and isinstance(source, Variable):
            return IdleGradient(gradient, used)  # eagerly, it might have been `None`
        return gradient

    def _uses(self, source: Operand) -> list[Tensor]:
        """A tensor under each of its names, or the reads of a variable."""
        if not isinstance(source, Cell):
            x = source._tensor()
            return self._namesakes.get(x._key) or [x]
        return list(self._reads.get(source, ()))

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
            self._assigned.clear()
            self._namesakes.clear()
            self._shared.clear()
            for record in (self._entries, self._tracked, self._watched, self._reads):
                record.clear()
        if current().tracing and has_partial_shapes(entries):
            return defer_backward(entries, tuple(targets), seeds, tuple(sources), live, self._late)
        cotangents = seeded(targets, seeds, live)
        for key, start in reversed(self._late.items()):
            backpropagate(entries, cotangents, live, keys, start)
            live.discard(key)
        losses = (y._key for y in targets if y.spec.ndim == 0)
        backpropagate(entries, cotangents, live, keys, losses=losses)
        return [cotangents.get(x._key) for x in sources]


def _branches(op: Op, attrs: Attrs) -> bool:
    """Whether the op holds code that runs only under some condition."""

    def search(program: Program) -> bool:
        return any(_branches(node.op, node.attrs) for node in program.nodes)

    programs = [x for x in attrs.values() if type(x) is Program]
    is_conditional = op.name in ("cond", "while_loop")
    return is_conditional or any(x.derive(_branches, lambda x=x: search(x)) for x in programs)  # type: ignore[misc]


def _are_asked_for(sources: Tree, found: Sequence[Operand]) -> list[bool]:
    """For each source, whether it gets a gradient. What is not trainable in a module does not."""
    frozen = {x for x in found if isinstance(x, Variable) and not x.trainable}
    if frozen:
        frozen.difference_update(flatten_above(sources, is_module)[0])
    return [x not in frozen for x in found]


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
    seed = with_own_memory(to_tensor(given))
    if not shapes_agree(seed.shape, x.shape):
        raise ShapeError(f"the {what} has shape {seed.shape} but its {owner} has shape {x.shape}")
    if seed.dtype.kind == "c" and x.dtype.kind != "c":
        raise DTypeError(f"the {what} is {seed.dtype} but its {owner} is {x.dtype}")
    return cast(seed, x.dtype)
