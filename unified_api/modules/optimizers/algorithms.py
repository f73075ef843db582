"""The update rules of SGD, Adam and AdamW, with PyTorch's formulas, defaults and state names.

Each optimizer defines two methods for its base class. `_moment_names` lists the *moments*, which
are the running tensors that it keeps for each variable. `_update` returns one variable's next
value, and writes that variable's next moments into `state`.
"""

from unified_api.core import Tensor, Tree, dtypes
from unified_api.errors import ArgumentError
from unified_api.modules.optimizers.base import DecayMask, Optimizer, Options, State, UpdateSettings
from unified_api.modules.schedules import Schedule
from unified_api.ops.elementwise import expm1, log1p, maximum, sqrt, where
from unified_api.ops.tensor.conversion import cast


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum.

    Args:
        params: A module, any tree of variables, or a list of parameter groups. A group is a dict
            with a tree under "params", and any of the options from `lr` to `nesterov`.
        lr: The learning rate: a number, a variable, or a function of the step, which counts from 0.
        momentum: The fraction of the last step's velocity that is kept.
        dampening: The fraction of each gradient after the first that is left out of the velocity.
        weight_decay: The multiple of each variable that is added to its gradient.
        nesterov: Whether to use Nesterov's momentum, which needs `momentum` and no `dampening`.
        max_grad_norm: If given, the gradients of all groups together are clipped to this norm.
        decay_mask: A function of a variable's path and the variable, which says whether
            `weight_decay` applies to it. By default it applies to all.

    Attributes:
        steps: A buffer that counts the calls of `step`.
        state: For each variable's name, a dict of buffers: its own "step" count and, with momentum,
            its "momentum_buffer".

    Raises:
        ArgumentTypeError: `params` holds no floating-point variable.
        ArgumentError: An option is unknown or out of range, or a variable is in two groups.
        DTypeError: A variable is complex.

    Example:
        >>> a, b = ua.Variable(1.0), ua.Variable(1.0)
        >>> optimizer = ua.optim.SGD([{"params": [a], "lr": 0.5}, {"params": [b]}], lr=0.25)
        >>> optimizer.step(ua.grad(sum)([a, b]))
        >>> a.item(), b.item()
        (0.5, 0.75)
    """

    _OPTIONS = ("momentum", "dampening", "weight_decay", "nesterov")

    def __init__(
        self, params: Tree, lr: float | Schedule = 1e-3, momentum: float = 0.0,
        dampening: float = 0.0, weight_decay: float = 0.0, nesterov: bool = False, *,
        max_grad_norm: float | None = None, decay_mask: DecayMask | None = None,
    ) -> None:  # fmt: skip
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
        }
        self._set_up(params, defaults, max_grad_norm, decay_mask)

    def _moment_names(self, options: Options) -> list[str]:
        if options["nesterov"] and (not options["momentum"] or options["dampening"]):
            raise ArgumentError("SGD: nesterov needs momentum, and no dampening")
        return ["momentum_buffer"] if options["momentum"] else []

    def _update(
        self, value: Tensor, gradient: Tensor, state: State, settings: UpdateSettings
    ) -> Tensor:
        rate, decay, options = settings
        momentum, dampening = options["momentum"], options["dampening"]
        if decay:
            gradient = gradient + decay * value
        direction = gradient
        if momentum:
            velocity = momentum * state["momentum_buffer"] + (1 - dampening) * gradient
            if dampening:  # PyTorch does not dampen the first gradient
                velocity = where(state["step"] == 1, gradient, velocity)
            state["momentum_buffer"] = velocity
            direction = gradient + momentum * velocity if options["nesterov"] else velocity
        return value - cast(rate, value.dtype) * direction


class Adam(Optimizer):
    """The Adam optimizer, with PyTorch's arguments and defaults.

    Args:
        params: A module, any tree of variables, or a list of parameter groups. A group is a dict
            with a tree under "params", and any of the options from `lr` to `amsgrad`.
        lr: The learning rate: a number, a variable, or a function of the step, which counts from 0.
        betas: The decay rates of the running means of the gradient and of its square.
        eps: What is added to the root of the mean square, before dividing by it.
        weight_decay: The multiple of each variable that is added to its gradient.
        amsgrad: Whether to divide by the root of the largest mean square so far.
        max_grad_norm: If given, the gradients of all groups together are clipped to this norm.
        decay_mask: A function of a variable's path and the variable, which says whether
            `weight_decay` applies to it. By default it applies to all.

    Attributes:
        steps: A buffer that counts the calls of `step`.
        state: For each variable's name, a dict of buffers: its own "step" count, "exp_avg",
            "exp_avg_sq" and, with `amsgrad`, "max_exp_avg_sq".

    Raises:
        ArgumentTypeError: `params` holds no floating-point variable.
        ArgumentError: An option is unknown or out of range, or a variable is in two groups.
        DTypeError: A variable is complex.

    Example:
        >>> w = ua.Variable([1.0, -1.0])
        >>> ua.optim.Adam(w, lr=0.25, eps=0).step(np.array([3.0, -0.5]))
        >>> w.tolist()
        [0.75, -0.75]
    """

    _OPTIONS = ("betas", "eps", "weight_decay", "amsgrad")

    def __init__(
        self, params: Tree, lr: float | Schedule = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8, weight_decay: float = 0.0, amsgrad: bool = False, *,
        max_grad_norm: float | None = None, decay_mask: DecayMask | None = None,
    ) -> None:  # fmt: skip
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
        }
        self._set_up(params, defaults, max_grad_norm, decay_mask)

    def _moment_names(self, options: Options) -> list[str]:
        names = ["exp_avg", "exp_avg_sq"]
        return [*names, "max_exp_avg_sq"] if options["amsgrad"] else names

    def _update(
        self, value: Tensor, gradient: Tensor, state: State, settings: UpdateSettings
    ) -> Tensor:
        rate, decay, options = settings
        beta1, beta2 = options["betas"]
        if decay:
            gradient = gradient + decay * value
        mean = beta1 * state["exp_avg"] + (1 - beta1) * gradient
        mean_square = beta2 * state["exp_avg_sq"] + (1 - beta2) * gradient * gradient
        state["exp_avg"] = mean
        state["exp_avg_sq"] = mean_square
        if options["amsgrad"]:
            mean_square = maximum(state["max_exp_avg_sq"], mean_square)
            state["max_exp_avg_sq"] = mean_square
        # Both means start at zero, and dividing by `1 - beta**steps` corrects that bias.
        steps = cast(state["step"], rate.dtype)
        step_size = cast(rate / _one_minus_power(beta1, steps), value.dtype)
        correction = cast(1 / sqrt(_one_minus_power(beta2, steps)), value.dtype)
        change: Tensor = step_size * mean / (sqrt(mean_square) * correction + options["eps"])
        return value - change


def _one_minus_power(beta: float, steps: Tensor) -> Tensor:
    """Return `1 - beta**steps`, without the cancellation that this formula suffers in float32."""
    if steps.dtype is dtypes.float64:
        return 1 - beta**steps
    return -expm1(steps * log1p(cast(beta - 1, steps.dtype)))


class AdamW(Adam):
    """Adam with decoupled weight decay, which shrinks the variables and bypasses the moments.

    It has the attributes of `Adam`, and raises the same errors.

    Args:
        params: A module, any tree of variables, or a list of parameter groups, as for `Adam`.
        lr: The learning rate: a number, a variable, or a function of the step, which counts from 0.
        betas: The decay rates of the running means of the gradient and of its square.
        eps: What is added to the root of the mean square, before dividing by it.
        weight_decay: Each step multiplies a variable by `1 - lr * weight_decay`.
        amsgrad: Whether to divide by the root of the largest mean square so far.
        max_grad_norm: If given, the gradients of all groups together are clipped to this norm.
        decay_mask: A function of a variable's path and the variable, which says whether
            `weight_decay` applies to it. By default it applies to all.

    Example:
        >>> weights = {"w": ua.Variable(1.0), "bias": ua.Variable(1.0)}
        >>> decays = lambda path, variable: path != "bias"
        >>> optimizer = ua.optim.AdamW(weights, lr=0.5, weight_decay=0.5, decay_mask=decays)
        >>> optimizer.step({"w": 0.0, "bias": 0.0})
        >>> weights["w"].item(), weights["bias"].item()
        (0.75, 1.0)
    """

    def __init__(
        self, params: Tree, lr: float | Schedule = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8, weight_decay: float = 1e-2, amsgrad: bool = False, *,
        max_grad_norm: float | None = None, decay_mask: DecayMask | None = None,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad,
            max_grad_norm=max_grad_norm, decay_mask=decay_mask,
        )  # fmt: skip

    def _update(
        self, value: Tensor, gradient: Tensor, state: State, settings: UpdateSettings
    ) -> Tensor:
        rate, decay, options = settings
        if decay:
            value = value * cast(1 - rate * decay, value.dtype)
        without_decay = UpdateSettings(rate, decay=0, options=options)
        return super()._update(value, gradient, state, without_decay)
