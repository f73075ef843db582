"""`GradientTape`, the public form of reverse mode, on which `grad` and `vjp` are built too.

`Recorder` records ops and `backpropagate` differentiates them. This file adds what users need:
watching tensors and variables, trees of targets and sources, compiled calls that stay compiled, and
errors wherever a gradient would otherwise be lost.

The tape has an *entry* for each recorded op, and knows each tensor by its *key*, `x._key`. A tensor
is *tracked*, or *owned*, if it is watched or was computed from a watched tensor. A *seed* is the
cotangent of a target, from which the backward pass starts. A cotangent is *masked* if it comes with
a boolean tensor that says which of its entries a selection such as `where` kept.
"""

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
from unified_api.core.tensor import Key, with_key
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
from unified_api.gradients.cotangents import Cotangent, Cotangents, accumulate, flag_of, unmasked
from unified_api.gradients.engine.deferred import defer_backward, has_partial_shapes
from unified_api.gradients.engine.hidden_paths import refuse_hidden_paths
from unified_api.gradients.engine.linearize import linearize
from unified_api.gradients.engine.reverse import (
    Recorder,
    backpropagate,
    descendants,
    initial_cotangents,
)
from unified_api.gradients.entries import OptionalKey, without_values
from unified_api.gradients.table import RAN_ELSEWHERE, no_gradient
from unified_api.ops.creation import ones_like, zeros_like
from unified_api.ops.elementwise import conj
from unified_api.ops.markers import identity
from unified_api.ops.tensor.conversion import cast, to_tensor
from unified_api.ops.tensor.idle_gradient import IdleGradient
from unified_api.ops.variable import Variable
from unified_api.tracing.builder import Builder, TracedValue, same_tensors

_watch_lock = threading.Lock()  # or two threads could each give one tensor a different key


def _raise_for_missed_op(*_: object) -> NoReturn:
    raise no_gradient("an op", RAN_ELSEWHERE)


# Stands on a tape for an op that ran in another thread. Differentiating it raises.
missed_op = Op("missed", _raise_for_missed_op, definition=_raise_for_missed_op, multiple=True)


