"""A list of steps that is being built, for a program, a branch or a loop's body.

A *fusion group* is a set of stores over one shape that will share a loop nest. Fusion is greedy.
Each store joins the latest group over its shape, if it can move up to that group without passing a
step that it depends on. Otherwise it starts a new group. Finishing the block turns each group into
a call of a loop nest. A store may first be split into parts, which then fuse separately.
"""

import math
from collections.abc import Iterator, Sequence
from typing import final

from unified_api.backends.native.ir.lazy_arrays import (
    LazyArray,
    MemoryBuffer,
    dense_strides,
    new_array,
    strided_view,
)
from unified_api.backends.native.ir.steps import CallStep, CopyStep, ProgramStep, address_of
from unified_api.backends.native.ir.target import vector_bytes
from unified_api.backends.native.schedule import buffer_reuse, splitting
from unified_api.backends.native.schedule.cost_model import cheapest_loop_order
from unified_api.backends.native.schedule.fusion import FusionGroup
from unified_api.backends.native.schedule.loop_planning import plan_nest
from unified_api.core import DType, Ints

# The most values, and the most stores, in a group. LLVM's time grows faster than the code's length.
_MAX_GROUP_SIZE = 192
# The most values for the parts of an unrolled store. Each cut would send many values to memory.
_MAX_UNROLLED_GROUP_SIZE = 640
# The most steps that a store moves up by. Any further, and its result would hold memory for long.
_MAX_FUSION_DISTANCE = 24
# Up to this many elements, an array's layout does not matter, and the cost of one more loop does.
_SMALL_ARRAY = 2048
# An axis of at least this many vectors wastes little on its last, partly filled vector.
_LONG_AXIS_VECTORS = 8
# A nest is hot if it computes this many elements in one call of the program.
_MIN_HOT_ELEMENTS = 1 << 13
_MIN_HOT_REPEATS = 64  # a block is hot if it runs this often


