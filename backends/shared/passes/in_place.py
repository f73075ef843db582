"""Finds the updates of a loop's carry that may overwrite it.

An update such as `carry.at[i].set(v)` normally copies the whole array. If nothing needs the old
value afterwards, the update can write in place, and so touch only the elements that change.
"""

from collections.abc import Sequence

from unified_api.backends.shared.passes.liveness import KernelCall

# The ops that return their first input with a part changed.
UPDATE_OPS = frozenset(
    {"scatter_add", "scatter_set", "scatter_max", "scatter_min", "scatter_multiply", "set_slice"}
)
_PARTIAL_READ_OPS = ("gather", "slice")  # whose results are cheap to copy before the next update


def find_in_place_updates(
    calls: Sequence[KernelCall], old: int, new: int, outputs: Sequence[int]
) -> list[KernelCall]:
    """Return the updates that turn a carry into its next value, if all of them can run in place.

    That holds if every use of the carry either updates its latest version or reads a part of that
    version. If it does not hold, the list is empty. The caller must make the reads return copies.

    Args:
        calls: The kernel calls of the loop's body.
        old: The carry's value among the body's inputs.
        new: The carry's value among the body's outputs.
        outputs: All the outputs of the body.
    """
    updates = []
    latest = old
    versions = {old}
    for call in calls:
        if versions.isdisjoint(call.inputs):
            continue
        target, *others = call.inputs
        if target != latest or not versions.isdisjoint(others):
            return []
        if call.name in UPDATE_OPS:
            updates.append(call)
            latest = call.outputs[0]
            versions.add(latest)
        elif call.name not in _PARTIAL_READ_OPS:
            return []
    returned_versions = [y for y in outputs if y in versions]
    return updates if latest == new and returned_versions == [new] else []