@final
class GradientTape(Recorder):
    """Records the ops inside a `with` block, so that `gradient` can differentiate them.

    A tape follows every floating or complex `Variable` that the block reads, and the tensors that
    are given to `watch`. It works eagerly and inside a traced function. For a higher derivative,
    nest two tapes, and call the inner tape's `gradient` inside the outer tape's block.

    A tape records only the thread that opened it. A gradient that would have to pass through the
    work of another thread raises `GradientError`.

    Args:
        persistent: Whether `gradient` may be called more than once. By default, the first call
            frees what the tape has recorded.

    Raises:
        GradientError: If the tape is entered while it is already recording.

    Example:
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
        # The tracked tensors that can be sources: those that were watched, and variables' reads.
        self._watched: set[OptionalKey] = set()
        # For a tensor that was watched after recording began, the number of entries at that time.
        self._late: dict[OptionalKey, int] = {}
        # For a watched tensor in a trace, its aliases: the traced tensors that would be the same
        # Python object in eager code.
        self._same_tensors: dict[OptionalKey, list[Tensor]] = {}
        self._reads: dict[Cell, list[Tensor]] = {}  # the result of each read of a watched variable
        self._variables: set[Cell] | None = None  # the variables to watch, or `None` for all
        # The variables that `grad` got in two arguments, as in `grad(f)(net, net)`. In the argument
        # that is not differentiated, `f` receives their values instead.
        self._held_constant: set[Cell] = set()
        self._builder: Builder | None = None  # the trace in which the tape was opened, if any
        # Tracked tensors that other threads may use for work of their own, such as logging.
        self._shared_with_threads: set[OptionalKey] = set()
        # The results of such work. No gradient can pass through them, so `float(x)` loses none and
        # is allowed.
        self._other_threads_results: set[OptionalKey] = set()
        # A dict, so that the copies of the tape for other backends share it. The tape is "active"
        # inside its block, "spent" once it has freed its entries, and "branched" once it has
        # recorded code that runs only under some condition.
        self._state = {"active": False, "spent": False, "branched": False}

    def watch(self, *trees: Tree) -> None:
        """Follow these tensors from now on, so that they can be sources of a gradient.

        Ops that ran before this call treat the tensors as constants.

        Args:
            *trees: Tensors, or trees of them. Variables need no watching, and integer and boolean
                tensors have no gradient, so both are ignored.

        Raises:
            ArgumentTypeError: If a leaf is neither a tensor nor a variable, as a NumPy array is.
            GradientError: If a tensor belongs to a traced or mapped function that was called inside
                the tape's block.

        Example:
            >>> params = {"w": ua.asarray(2.0), "b": ua.asarray(1.0)}
            >>> with ua.GradientTape() as tape:
            ...     tape.watch(params)
            ...     y = 3 * params["w"] + params["b"]
            >>> tape.gradient(y, params)["w"]
            Tensor(3., dtype=float64)
        """
        for x in leaves(trees):
            if not isinstance(x, Operand):
                raise ArgumentTypeError(
                    f"watch: a tape follows tensors and variables, not {type(x).__name__}; "
                    "write x = ua.asarray(x) first, and compute with that"
                )
            if isinstance(x, Tensor) and x.spec.inexact:
                x = to_tensor(x)
                if self._state["active"] and type(x._data) in (TracedValue, Owned):
                    self._require_visible("watch", x)
                aliases = same_tensors(x) if current().tracing else [x]
                for alias in aliases:
                    self._watch(alias)
                if len(aliases) > 1:
                    self._same_tensors.update({alias._key: aliases for alias in aliases})

    def _watch(self, x: Tensor) -> None:
        """Make one tensor a possible source, from this point of the tape onwards."""
        is_late = self._entries and x._key not in self._tracked
        with _watch_lock:
            self._track(x)
        self._shared_with_threads.add(x._key)
        if is_late:
            self._late[x._key] = len(self._entries)

    def _track(self, x: Tensor) -> None:
        """Track a tensor as a possible source."""
        if x._key is None:  # `Recorder._track` is inlined, since a call would slow every source
            x._key = Key()
        self._tracked.add(x._key)
        self._watched.add(x._key)

    def apply(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors | None:
        """Run and record an op that has several outputs and a tracked input.

        The library calls this from `execute`.

        Args:
            op: The op.
            inputs: Its input tensors.
            attrs: Its attributes, by name.

        Returns:
            The op's outputs, or `None` to have its definition run and recorded op by op.
        """
        if _has_conditional_code(op, attrs):
            self._state["branched"] = True
        if op is not call_op or self.locates:
            return super().apply(op, inputs, attrs)
        # A compiled function stays whole: one compiled forward now, and one compiled backward.
        program = attrs["program"]
        linearization = linearize(program, [x._key in self._tracked for x in inputs])
        forward = linearization.forward
        outputs = current().call(forward, inputs)
        inputs = tuple(map(with_own_memory, inputs))
        self._record(op, inputs, {"program": forward}, outputs, linearization.dependent)
        return outputs[: len(program.outputs)]

    def is_recording(self, tensor: Tensor) -> bool:
        """Return whether a derivative through the tensor is being recorded, here or further out.

        Args:
            tensor: Any tensor.
        """
        is_recorded_here = self.owns(tensor) and tensor._key not in self._other_threads_results
        return is_recorded_here or self.parent.is_recording(tensor)

    def write(self, variable: Cell, value: Tensor) -> None:
        """Assign a variable, and note the assignment. The library calls this for `assign`.

        No gradient flows through an assignment, so `gradient` raises if one would have to.

        Args:
            variable: The variable to assign.
            value: Its new value.

        Raises:
            GradientError: If `grad` got the variable in two arguments, and holds one constant.
        """
        if variable in self._held_constant:
            raise GradientError(
                "the function assigns a variable that is in two arguments. One of them is held "
                "constant, and so would not see the new value. Pass the variable only once."
            )
        super().write(variable, value)

    def _note_read(self, variable: Cell, value: Tensor) -> None:
        """Track the `value` that was read from a variable, if the tape watches that variable."""
        if self._watches_variable(variable):
            self._track(value)
            self._reads.setdefault(variable, []).append(value)

    def _watches_variable(self, variable: Cell) -> bool:
        is_chosen = self._variables is None or variable in self._variables
        return is_chosen and variable.spec.inexact and not self._state["spent"]

    def _missed_op(self, inputs: Tensors, outputs: Tensors) -> None:
        """Record that another thread ran an op, so that a gradient through the op will raise."""
        if not any(map(self.owns, inputs)):
            return
        inexact_outputs = [y for y in outputs if y.spec.inexact]
        # A thread that holds a tensor which was computed under the tape is working for the tape.
        is_unrelated_work = not any(map(self._would_miss, inputs))
        for y in inexact_outputs:
            Recorder._track(self, y)
            if is_unrelated_work:
                self._other_threads_results.add(y._key)
        xs = tuple(map(without_values, inputs))
        ys = tuple(map(without_values, inexact_outputs))
        self._entries.append((missed_op, xs, NO_ATTRS, ys, user_line()))

    def _missed_read(self, variable: Cell, value: Tensor) -> None:
        """Note that another thread has read `value` from a variable."""
        if variable in self._assigned:
            super()._missed_read(variable, value)
            if not self._is_private and self.owns(value):
                self._other_threads_results.add(value._key)
        elif self._watches_variable(variable):
            self._track(value)
            self._shared_with_threads.add(value._key)
            self._reads.setdefault(variable, []).append(without_values(value))

    def _would_miss(self, x: Tensor) -> bool:
        """Return whether a gradient would be lost if another thread took the values of `x`."""
        if not self.owns(x):
            return False
        return x._key not in self._shared_with_threads and x._key not in self._other_threads_results

    @property
    def _is_private(self) -> bool:
        """Whether the only sources are `grad`'s own copies of its arguments.

        Another thread can have such a copy only if the differentiated function handed it over.
        """
        return self._variables == set()

    def __enter__(self) -> Self:
        if self._state["active"]:
            raise GradientError(
                "this tape is recording already, and cannot be entered again; nest a second "
                "GradientTape"
            )
        self._state["active"] = True
        other_threads.join(self)
        super().__enter__()
        self._builder = self.root if self.tracing else None  # type: ignore[assignment]
        return self

    def _leave(self, interrupted: bool) -> None:
        super()._leave(interrupted)
        other_threads.leave(self)
        self._state["active"] = False

    def gradient(
        self, target: Tree, sources: Tree, cotangent: Tree = None, unconnected: str = "none"
    ) -> Any:
        """Return the gradient of `target` with respect to `sources`.

        Args:
            target: A tensor, or a tree of tensors, that was computed in the tape's block. It need
                not be a scalar: by default, the gradient is that of the sum of all its entries.
            sources: A tree of variables, watched tensors, or tensors that were computed from those.
                A module is such a tree.
            cotangent: A tree like `target`, with a weight for each of its entries. The default is
                all ones. A leaf of `None` leaves that tensor of the target out.
            unconnected: What a source gets if the target does not depend on it: `None` for
                `"none"`, or zeros for `"zeros"`. With `"error"`, the call raises and says why.

        Returns:
            A tree like `sources`. A variable's gradient is the sum over all its reads. A module's
            variables that are not trainable get `None`.

        Raises:
            GradientError: If the tape is not persistent and has been asked before, if it recorded
                in a trace that has finished, or if `unconnected` asks for an error. Also if the
                gradient would pass through an op that has none, an assignment or another thread.
            ArgumentError: If `unconnected` is not one of the three choices.
            ArgumentTypeError: If a source is neither a tensor nor a variable, or if `cotangent`
                does not have the structure of `target`.
            ShapeError: If a cotangent does not have the shape of its target.
            DTypeError: If a real target is given a complex cotangent.

        Example:
            >>> w = ua.Variable(np.array([1.0, 2.0]))
            >>> with ua.GradientTape(persistent=True) as tape:
            ...     y = w * w
            >>> tape.gradient(y, w)
            Tensor([2., 4.], dtype=float64)
            >>> tape.gradient(y, w, cotangent=np.array([10.0, 0.0]))
            Tensor([20.,  0.], dtype=float64)
        """
        if unconnected not in ("none", "zeros", "error"):
            raise ArgumentError(
                f"unconnected must be 'none', 'zeros' or 'error', not {unconnected!r}"
            )
        flat_sources, structure = flatten(sources)
        for x in flat_sources:
            if not isinstance(x, Operand):
                raise ArgumentTypeError(
                    "gradient: each source must be a watched tensor or a variable, not "
                    f"{type(x).__name__}"
                )
        if self._builder is not None and self._builder.finished:
            raise GradientError(
                f"gradient: this tape recorded inside the trace of {self._builder.name!r}, which "
                "has finished. Ask for the gradient in that function, or open the tape around its "
                "call."
            )
        if type(target) is not Tensor:
            target = map_leaves(self._as_target, target)
        targets, seeds = flatten_seeds(target, cotangent)
        for x in (*targets, *flat_sources):
            if isinstance(x, Tensor) and type(x._data) in (TracedValue, Owned):
                self._require_visible("gradient", x._tensor())
        refuse_hidden_paths(self._entries, flat_sources, targets)
        # The error for an unconnected source needs these two facts. They are gathered now, because
        # the backward pass may clear `_tracked`.
        is_recorded = any(y._key in self._tracked for y in targets)
        is_watched = [
            isinstance(x, Variable) or x._tensor()._key in self._tracked for x in flat_sources
        ]
        wanted = _which_get_gradients(sources, flat_sources)
        wanted_sources = list(itertools.compress(flat_sources, wanted))
        gradients = spread(self._gradients(targets, seeds, wanted_sources), wanted)
        origins.record_gradients(structure, flat_sources, gradients)
        for index, (x, gradient) in enumerate(zip(flat_sources, gradients)):
            if not wanted[index]:
                continue
            if gradient is None and unconnected == "zeros":
                gradients[index] = zeros_like(x)
            elif gradient is None and unconnected == "error":
                reason = _why_unconnected(is_watched[index], is_recorded)
                path = paths(sources, "sources")[index]
                raise GradientError(f"gradient: the target is unconnected to {path}: {reason}")
        return unchecked(structure).unflatten(gradients)

    def _as_target(self, y: Any) -> Any:
        """Return a variable's value as if read under the tape, and any other leaf unchanged."""
        if not isinstance(y, Cell):
            return y
        value = y._tensor()
        if y in self._assigned:
            return with_key(value, self._assigned[y])
        if not self.owns(value):
            self._note_read(y, value)
        return value

    def _require_visible(self, method: str, x: Tensor) -> None:
        """Check that `x` is not from inside a trace or a `vmap` that began after the tape did."""
        data = x._data
        if self.owns(x) or not hasattr(self, "parent"):  # a tape has no parent until it is entered
            return
        if type(data) is Owned:
            layers = self._layers_below()
            is_visible = any(isinstance(layer, Transform) and layer.owns(x) for layer in layers)
        else:
            is_visible = self._builder in (current().root, data.trace)
        if not is_visible:
            raise GradientError(
                f"{method}: this tensor is from a traced or mapped function, and a tape that was "
                f"opened outside such a function cannot see into it. Call `{method}` outside the "
                "function, or open the tape inside it."
            )

    def _layers_below(self) -> Iterator[Layer]:
        """Yield the context layers that were open when the tape was entered, innermost first."""
        context = self.parent
        while isinstance(context, Layer):
            yield context
            context = context.parent

    def _gradients(
        self, targets: Sequence[Tensor], seeds: Cotangents, sources: Sequence[Operand]
    ) -> list[Tensor | None]:
        """Return each source's gradient as users see it: unmasked, and conjugated if complex."""
        seeds = [conj(g) if type(g) is Tensor else g for g in seeds]  # a masked seed is real
        gradients: list[Any] = list(self._summed_cotangents(targets, seeds, sources))
        for index, g in enumerate(gradients):
            if g is not None and (type(g) is not Tensor or g.spec.dtype in COMPLEX):
                gradients[index] = self._as_gradient(g, sources[index])
        if current().locates and not current().tracing:
            identity(to_tensor(0.0))  # so that `check_numerics` sees that the last rule is over
        return gradients

    def _summed_cotangents(
        self, targets: Sequence[Tensor], seeds: Cotangents, sources: Sequence[Any]
    ) -> Cotangents:
        """Return the cotangent of each source, summed over the tensors that stand for it."""
        if not self._same_tensors and set(map(type, sources)) == {Tensor}:  # nothing to sum
            return self._backward(targets, seeds, sources)
        groups = list(map(self._tensors_for, sources))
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
            # The variable may be read only in a branch that is not taken. An optimizer must then
            # skip it, as it would eagerly.
            return IdleGradient(gradient, used)
        return gradient

    def _tensors_for(self, source: Operand) -> list[Tensor]:
        """Return the tensors that stand for a source: a tensor's aliases, or a variable's reads."""
        if not isinstance(source, Cell):
            x = source._tensor()
            return self._same_tensors.get(x._key) or [x]
        return list(self._reads.get(source, ()))

    def _backward(
        self, targets: Sequence[Tensor], seeds: Cotangents, sources: Sequence[Tensor]
    ) -> Cotangents:
        """Run the backward pass from the targets' `seeds`, and return the sources' cotangents."""
        if self._state["spent"]:
            raise GradientError(
                "this tape has given its gradient and freed what it recorded; "
                "use GradientTape(persistent=True) to ask more than once"
            )
        keys = {x._key for x in sources} & self._tracked
        entries = list(self._entries)
        # A tensor is live if it depends on a source. If every watched tensor is a source, then
        # every tracked tensor is live, and the tape need not be searched.
        live = set(self._tracked) if keys >= self._watched else descendants(entries, keys)
        if not self.persistent:
            self._state["spent"] = True
            self._assigned.clear()
            self._same_tensors.clear()
            self._shared_with_threads.clear()
            for record in (self._entries, self._tracked, self._watched, self._reads):
                record.clear()
        if current().tracing and has_partial_shapes(entries):
            return defer_backward(entries, tuple(targets), seeds, tuple(sources), live, self._late)
        cotangents = initial_cotangents(targets, seeds, live)
        # A tensor that was watched late is a constant to the entries before that point.
        for key, start in reversed(self._late.items()):
            backpropagate(entries, cotangents, live, keys, start)
            live.discard(key)
        losses = (y._key for y in targets if y.spec.ndim == 0)
        backpropagate(entries, cotangents, live, keys, losses=losses)
        return [cotangents.get(x._key) for x in sources]


