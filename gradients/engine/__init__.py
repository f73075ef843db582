"""The algorithms that apply the derivative rules.

- `reverse.py` records ops and runs the backward pass, and `forward.py` is forward mode. Their
  common base class, in `assignments.py`, handles variables that are assigned.
- `transposition.py` turns a VJP into a JVP or the reverse, and `linearity.py` checks that a user's
  rule is linear, as transposition needs.
- `linearize.py` differentiates a traced program, and `dependence.py` finds which of a program's
  outputs depend on which inputs. `hidden_paths.py` refuses a gradient that would need to see inside
  a program.
- `deferred.py` puts off a backward pass until the sizes of its tensors are known.
- `segments.py` drops and recomputes a tape's values, for eager checkpointing.
"""
