"""The implementation of `from_torch`.

PyTorch gives us no trace to keep, so the function itself runs each time that the op does, and again
for each gradient. That is right only if the function is pure, so every run is checked: for random
draws, for changed buffers (in `torch_state.py`), and for results that differ from earlier ones.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, final

import numpy as np
import torch

from unified_api.backends.torch.arrays import (
    TORCH_DTYPES,
    detached_and_resolved,
    dtype_of,
    from_numpy,
    to_numpy,
)
from unified_api.bridges.bridged_op import (
    BridgedOp,
    Flags,
    FlatFunction,
    InspectedCall,
    Orders,
    Specs,
    restricted,
)
from unified_api.bridges.torch_state import BufferWatcher, RunResult, are_close
from unified_api.core import Array, Placeholder, Template, Tensor, dtypes, get_backend, make_spec
from unified_api.core.immediate import current_backend
from unified_api.core.static import split
from unified_api.errors import ArgumentError, GradientError, ShapeError
from unified_api.tracing.callables import name_of

# The types of result that become outputs of the op. They include Python's numbers, since a number
# may depend on the inputs' values.
_OUTPUT_TYPES = (torch.Tensor, np.ndarray, np.generic, *dtypes.DEFAULTS)


@final
class TorchBridge:
    """What `from_torch` returns.

    It has no `__wrapped__`, so that a trace's guards do not watch the Python state that `f` reads.
    `f` runs anew at each call, so a change to that state cannot make a graph out of date.
    """

    def __init__(self, f: Callable[..., Any]) -> None:
        self.__name__ = name_of(f)
        self._op = TorchOp(f)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._op.call_on_trees(args, kwargs)

    def __repr__(self) -> str:
        return f"<ua.from_torch of {self.__name__}>"


@final
class TorchOp(BridgedOp):
    """The op that runs a PyTorch function, or one of its derivatives."""

    checks_outputs = True

    def __init__(self, f: Callable[..., Any]) -> None:
        super().__init__(f, torch=self._inline)

    def _inspect(self, call: Template, inputs: Sequence[Tensor]) -> InspectedCall:
        """Find the results' specs by trial runs, and wrap `f` so that each later run is checked."""
        buffers = BufferWatcher(self._f, self.name)
        results, specs = self._trial_runs(buffers, call, inputs)

        def function(*tensors: torch.Tensor) -> list[torch.Tensor]:
            rng_state = torch.get_rng_state()
            run = functools.partial(self._run, call, tensors)
            new_results, outputs = buffers.call(run)
            # A module that was switched to training after the trial runs may draw random numbers.
            # Another thread may have drawn too, so a changed generator is only a reason to check.
            if not torch.equal(rng_state, torch.get_rng_state()):
                self._check_repeatable(buffers, run, outputs)
            if (new_results, _specs(outputs)) != (results, specs):
                raise ShapeError(
                    f"from_torch: {self.name} gave {new_results.fill(_specs(outputs))}, but "
                    f"earlier {results.fill(specs)}; its results' shapes must not depend on values"
                )
            return outputs

        return InspectedCall(results=results, specs=specs, function=function)

    def _trial_runs(
        self, buffers: BufferWatcher, call: Template, inputs: Sequence[Tensor]
    ) -> tuple[Template, Specs]:
        """Run `f` twice, check that it is pure, and return its results' template and specs."""
        run = functools.partial(self._run, call, list(map(_example, inputs)))
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            rng_state = torch.get_rng_state()
            try:
                results, outputs = buffers.call(run, is_first=True)
            except Exception as error:
                if not all(map(_has_values, inputs)):
                    error.add_note(f"{self.name} was run on made-up values, to find its shapes.")
                raise
            if not torch.equal(rng_state, torch.get_rng_state()):
                raise self._randomness_error()
            self._check_repeatable(buffers, run, outputs)  # `f` may have a generator of its own
        return results, _specs(outputs)

    def _run(self, call: Template, inputs: Sequence[torch.Tensor]) -> RunResult:
        """Call `f` on copies of the inputs, since it may write to its arguments."""
        args, kwargs = call.fill([x.clone() for x in inputs])
        results, outputs = split(self._f(*args, **kwargs), _OUTPUT_TYPES)
        return results, [y if isinstance(y, torch.Tensor) else from_numpy(y) for y in outputs]

    def _check_repeatable(
        self, buffers: BufferWatcher, run: Callable[[], RunResult], outputs: Sequence[torch.Tensor]
    ) -> None:
        """Check that another run gives these outputs again."""
        _, repeated = buffers.call(run)
        if not all(map(are_close, repeated, outputs)):
            raise self._randomness_error()

    def _randomness_error(self) -> ArgumentError:
        return ArgumentError(
            f"from_torch: {self.name} draws random numbers, which its gradient would not "
            "repeat. Call eval() on the module, or pass the draws as an argument."
        )

    def _pullback(self, function: FlatFunction, wanted: Flags, given: Flags) -> FlatFunction:
        """Return the VJP, which takes the inputs, the cotangents and the earlier outputs.

        `wanted` flags the inputs that need a gradient, and `given` the outputs with a cotangent.
        """
        inputs_end = len(wanted)
        cotangents_end = inputs_end + sum(given)

        def pull_back(*tensors: torch.Tensor) -> list[torch.Tensor]:
            inputs = tensors[:inputs_end]
            cotangents = tensors[inputs_end:cotangents_end]
            earlier_outputs = tensors[cotangents_end:]
            is_differentiated = torch.is_grad_enabled()  # by the pullback of the next order
            with torch.enable_grad():
                xs = [x.clone().requires_grad_() for x in compress(inputs, wanted)]
                ys = restricted(function, inputs, wanted, given)(*xs)
                if not all(map(are_close, ys, earlier_outputs)):
                    raise GradientError(
                        f"from_torch: {self.name} gave another result when it was run again for "
                        "its gradient. Something that it reads has changed; make that an argument."
                    )
                if is_differentiated and not _is_backward_differentiable(ys, xs):
                    raise GradientError(
                        f"from_torch: PyTorch cannot differentiate a backward inside {self.name}, "
                        "which a forward derivative or a second one needs. Write that backward in "
                        "PyTorch's own ops, without detaching its cotangent."
                    )
                # PyTorch's complex cotangents are the conjugates of ours.
                gs = [g.conj() for g in cotangents]
                return [g.conj() for g in _gradients(ys, xs, gs, create_graph=is_differentiated)]

        return pull_back

    def _inline(self, *tensors: torch.Tensor, call: Template, orders: Orders) -> tuple[Array, ...]:
        """Run the op on PyTorch's tensors. Inference mode is turned off, as it bars autograd."""
        with torch.inference_mode(False), torch.no_grad():
            usable = [x.clone() if x.is_inference() else x for x in tensors]
            return tuple(self._flat_function(_specs(tensors), call, orders)(*usable))

    def _on_host(self, *arrays: Array, call: Template, orders: Orders) -> tuple[Array, ...]:
        outputs = self._inline(*map(from_numpy, arrays), call=call, orders=orders)
        return tuple([to_numpy(detached_and_resolved(y)) for y in outputs])