def _has_conditional_code(op: Op, attrs: Attrs) -> bool:
    """Return whether the op is, or contains, a `cond` or a `while_loop`."""

    def search(program: Program) -> bool:
        return any(_has_conditional_code(node.op, node.attrs) for node in program.nodes)

    if op.name in ("cond", "while_loop"):
        return True
    programs = [x for x in attrs.values() if type(x) is Program]
    return any(x.derive(_has_conditional_code, lambda x=x: search(x)) for x in programs)  # type: ignore[misc]


def _which_get_gradients(sources: Tree, flat_sources: Sequence[Operand]) -> list[bool]:
    """Return whether each leaf of `sources` gets a gradient.

    A variable that is not trainable gets no gradient if `sources` holds it only inside modules.
    """
    frozen = {x for x in flat_sources if isinstance(x, Variable) and not x.trainable}
    if frozen:
        outside_modules, _ = flatten_above(sources, is_module)
        frozen.difference_update(outside_modules)
    return [x not in frozen for x in flat_sources]


def _why_unconnected(source_watched: bool, target_recorded: bool) -> str:
    """Return the part of an error message that says why a source has no gradient."""
    if not source_watched:
        return "that source was never watched; call tape.watch before using it"
    if target_recorded:
        return "no differentiable ops lead from that source to the target"
    return (
        "the tape did not record the target; it may have been computed after the tape's `with` "
        "block, or not from anything watched"
    )


