"""Automatic differentiation: `grad` and its kin, the tape, the derivative rules and the checker.

How a derivative is computed
----------------------------
In *reverse mode*, the function runs under a *tape*, a context layer that records each op that
touches a tensor being differentiated. The backward pass then visits the recorded ops from last to
first. It holds a *cotangent* for each tensor: the derivative of the loss with respect to that
tensor. Each op has a *rule*, its vector-Jacobian product (VJP), which turns the cotangents of the
op's outputs into those of its inputs. The forward values that a rule reads are its *residuals*. An
op that has no rule is differentiated through its definition in other ops.

In *forward mode*, each tensor carries a *tangent*, its derivative along one direction, and each op
maps its inputs' tangents to its outputs' by a Jacobian-vector product (JVP). Few ops need a rule
for that, because the JVP is the transpose of the VJP.

Rules are written in ordinary ops. So the same rules serve eager and traced code on every backend,
and a higher derivative is just one differentiation inside another.

Where to start reading
----------------------
1. `rules/elementwise.py`, from its first `define`, shows what rules look like, and `table.py`
   registers them.
2. `engine/reverse.py` has the recorder and the backward pass.
3. `transforms.py` has `grad`, `vjp` and the other public functions. They call the user's function
   through `recording.py`, under the `GradientTape` of `tape.py`.
4. `engine/forward.py` is forward mode, and `engine/linearize.py` differentiates the programs inside
   compiled calls, branches and loops.

Much of the remaining code keeps `0 * inf` from putting NaN in a derivative that exists:
`analysis/__init__.py` introduces that. `checker/` stands apart, and tests derivatives against
finite differences.

Names used throughout
---------------------
`x` and `y` are an op's input and output, `g` is a cotangent and `t` is a tangent; `xs`, `ys`, `gs`
and `ts` are sequences of them. A derivative is that of a *target* with respect to a *source*, and a
*seed* is the cotangent or tangent that a pass starts from. A tensor is *inexact* if its dtype is
floating or complex, and only inexact tensors have derivatives.
"""