def _specs(tensors: Sequence[torch.Tensor]) -> Specs:
    return tuple([make_spec(tuple(x.shape), dtype_of(x)) for x in tensors])


def _has_values(x: Tensor) -> bool:
    return x._data is not None and not isinstance(x._data, Placeholder)


def _example(x: Tensor) -> torch.Tensor:
    """Return the tensor's values for a trial run, or else made-up values that most code accepts.

    Made-up floats are positive, with rows that sum to 1, and a square matrix is positive definite.
    Made-up integers are 0, which is a valid index.
    """
    backend = current_backend()
    if backend.name != "torch":
        backend = get_backend("torch", "cpu")
    if _has_values(x):
        return backend.accept(x._data).tensor
    shape = x.spec.dims
    if x.spec.inexact:
        values = np.full(shape, 1 / max(shape[-1], 1) if shape else 0.5)
        if len(shape) > 1 and shape[-1] == shape[-2]:
            values = (values + np.eye(shape[-1])) / 2
    else:
        values = np.zeros(shape)
    return backend.accept(values).tensor.to(TORCH_DTYPES[x.dtype])


def _gradients(ys: Any, xs: Any, gs: Any, *, create_graph: bool) -> Sequence[torch.Tensor]:
    """Return the gradients of `xs` for the cotangents `gs` of `ys`, with zeros for unused `xs`."""
    pairs = [(y, g) for y, g in zip(ys, gs) if y.requires_grad]
    if not pairs:
        return list(map(torch.zeros_like, xs))
    ys, gs = zip(*pairs)
    return torch.autograd.grad(  # type: ignore[no-any-return]
        ys, xs, gs, create_graph=create_graph, retain_graph=True, materialize_grads=True
    )


def _is_backward_differentiable(ys: Sequence[torch.Tensor], xs: Sequence[torch.Tensor]) -> bool:
    """Return whether autograd records the whole backward pass from `ys` to `xs`.

    An unrecorded part would silently get a derivative of zero. The pass is a linear map `A` of the
    cotangents `g`, so the gradient of `|A g|² / 2`, dotted with `g`, must come to `|A g|²`.
    """
    # These values vary, so that terms do not cancel, and leave the random generator alone.
    patterns = [torch.arange(y.numel(), device=y.device).cos() for y in ys]
    gs = [g.reshape(y.shape).to(y.dtype).requires_grad_() for g, y in zip(patterns, ys)]
    images = _gradients(ys, xs, gs, create_graph=True)
    gradients = _gradients(images, gs, [image.detach() for image in images], create_graph=False)
    expected = _dot(images, images)
    recorded = _dot(gradients, gs)
    eps = max(torch.finfo(y.dtype).eps for y in ys)
    tolerance = eps**0.5 * expected + eps
    return not abs(expected - recorded) > tolerance  # a NaN proves nothing, and passes


def _dot(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> float:
    """Return the real inner product of two lists of tensors."""
    return sum(float((a.conj() * b).detach().real.double().sum()) for a, b in zip(first, second))
