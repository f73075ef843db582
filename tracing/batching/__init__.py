"""`vmap`, which runs a function that is written for one example on a whole batch.

The function gets *mapped* tensors. A mapped tensor has the shape of one example, but wraps a
*batch*: an ordinary tensor that holds every example along its first axis. Any other tensor is
*shared* by all the examples. For each op on a mapped tensor, a *batching rule* runs ops on the
batches, and wraps their results again.

`vmap.py` has the public function, and `batcher.py` the context layer that applies the rules. The
rules are in `rules.py` for plain ops, `control.py` for ops that hold programs, and
`custom_gradient.py` for a user's own backward. `batched_programs.py` batches a whole program, and
`mapped_loops.py` has the op for a loop whose examples take different numbers of steps.
"""
