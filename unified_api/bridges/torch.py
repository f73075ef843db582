"""`from_torch`. PyTorch has no trace to keep, so `f` itself runs, and is watched for impurity."""

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, final

import numpy as np
import torch

from unified_api.backends.torch.arrays import TORCH_DTYPES, dtype_of, from_numpy, plain, to_numpy
from unified_api.bridges.bridged_op import Flat, Foreign, Mask, Orders, Signature, Specs, with_some
from unified_api.bridges.torch_state import BufferWatcher, are_close
from unified_api.core import Array, Placeholder, Template, Tensor, dtypes, get_backend, make_spec
from unified_api.core.immediate import current_backend
from unified_api.core.static import split
from unified_api.errors import ArgumentError, GradientError, ShapeError
from unified_api.tracing.callables import name_of

_RESULTS = (torch.Tensor, np.ndarray, np.generic, *dtypes.DEFAULTS)  # which may depend on values


@final
class TorchBridge:
    """It has no `__wrapped__`, which a trace's guards would follow: `f` is never out of date."""

    def __init__(self, f: Callable[..., Any]) -> None:
        self.__name__, self._op = name_of(f), TorchOp(f)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._op.over_trees(args, kwargs)

    def __repr__(self) -> str:
        return f"<ua.from_torch of {self.__name__}>"


@final
class TorchOp(Foreign):
    repeats = True

    def __init__(self, f: Callable[..., Any]) -> None:
        super().__init__(f, torch=self._inline)

    def _inspect(self, call: Template, inputs: Sequence[Tensor]) -> Signature:
        buffers = BufferWatcher(self._f, self.name)
        run = functools.partial(self._run, call, list(map(_example, inputs)))
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            state = torch.get_rng_state()
            try:
                results, outputs = buffers.call(run, is_first=True)
            except Exception as error:
                if not all(map(_has_values, inputs)):
                    error.add_note(f"{self.name} was run on made-up values, to find its shapes.")
                raise
            if not torch.equal(state, torch.get_rng_state()):
                raise self._draws()
            self._check_repeats(buffers.call(run)[1], outputs)  # it may have a generator of its own
        specs = _specs(outputs)

        def function(*tensors: torch.Tensor) -> list[torch.Tensor]:
            state = torch.get_rng_state()
            run = functools.partial(self._run, call, tensors)
            now, found = buffers.call(run)
            # A module may have been told to train since. But another thread may draw, too.
            if not torch.equal(state, torch.get_rng_state()):
                self._check_repeats(buffers.call(run)[1], found)
            if (now, _specs(found)) != (results, specs):
                raise ShapeError(
                    f"from_torch: {self.name} gave {now.fill(_specs(found))}, but earlier "
                    f"{results.fill(specs)}; its results' shapes must not depend on values"
                )
            return found

        return Signature(results, specs, function)

    def _run(self, call: Template, inputs: Sequence[torch.Tensor]) -> tuple[Template, list[Any]]:
        args, kwargs = call.fill([x.clone() for x in inputs])  # which `f` may write to
        results, found = split(self._f(*args, **kwargs), _RESULTS)
        return results, [y if isinstance(y, torch.Tensor) else from_numpy(y) for y in found]

    def _check_repeats(self, again: Sequence[torch.Tensor], first: Sequence[torch.Tensor]) -> None:
        if not all(map(are_close, again, first)):
            raise self._draws()

    def _draws(self) -> ArgumentError:
        return ArgumentError(
            f"from_torch: {self.name} draws random numbers, which its gradient would not "
            "repeat. Call eval() on the module, or pass the draws as an argument."
        )

    def _pullback(self, function: Flat, wanted: Mask, given: Mask) -> Flat:
        count, seeds = len(wanted), sum(given)

        def pull_back(*tensors: torch.Tensor) -> list[torch.Tensor]:
            inputs, earlier = tensors[:count], tensors[count + seeds :]
            is_nested = torch.is_grad_enabled()
            with torch.enable_grad():
                xs = [x.clone().requires_grad_() for x in compress(inputs, wanted)]
                ys = with_some(function, inputs, wanted, given)(*xs)
                if not all(map(are_close, ys, earlier)):
                    raise GradientError(
                        f"from_torch: {self.name} gave another result when it was run again for "
                        "its gradient. Something that it reads has changed; make that an argument."
                    )
                if is_nested and not _is_recorded(ys, xs):
                    raise GradientError(
                        f"from_torch: PyTorch cannot differentiate a backward inside {self.name}, "
                        "which a forward derivative or a second one needs"
                    )
                # PyTorch's complex cotangents are the conjugates of ours.
                gs = [g.conj() for g in tensors[count : count + seeds]]
                return [g.conj() for g in _gradients(ys, xs, gs, is_nested)]

        return pull_back

    def _inline(self, *tensors: torch.Tensor, call: Template, orders: Orders) -> tuple[Array, ...]:
        with torch.inference_mode(False), torch.no_grad():
            usable = [x.clone() if x.is_inference() else x for x in tensors]
            return tuple(self._function(_specs(tensors), call, orders)(*usable))

    def _on_host(self, *arrays: Array, call: Template, orders: Orders) -> tuple[Array, ...]:
        found = self._inline(*map(from_numpy, arrays), call=call, orders=orders)
        return tuple([to_numpy(plain(y)) for y in found])