@final
class StepBlock:
    """Collects the steps of a program, a branch or a loop's body, and fuses their stores.

    `repeats` estimates how often the steps run in one call of the program.
    """

    def __init__(self, repeats: int = 1) -> None:
        self.repeats = repeats
        self.steps: list[ProgramStep] = []
        self._open_groups: dict[Ints, FusionGroup] = {}  # the latest group over each shape
        self._last_write: dict[MemoryBuffer, int] = {}  # as a position in `steps`

    def allocate(self, shape: Ints, dtype: DType) -> LazyArray:
        """Return a row-major view of a new temporary buffer."""
        return new_array(shape, dtype, owner=self)

    def append(self, step: ProgramStep) -> None:
        self._last_write.update(dict.fromkeys(step.writes, len(self.steps)))
        self.steps.append(step)

    def add_fusion_barrier(self) -> None:
        """Keep later stores from fusing with earlier ones."""
        self._open_groups.clear()

    def store(
        self, target: LazyArray, value: LazyArray, combine: str = "", disjoint: bool = False
    ) -> None:
        """Store `value` to `target`, which has its shape and is a view or an indirect load.

        With the operation `combine`, a store to a view reduces along the axes where the view's
        stride is 0, and an indirect store (a scatter) merges with what memory holds. `disjoint`
        promises that the target overlaps no other store to its buffer, so order does not matter.
        """
        if not value.size:
            return
        target = target.squeezed()
        value = value.squeezed()
        after = -1 if disjoint else self._last_write.get(target.buffer, -1)
        if not target.is_view:
            self._add_store(target, value, combine, after)
            return
        if self._try_unrolling(target, value, combine, after):
            return
        stored_axes = [axis for axis, stride in enumerate(target.strides) if stride]
        for target_part, part in splitting.split_into_pieces(target, value, stored_axes):
            target_part, part = target_part.squeezed(), part.squeezed()
            is_piece = part.size < value.size
            if disjoint and not combine and self._could_be_built_in(target_part, part):
                self.append(CopyStep.between(part.buffer, target.buffer, target_part.expr.offset))
            elif not (is_piece and self._try_unrolling(target_part, part, combine, after)):
                self._add_store(target_part, part, combine, after)

    def _try_unrolling(self, target: LazyArray, value: LazyArray, combine: str, after: int) -> bool:
        """Store each entry along the tiny axes separately if that pays. Return whether it did."""
        axes = self._axes_to_unroll(value, target)
        if not axes:
            return False
        for window in splitting.single_entries(value.shape, axes):
            parts = target.sliced(window), value.sliced(window)
            self._add_store(*parts, combine, after, _MAX_UNROLLED_GROUP_SIZE)
        return True

    def _axes_to_unroll(self, value: LazyArray, target: LazyArray | None = None) -> Ints:
        """Return the tiny axes along which to store each entry separately, if there are any."""
        axes = splitting.tiny_axes(value, is_in_hot_loop=self.repeats >= _MIN_HOT_REPEATS)
        if not axes:
            return ()
        if target and not all(target.strides[axis] for axis in axes):
            return ()  # the store reduces along a tiny axis
        pays = self._entries_share_data(value, axes) or splitting.vectorizes_badly(value, axes)
        return axes if pays else ()

    def _entries_share_data(self, value: LazyArray, axes: Ints) -> bool:
        """Return whether a value's entries along `axes` could join a group that has their data."""
        entry_shape = tuple([n for axis, n in enumerate(value.shape) if axis not in axes])
        group = self._open_groups.get(entry_shape)
        if not group or len(self.steps) - group.position > _MAX_FUSION_DISTANCE:
            return False
        loads = value.expr.loads()
        if not entry_shape:  # a scalar that is only broadcast suits a vector well
            return any(x.buffer in group.writes and any(x.strides) for x in loads)
        return any(x.buffer in group.reads or x.buffer in group.writes for x in loads)

    def _could_be_built_in(self, target: LazyArray, value: LazyArray) -> bool:
        """Return whether `value` is a large temporary that could live in `target` all along."""
        is_temporary = value.is_whole_buffer and value.buffer.owner is self
        if not is_temporary or value.size <= _SMALL_ARRAY:
            return False
        is_contiguous = target.strides == dense_strides(target.shape, target.dtype.itemsize)
        return is_contiguous and value.buffer.size < target.buffer.size

    def _add_store(
        self,
        target: LazyArray,
        value: LazyArray,
        combine: str,
        after: int,
        max_values: int = _MAX_GROUP_SIZE,
    ) -> None:
        """Put a store in a group whose position is beyond `after`. No axis may have size 1."""
        is_scatter = not target.is_view
        group = None if is_scatter else self._open_groups.get(value.shape)
        if not group or group.position <= after or not self._should_fuse(group, value, max_values):
            group = FusionGroup(value.shape, position=len(self.steps))
            self.steps.append(group)
            if not is_scatter:
                self._open_groups[value.shape] = group
        group.max_values = max(group.max_values, max_values)
        group.add(value.expr, target.expr, combine, reduces=bool(combine) and not is_scatter)
        earlier_write = self._last_write.get(target.buffer, -1)
        self._last_write[target.buffer] = max(group.position, earlier_write)

    def _should_fuse(self, group: FusionGroup, value: LazyArray, max_values: int) -> bool:
        """Return whether computing a value in an earlier group is both valid and profitable."""
        position = group.position
        if len(self.steps) - position > _MAX_FUSION_DISTANCE:
            return False
        if len(group.values) + value.expr.node_count > max(group.max_values, max_values):
            return False
        if len(group.stores) >= _MAX_GROUP_SIZE:
            return False
        shares_data = False
        for load in value.expr.loads():
            assert load.buffer
            written = self._last_write.get(load.buffer, -1)
            if written > position or (written == position and not group.can_forward(load)):
                return False
            if written == position or load.buffer in group.reads:
                shares_data = True
        is_last_step = position == len(self.steps) - 1
        return shares_data or is_last_step or value.size <= _SMALL_ARRAY

    def materialize(self, x: LazyArray, any_layout: bool = True) -> LazyArray:
        """Store an array in a new buffer, and return the view of it.

        With `any_layout`, the axis that vectorizes best becomes the contiguous one. Otherwise the
        layout is row-major.
        """
        order = list(range(len(x.shape)))
        squeezed_axes = [axis for axis, n in enumerate(x.shape) if n > 1]
        tiny_axes = self._axes_to_unroll(x.squeezed()) if any_layout else ()
        if tiny_axes:  # these go first, so that each unrolled store is contiguous
            unrolled = [squeezed_axes[axis] for axis in tiny_axes]
            order.sort(key=lambda axis: axis not in unrolled)
        elif any_layout and x.size > _SMALL_ARRAY and len(squeezed_axes) > 1:
            contiguous = squeezed_axes[self._best_contiguous_axis(x.squeezed())]
            order.remove(contiguous)
            order.append(contiguous)
        view = self.allocate(tuple([x.shape[axis] for axis in order]), x.dtype)
        view = view.permuted([order.index(axis) for axis in range(len(order))])
        self.store(view, x, disjoint=True)
        return view

    def _best_contiguous_axis(self, x: LazyArray) -> int:
        """Choose the axis to store contiguously, for an array that has no axis of size 1."""
        # Follow the layout of the inputs that are not broadcast. The later axis wins a tie.
        full_size = [load.strides for load in x.expr.loads() if all(load.strides)]
        if full_size:
            total_stride = lambda axis: sum([abs(strides[axis]) for strides in full_size])
            return min(reversed(range(len(x.shape))), key=total_stride)
        if x.shape[-1] * x.dtype.itemsize >= _LONG_AXIS_VECTORS * vector_bytes():
            return -1
        # Ask the cost model which axis it would vectorize if the store cost nothing.
        trial = FusionGroup(x.shape, position=0)
        trial.add(x.expr, self.allocate(x.shape, x.dtype).expr)
        nest, _ = trial.to_nest()
        return cheapest_loop_order(nest._replace(stores=()), vector_bytes()).vector_axis

    def mutable_copy(self, x: LazyArray) -> LazyArray:
        """Return a row-major copy that may be written to.

        Copying a whole temporary costs nothing if no later step uses the original.
        """
        if not x.is_whole_buffer:
            return self.materialize(x, any_layout=False)
        copy = self.allocate(x.shape, x.dtype)
        self.append(CopyStep.between(x.buffer, copy.buffer))
        return copy

    def store_result(self, target: LazyArray, value: LazyArray) -> None:
        """Store to a target that no other step of this block touches, such as an output.

        If `value` fills a temporary buffer, that buffer takes the target's memory, to save a copy.
        """
        if value.is_whole_buffer and buffer_reuse.try_alias(value.buffer, target.buffer, self):
            return
        self.store(target, value, disjoint=True)

    def finish(
        self, updates: Sequence[tuple[MemoryBuffer, MemoryBuffer]] = (), atomic: bool = False
    ) -> list[ProgramStep]:
        """Return the final steps.

        For each pair `(old, new)` in `updates`, the steps leave in `old` what was stored to `new`.
        If `atomic`, no `old` is written until after the last step that could fail or run for long.
        """
        steps = buffer_reuse.without_dead_stores(self.steps, self)
        buffer_reuse.coalesce_copies(steps, self)
        if updates and not atomic:
            buffer_reuse.lend_old_buffers(steps, {old for old, _ in updates}, self)
        if updates:
            steps += buffer_reuse.update_in_place(steps, updates, atomic)
        buffer_reuse.overwrite_dying_inputs(steps, self)
        finished: list[ProgramStep] = []
        for step in steps:
            if isinstance(step, FusionGroup):
                finished += self._calls(step)
            elif not (isinstance(step, CopyStep) and step.is_needless):
                finished.append(step)
        # Temporaries refer to this block, which must therefore keep nothing else alive.
        self.steps = []
        self._open_groups.clear()
        self._last_write.clear()
        return finished

    def _calls(self, group: FusionGroup, is_final_stage: bool = False) -> Iterator[CallStep]:
        """Yield the call of a group's nest, and then any calls that combine its partial totals."""
        if not group.stores:
            return
        nest, operands = group.to_nest()
        is_hot = math.prod(group.dims) * self.repeats >= _MIN_HOT_ELEMENTS
        plan = plan_nest(nest, vector_bytes(), is_hot, is_final_stage)
        totals = [self.allocate(partial.shape, partial.dtype) for partial in plan.partials]
        yield CallStep(
            reads=group.reads,
            writes=[*group.writes, *(x.buffer for x in totals)],
            routine=plan.scheduled,
            operands=[*operands, *map(address_of, totals)],
            cycles=plan.cycles,
            tasks=plan.scheduled.tasks,
        )
        final_stage = StepBlock()
        for total, (shape, _, store) in zip(totals, plan.partials):
            operand, offset, strides = store.target
            buffer, start = operands[operand]
            assert buffer
            target = strided_view(buffer, shape, store.dtype, strides, start + offset)
            final_stage.store(target, total, store.combine, disjoint=True)
        for step in final_stage.steps:
            assert isinstance(step, FusionGroup)
            yield from self._calls(step, is_final_stage=True)


def outside_buffers(steps: Sequence[ProgramStep], block: StepBlock) -> list[MemoryBuffer]:
    """Return the buffers that a block's finished steps use, other than its own temporaries."""
    used = dict.fromkeys(x for step in steps for x in (*step.reads, *step.writes))
    return [buffer for buffer in used if buffer.owner is not block]
