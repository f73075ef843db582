"""Decides what each step of a loop keeps for the backward pass.

A loop's body takes the *carries*, then one row of each scanned tensor, and then the *fixed*
operands. Under a tape the body is *extended*: it returns its *residuals*, the values that the
backward pass may read, as further outputs, and the loop stacks them. The backward step recomputes
every value that it needs and is not given. Lowering trims the stacks that it turns out not to read.

A step that touches a few entries of a large carry must not keep all of that carry. It keeps the
entries that it reads. In case the backward step needs more than those, it also keeps the entries
that it overwrites, from which the backward loop can restore the carry one step at a time.

- `preparation.py` rewrites the body so that it reaches large arrays by plain reads and updates.
- `selection.py` chooses the residuals.
- `undo.py` logs the overwritten entries, and restores a carry from that log.
- `flattening.py` makes one loop of a nest whose inner `while_loop` updates a large carry.
- `extension.py` adds outputs to programs, and to the branches and loops that hold them.
"""