def flatten_seeds(target: Any, cotangent: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Return the inexact tensors of the tree `target`, and the cotangent to start from for each."""
    flat_target, structure = flatten(target)
    if type(target) in (list, tuple) and type(cotangent) in (list, tuple):
        cotangent = type(target)(cotangent)
    if cotangent is None:
        flat_cotangent = [...] * len(flat_target)  # `...` stands for ones, as `None` means no seed
    else:
        flat_cotangent = leaves_like(structure, cotangent, "the cotangent")
    targets, seeds = [], []
    for y, g in zip(flat_target, flat_cotangent):
        if not isinstance(y, Operand) or not y.spec.inexact or g is None:
            continue
        seeds.append(ones_like(y) if g is ... else as_seed(g, y, "cotangent", "target"))
        targets.append(to_tensor(y))
    return targets, seeds


def as_seed(given: Any, x: Operand, seed_noun: str, x_noun: str) -> Tensor:
    """Check a user's cotangent or tangent for `x`, and return it as a tensor of the same dtype.

    `seed_noun` and `x_noun` are what an error message calls `given` and `x`.
    """
    seed = with_own_memory(to_tensor(given))
    if not shapes_agree(seed.shape, x.shape):
        raise ShapeError(
            f"the {seed_noun} has shape {seed.shape} but its {x_noun} has shape {x.shape}; the two "
            "must have the same shape"
        )
    if seed.dtype.kind == "c" and x.dtype.kind != "c":
        raise DTypeError(
            f"the {seed_noun} is {seed.dtype} but its {x_noun} is {x.dtype}; a real {x_noun} needs "
            f"a real {seed_noun}"
        )
    return cast(seed, x.dtype)
