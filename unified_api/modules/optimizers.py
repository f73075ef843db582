"""SGD, Adam and AdamW, with PyTorch's formulas. Their state is variables, so a step traces once."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, final

from unified_api.core import Tensor, Tree, dtypes, trees
from unified_api.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError
from unified_api.modules import weights
from unified_api.modules.module import Buffer, Module, weights_of
from unified_api.modules.schedules import Schedule, rate_at
from unified_api.ops.conversion import cast, to_tensor
from unified_api.ops.elementwise import add, maximum, minimum, sqrt, square, where
from unified_api.ops.manipulation import broadcast_to
from unified_api.ops.markers import stop_gradient
from unified_api.ops.reductions import widened
from unified_api.ops.variable import Variable

DecayMask: TypeAlias = Callable[[str, Variable], bool]
State: TypeAlias = dict[str, Variable]


@final
class _Parameters:
    """A tree with no leaves, so a checkpoint of a model and its optimizer has weights once."""

    def __init__(self, named: dict[str, Variable], decays: set[str]) -> None:
        self.named, self.decays = named, decays


trees.register(_Parameters, lambda x: ((), (x.named, x.decays)), lambda x, _: _Parameters(*x))


class Optimizer(Module):
    """What they share. As a tree it holds its own state, and not the parameters."""

    def _set_up(
        self, params: Tree, lr: float | Schedule, weight_decay: float, max_grad_norm: float | None,
        decay_mask: DecayMask | None, moments: list[str],
    ) -> None:  # fmt: skip
        name = type(self).__name__
        named = weights_of(params)
        if not named:
            raise ArgumentTypeError(
                f"{name}: params must be a module, or a tree with a ua.Variable of floats; "
                "for tensors, make variables with ua.tree.map(ua.Variable, params)"
            )
        if wrong := [path for path, x in named.items() if x.dtype in dtypes.COMPLEX]:
            raise DTypeError(
                f"{name}: {wrong[0]!r} is complex; train its two parts as real variables"
            )
        if decay_mask is not None and not callable(decay_mask):
            raise ArgumentTypeError(f"{name}: decay_mask is a function of a name and a variable")
        self.weight_decay = weights.at_least_0(self, "weight_decay", weight_decay)
        if max_grad_norm is not None:
            max_grad_norm = weights.at_least_0(self, "max_grad_norm", max_grad_norm)
        self.max_grad_norm = max_grad_norm
        decays = {path for path, x in named.items() if decay_mask is None or decay_mask(path, x)}
        self._parameters = _Parameters(named, decays)
        self.steps = Buffer(0, dtypes.int64)
        self._rate = Buffer(0.0, dtypes.float64)
        self.lr = lr
        self.state = {path: _first_state(x, moments) for path, x in named.items()}

    @property
    def lr(self) -> Any:
        """The rate of the next step. Assign a number or a schedule; a number needs no trace."""
        if self._schedule is None:
            return self._rate.value
        return rate_at(self._schedule, self.steps.value)

    @lr.setter
    def lr(self, lr: Any) -> None:
        if not callable(lr):
            lr = weights.number(self, "lr", lr)
            if isinstance(lr, int | float):  # a tensor may be traced
                weights.at_least_0(self, "lr", lr)
            self._rate.assign(cast(lr, dtypes.float64))
        self._schedule = lr if callable(lr) else None

    def step(self, gradients: Tree) -> None:
        """Update each trainable parameter by the gradient at its path, unless that is `None`."""
        found = self._gradients(gradients)
        rate = self.lr
        if self.max_grad_norm is not None and found:
            found = _clipped(found, self.max_grad_norm)
        for path, gradient in found.items():
            variable, state = self._parameters.named[path], self.state[path]
            state["step"].assign_add(1)
            decay = self.weight_decay if path in self._parameters.decays else 0
            value = self._updated(widened(stop_gradient(variable)), gradient, state, rate, decay)
            variable.assign(cast(value, variable.dtype))
        self.steps.assign_add(1)

    def _gradients(self, tree: Tree) -> dict[str, Tensor]:
        """All are checked before any is used. A tied variable's is read from its first path."""
        name = type(self).__name__
        leaves, structure = trees.flatten_above(tree, lambda x: x is None)
        given = dict(zip(trees.dotted(structure), leaves))
        found = {}
        for path, variable in self._parameters.named.items():
            if not variable.trainable:
                continue
            if path not in given:
                raise ArgumentError(
                    f"{name}: there is no gradient for {path!r}, only for {[*given][:4]}...; "
                    "pass that of the tree that the optimizer was given, with None for what to skip"
                )
            if given[path] is None:
                continue
            gradient = to_tensor(given[path])
            if gradient.shape != variable.shape:
                raise ShapeError(
                    f"{name}: {path!r} has shape {variable.shape}, "
                    f"but its gradient has {gradient.shape}"
                )
            found[path] = cast(stop_gradient(gradient), _wide(variable))
        return found

    def _updated(
        self, value: Tensor, gradient: Tensor, state: State, rate: Tensor, decay: float
    ) -> Tensor:
        raise NotImplementedError

    def __repr__(self) -> str:
        hidden = "state", "steps", "training"
        options = {key: x for key, x in vars(self).items() if key[0] != "_" and key not in hidden}
        shown = "".join(f", {name}={value!r}" for name, value in options.items())
        return f"{type(self).__name__}({len(self.state)} variables{shown})"