def _specs(tensors: Sequence[torch.Tensor]) -> Specs:
    return tuple([make_spec(tuple(x.shape), dtype_of(x)) for x in tensors])


def _has_values(x: Tensor) -> bool:
    return x._data is not None and not isinstance(x._data, Placeholder)


def _example(x: Tensor) -> torch.Tensor:
    """Its values, or else ones that most functions take: positive, with rows that sum to one."""
    backend = (
        current_backend() if current_backend().name == "torch" else get_backend("torch", "cpu")
    )
    if _has_values(x):
        return backend.accept(x._data).tensor
    shape = x.spec.dims
    values = np.full(shape, 1 / max(shape[-1], 1) if shape else 0.5)
    if len(shape) > 1 and shape[-1] == shape[-2]:  # and then positive definite
        values = (values + np.eye(shape[-1])) / 2
    return backend.accept(values * x.spec.inexact).tensor.to(TORCH_DTYPES[x.dtype])


def _gradients(ys: Any, xs: Any, gs: Any, create_graph: bool) -> Sequence[torch.Tensor]:
    pairs = [(y, g) for y, g in zip(ys, gs) if y.requires_grad]
    if not pairs:
        return list(map(torch.zeros_like, xs))
    ys, gs = zip(*pairs)
    options = {"create_graph": create_graph, "retain_graph": True, "materialize_grads": True}
    return torch.autograd.grad(ys, xs, gs, **options)  # type: ignore[no-any-return]


def _is_recorded(ys: Sequence[torch.Tensor], xs: Sequence[torch.Tensor]) -> bool:
    """Whether autograd follows the whole backward pass. What it does not would count as zero.

    That pass is a linear map `A`, so the gradient of `|A g|² / 2` times `g` is `|A g|²`.
    """
    uneven = [torch.arange(y.numel(), device=y.device).cos() for y in ys]
    gs = [g.reshape(y.shape).to(y.dtype).requires_grad_() for g, y in zip(uneven, ys)]
    images = _gradients(ys, xs, gs, True)
    slopes = _gradients(images, gs, [image.detach() for image in images], False)
    total, followed = _dot(images, images), _dot(slopes, gs)
    noise = max(torch.finfo(y.dtype).eps for y in ys)
    return not abs(total - followed) > noise**0.5 * total + noise


def _dot(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> float:
    return sum(float((a.conj() * b).detach().real.double().sum()) for a, b in zip(first, second))
