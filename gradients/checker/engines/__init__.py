"""Engines: the adapters through which the checker runs and differentiates a function f.

An engine stands for one source of gradients, such as PyTorch's autograd or a hand-written `vjp`. It
turns f into a function from a list of NumPy arrays to a list of NumPy arrays, so the rest of the
checker knows nothing of any library. An engine is not a backend: one engine serves models in our
own ops, on whichever backend they run.

An engine is a subclass of `interface.Engine`. It must provide:
    evaluate            the outputs of f, with no differentiation
    linearize           the outputs, and a pullback from their cotangents to the inputs' gradients
    backward_function   the backward as a function that can be checked in turn, for second order

It may provide `push_forward`, for forward mode. Each of these leaves the caller's arrays as they
are, and starts from the same variables and random state as far as the library allows.

If f can depend on more than its arguments, or can contain custom ops, the engine comes with a
subclass of `checked_call.CheckedCall`. That finds the parameters that f uses, and lists the calls
of custom ops so that a wrong gradient can be blamed on one of them.

The engines:
    own_ops/            models in this library's ops, in any mode
    torch/              PyTorch functions and modules
    jax, jaxprs         JAX functions and models
    numpy               plain NumPy with a hand-written `vjp`
    scipy               plain NumPy with a `jac` or a `hess`, as SciPy's solvers take them

What they share:
    interface           the `Engine` base class, and the exceptions that engines raise
    checked_call        flattens the nested arguments and results of f
    subject_under_test  the flat function with its inputs, which is what the checker is handed
    constraints         validates inputs that must stay positive or symmetric
    reference           pairs f with a trusted implementation
    unchecked_floats    names the floats that a check leaves out
    call_budget         counts and caps the calls of f
    precision           the rounding error of each dtype, and helpers for float arrays
    memory_layouts      copies of an array with given strides
"""