def _clipped(gradients: dict[str, Tensor], max_norm: float) -> dict[str, Tensor]:
    squares = [cast(square(g).sum(), dtypes.float64) for g in gradients.values()]
    norm = sqrt(functools.reduce(add, squares))
    scale = minimum(max_norm / (norm + 1e-6), 1)  # as in PyTorch's `clip_grad_norm_`
    return {path: g * cast(scale, g.dtype) for path, g in gradients.items()}


def _wide(variable: Variable) -> dtypes.DType:
    return dtypes.promote_types(variable.dtype, dtypes.float32)


def _first_state(variable: Variable, moments: list[str]) -> State:
    zeros = broadcast_to(cast(0, _wide(variable)), variable.shape)  # no memory, if it stays frozen
    return {"step": Buffer(0, dtypes.int64), **{name: Buffer(zeros) for name in moments}}


class SGD(Optimizer):
    """Gradient descent, with momentum if that is set.

    `params` is a module or any tree of variables, and `lr` a number or a function of the step.
    `max_grad_norm` clips the norm of all gradients together. `decay_mask(name, variable)` says
    which parameters `weight_decay` applies to.
    """

    def __init__(
        self, params: Tree, lr: float | Schedule = 1e-3, momentum: float = 0.0,
        dampening: float = 0.0, weight_decay: float = 0.0, nesterov: bool = False, *,
        max_grad_norm: float | None = None, decay_mask: DecayMask | None = None,
    ) -> None:  # fmt: skip
        self.momentum = weights.at_least_0(self, "momentum", momentum)
        self.dampening = weights.number(self, "dampening", dampening)
        self.nesterov = bool(nesterov)
        if nesterov and (not momentum or dampening):
            raise ArgumentError("SGD: nesterov needs momentum, and no dampening")
        moments = ["momentum_buffer"] if momentum else []
        self._set_up(params, lr, weight_decay, max_grad_norm, decay_mask, moments)

    def _updated(
        self, value: Tensor, gradient: Tensor, state: State, rate: Tensor, decay: float
    ) -> Tensor:
        gradient = gradient + decay * value if decay else gradient
        if self.momentum and "momentum_buffer" not in state:
            raise ArgumentError("SGD: it was made with no momentum, so make a new one to have some")
        if self.momentum:
            velocity = self.momentum * state["momentum_buffer"] + (1 - self.dampening) * gradient
            velocity = where(state["step"] == 1, gradient, velocity) if self.dampening else velocity
            state["momentum_buffer"].assign(velocity)
            gradient = gradient + self.momentum * velocity if self.nesterov else velocity
        return value - cast(rate, value.dtype) * gradient


class Adam(Optimizer):
    """Kingma and Ba's. `weight_decay` is added to the gradient. The other options are `SGD`'s.

    >>> w = ua.Variable([1.0, -1.0])
    >>> ua.optim.Adam(w, lr=0.25, eps=0).step(np.array([3.0, -0.5]))
    >>> w.tolist()
    [0.75, -0.75]
    """

    def __init__(
        self, params: Tree, lr: float | Schedule = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8, weight_decay: float = 0.0, amsgrad: bool = False, *,
        max_grad_norm: float | None = None, decay_mask: DecayMask | None = None,
    ) -> None:  # fmt: skip
        given = betas if isinstance(betas, Iterable) else [betas]
        self.betas = tuple([weights.number(self, "each of betas", beta) for beta in given])
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise ArgumentError(
                f"{type(self).__name__}: betas are two numbers in [0, 1), got {betas!r}"
            )
        self.eps = weights.at_least_0(self, "eps", eps)
        moments = ["exp_avg", "exp_avg_sq"]
        if amsgrad:
            moments.append("max_exp_avg_sq")
        self._set_up(params, lr, weight_decay, max_grad_norm, decay_mask, moments)

    def _updated(
        self, value: Tensor, gradient: Tensor, state: State, rate: Tensor, decay: float
    ) -> Tensor:
        first, second = self.betas
        gradient = gradient + decay * value if decay else gradient
        mean = first * state["exp_avg"] + (1 - first) * gradient
        spread = second * state["exp_avg_sq"] + (1 - second) * square(gradient)
        state["exp_avg"].assign(mean)
        state["exp_avg_sq"].assign(spread)
        if "max_exp_avg_sq" in state:
            spread = maximum(state["max_exp_avg_sq"], spread)
            state["max_exp_avg_sq"].assign(spread)
        # Both moments start at zero, and so too small.
        steps = cast(state["step"], dtypes.float64)
        size = cast(rate / (1 - first**steps), value.dtype)
        scale = cast(1 / sqrt(1 - second**steps), value.dtype)
        return value - size * mean / (sqrt(spread) * scale + self.eps)


class AdamW(Adam):
    """`Adam`, whose `weight_decay` shrinks the parameters, as Loshchilov and Hutter propose."""

    def __init__(
        self, params: Tree, lr: float | Schedule = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8, weight_decay: float = 1e-2, amsgrad: bool = False, *,
        max_grad_norm: float | None = None, decay_mask: DecayMask | None = None,
    ) -> None:  # fmt: skip
        options: Any = {"max_grad_norm": max_grad_norm, "decay_mask": decay_mask}
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)

    def _updated(
        self, value: Tensor, gradient: Tensor, state: State, rate: Tensor, decay: float
    ) -> Tensor:
        value = value * cast(1 - rate * decay, value.dtype) if decay else value
        return super()._updated(value, gradient, state, rate, 0)
