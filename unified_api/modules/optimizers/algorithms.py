"""SGD, Adam and AdamW, with PyTorch's formulas. Their state is variables, so a step traces once."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, ClassVar, NoReturn, TypeAlias, final

from unified_api._migration.objects import upgrade_optimizer
from unified_api.core import DType, Tensor, Tree, current, dtypes, trees
from unified_api.core.immediate import current_backend
from unified_api.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError
from unified_api.gradients.origins import record_step
from unified_api.modules import weights
from unified_api.modules.module import Buffer, weights_of
from unified_api.modules.optimizers.clipping import clip_by_norm
from unified_api.modules.optimizers.groups import (
    Group,
    Unsaved,
    as_groups,
    checked_rate,
    listed,
    split_options,
)
from unified_api.modules.optimizers.matching import gradients_of
from unified_api.modules.optimizers.parameters import Parameters
from unified_api.modules.schedules import Schedule
from unified_api.ops.elementwise import expm1, log1p, maximum, sqrt, where
from unified_api.ops.manipulation import broadcast_to
from unified_api.ops.markers import stop_gradient
from unified_api.ops.reductions import widened
from unified_api.ops.tensor.conversion import cast, is_array, to_tensor
from unified_api.ops.tensor.idle_gradient import IdleGradient
from unified_api.ops.variable import Variable

DecayMask: TypeAlias = Callable[[str, Variable], bool]
Options: TypeAlias = dict[str, Any]
State: TypeAlias = dict[str, Tensor]

_WITHOUT_FLOAT64 = ("mps", "metal")  # Apple's GPUs, as PyTorch and JAX name them


class Optimizer(Group):
    """What they share. As a tree it holds its own state, and not the parameters."""

    _OPTIONS: ClassVar[tuple[str, ...]]  # that a group may set, besides `lr`
    _later_groups: tuple[Group, ...] = ()

    def _set_up(
        self,
        params: Tree,
        defaults: Options,
        max_grad_norm: float | None,
        decay_mask: DecayMask | None,
    ) -> None:
        owner = type(self).__name__
        params = listed(params)
        groups = as_groups(owner, params)
        if groups is not None:
            groups = [{**group, "params": listed(group["params"])} for group in groups]
        variables = weights_of(params if groups is None else [x["params"] for x in groups])
        if not variables:
            raise _no_variables(owner)
        if decay_mask is not None and not callable(decay_mask):
            raise ArgumentTypeError(f"{owner}: decay_mask is a function of a name and a variable")
        if max_grad_norm is not None:
            max_grad_norm = weights.at_least_0(self, "max_grad_norm", max_grad_norm)
        self.max_grad_norm = max_grad_norm
        self._defaults = Unsaved(self._checked(defaults))
        self._parameters = Parameters({}, set())
        self.steps = Buffer(0, dtypes.int64)
        self._make_rate(_rate_dtype(variables.values()))
        self.state: dict[str, dict[str, Variable]] = {}
        for index, group in enumerate(groups or [{"params": params}]):
            self._add(group, index, f"{index}.params" if groups else "", decay_mask)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        upgrade_optimizer(self, Unsaved)

    # Groups

    @property
    def lr(self) -> Any:
        """The first group's rate at the next step. Assign a number or a schedule, for all groups.

        A number needs no new trace.
        """
        return self._rate_at(self.steps)

    @lr.setter
    def lr(self, lr: Any) -> None:
        self._set_everywhere("lr", lr)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._OPTIONS and name in vars(self):
            self._set_everywhere(name, value)
        else:
            super().__setattr__(name, value)

    @property
    def param_groups(self) -> tuple[MutableMapping[str, Any], ...]:
        """Each group as a dict of its "params" and its options, which may be assigned."""
        return tuple([_GroupView(self, index) for index in range(len(self._groups()))])

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Train more variables, given as `{"params": ..., "lr": ...}`. Weight decay applies to all.

        Options that `param_group` leaves out are those that the optimizer was made with.
        """
        owner = type(self).__name__
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise ArgumentTypeError(f'{owner}: a parameter group is a dict with "params"')
        index = len(self._groups())
        group = {**param_group, "params": listed(param_group["params"])}
        self._add(group, index, f"{index}.params", None)

    def _groups(self) -> tuple[Group, ...]:
        return self, *self._later_groups

    def _add(
        self, given: Mapping[str, Any], index: int, root: str, decay_mask: DecayMask | None
    ) -> None:
        """Add a group, whose variables are named by their paths below `root`."""
        owner, old = type(self).__name__, self._parameters
        params = given["params"]
        own, labels = split_options(owner, given, ["lr", *self._OPTIONS])
        options = self._checked(self._defaults.value | own)
        by_path = _trainable(owner, params, old.named)
        named = weights_of({root: params}) if root else by_path
        if clashes := named.keys() & old.named.keys():
            raise ArgumentError(f"{owner}: two variables would have the name {min(clashes)!r}")
        decays = {
            name
            for name, (path, x) in zip(named, by_path.items())
            if decay_mask is None or decay_mask(path, x)
        }

        group = Group() if index else self
        if index:
            group._make_rate(self._rate.dtype)
            self._later_groups += (group,)
        group._own, group._labels = tuple(own), tuple(labels.items())
        group._set_rate(options.pop("lr"))
        vars(group).update(options)
        moments = self._moments(options)
        self.state |= {name: _first_state(x, moments) for name, x in named.items()}
        self._parameters = old.extended(params, root, named, decays, index)

    def _set_everywhere(self, name: str, value: Any) -> None:
        groups = self._groups()
        if len(groups) > 1 and any(name in group._own for group in groups):
            raise ArgumentError(
                f"{type(self).__name__}: a parameter group has its own {name}, so say which group "
                f"is meant: optimizer.param_groups[index][{name!r}] = ..."
            )
        for group in groups:
            self._set(group, name, value)

    def _set(self, group: Group, name: str, value: Any) -> None:
        if name == "lr":
            group._set_rate(checked_rate(self, value))
        else:
            vars(group)[name] = self._checked_option(name, value)

    def _options_of(self, group: Group) -> Options:
        return {name: getattr(group, name) for name in self._OPTIONS}

    def _checked(self, options: Options) -> Options:
        checked = {name: self._checked_option(name, x) for name, x in options.items()}
        self._moments(checked)  # which refuses options that do not go together
        return checked

    def _checked_option(self, name: str, value: Any) -> Any:
        if name == "lr":
            return checked_rate(self, value)
        if name in ("nesterov", "amsgrad"):
            return bool(value)
        if name == "dampening":
            return weights.number(self, name, value)
        if name != "betas":
            return weights.at_least_0(self, name, value)
        given = value if isinstance(value, Iterable) else [value]
        betas = tuple([weights.number(self, "each of betas", beta) for beta in given])
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ArgumentError(
                f"{type(self).__name__}: betas are two numbers in [0, 1), got {value!r}"
            )
        return betas

    # A step

    def step(self, gradients: Tree) -> None:
        """Update each trainable parameter by its gradient.

        A parameter is skipped, with its moments and its count of steps, if its gradient is `None`
        or the loss did not use it.

        Args:
            gradients: What `grad` or a tape gives for any tree that holds the parameters, or else a
                tree of the form in which the optimizer was given them.
        """
        parameters, groups = self._parameters, self._groups()
        found, conditions = self._gradients(gradients)
        options = list(map(self._options_of, groups))
        self._require_moments(found, options)
        rates = [group._rate_at(self.steps) for group in groups]
        if self.max_grad_norm is not None:
            found = clip_by_norm(found, self.max_grad_norm)
        for name, gradient in found.items():
            variable, index = parameters.named[name], parameters.groups.get(name, 0)
            decay = options[index]["weight_decay"] if name in parameters.decays else 0
            state = {key: x.value for key, x in self.state[name].items()}
            state["step"] += 1
            value = widened(stop_gradient(variable))
            value = self._updated(value, gradient, state, rates[index], decay, options[index])
            changes = [(x, state[key]) for key, x in self.state[name].items()]
            for target, new in [*changes, (variable, cast(value, variable.dtype))]:
                if name in conditions:
                    new = where(conditions[name], new, stop_gradient(target))
                target.assign(new)
        self.steps.assign_add(1)

    def _gradients(self, tree: Tree) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The gradients to apply, and for each that may be idle, the condition for applying it."""
        owner = type(self).__name__
        found, conditions = {}, {}
        for name, given in gradients_of(owner, self._parameters, tree).items():
            variable = self._parameters.named[name]
            may_be_idle = record_step(variable, given)
            used = given.used if type(given) is IdleGradient else None
            if given is None or used is False:
                continue
            gradient = to_tensor(given)
            if gradient.shape != variable.shape:
                raise ShapeError(
                    f"{owner}: {name!r} has shape {variable.shape}, "
                    f"but its gradient has {gradient.shape}"
                )
            found[name] = cast(stop_gradient(gradient), _wide(variable))
            if may_be_idle:
                is_nonzero = (gradient != 0).any()
                conditions[name] = is_nonzero if used is None else is_nonzero | used
        return found, conditions

    def _require_moments(self, names: Iterable[str], options: Sequence[Options]) -> None:
        needed = list(map(self._moments, options))
        for name in names:
            for moment in needed[self._parameters.groups.get(name, 0)]:
                if moment not in self.state[name]:
                    option = "momentum" if moment == "momentum_buffer" else "amsgrad"
                    raise ArgumentError(
                        f"{type(self).__name__}: it was made with no {option}, "
                        "so make a new one to have that"
                    )

    def _moments(self, options: Options) -> list[str]:
        """The names of the state that each variable needs under these options."""
        raise NotImplementedError

    def _updated(
        self,
        value: Tensor,
        gradient: Tensor,
        state: State,
        rate: Tensor,
        decay: float,
        options: Options,
    ) -> Tensor:
        """The variable's next value. It puts the next moments in `state`."""
        raise NotImplementedError

    def __repr__(self) -> str:
        options = self._options_of(self) | {"max_grad_norm": self.max_grad_norm}
        shown = "".join(f", {name}={value!r}" for name, value in options.items())
        if self._later_groups:
            shown = f" in {len(self._groups())} groups"
        return f"{type(self).__name__}({len(self.state)} variables{shown})"


@final
class _GroupView(MutableMapping[str, Any]):
    """One of `param_groups`. Reading and assigning its items reaches the optimizer."""

    def __init__(self, optimizer: Optimizer, index: int) -> None:
        self._optimizer = optimizer
        self._index = index
        self._group = optimizer._groups()[index]

    def __getitem__(self, key: str) -> Any:
        optimizer, group = self._optimizer, self._group
        if key == "params":
            named, groups = optimizer._parameters.named, optimizer._parameters.groups
            return tuple([x for name, x in named.items() if groups.get(name, 0) == self._index])
        if key == "lr":
            rate = group._rate_at(optimizer.steps)
            return rate if current().tracing else rate.item()
        return (optimizer._options_of(group) | dict(group._labels))[key]

    def __setitem__(self, key: str, value: Any) -> None:
        optimizer, group = self._optimizer, self._group
        owner = type(optimizer).__name__
        if key == "params":
            raise ArgumentError(f"{owner}: a group keeps its variables; call add_param_group")
        own, labels = split_options(owner, {key: value}, ["lr", *optimizer._OPTIONS])
        if own:
            optimizer._set(group, key, value)
        else:
            group._labels = tuple((dict(group._labels) | labels).items())

    def __delitem__(self, key: str) -> NoReturn:
        raise ArgumentError(f"a parameter group keeps its entries, so {key!r} cannot be deleted")

    def __iter__(self) -> Iterator[str]:
        return iter(["params", "lr", *self._optimizer._OPTIONS, *dict(self._group._labels)])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))


def _trainable(owner: str, params: Tree, taken: dict[str, Variable]) -> dict[str, Variable]:
    """The variables of one group by their paths, once they have been checked."""
    found = weights_of(params)
    strangers = [x for x in trees.leaves(params) if is_array(x) or isinstance(x, set | frozenset)]
    if strangers and not found:
        raise _no_variables(owner)
    in_groups = set(taken.values())
    for path, variable in found.items():
        if variable.dtype in dtypes.COMPLEX:
            raise DTypeError(f"{owner}: {path!r} is complex; train its two parts as real variables")
        if variable in in_groups:
            raise ArgumentError(
                f"{owner}: {path!r} is in more than one parameter group; "
                "a variable, even a tied one, belongs to just one"
            )
    return found


def _no_variables(owner: str) -> ArgumentTypeError:
    return ArgumentTypeError(
        f"{owner}: params must be a module, or a tree with a ua.Variable of floats, which a set is "
        "not; for tensors, make variables with ua.tree.map(ua.Variable, params)"
    )


def _rate_dtype(variables: Iterable[Variable]) -> DType:
    """Float64, unless the variables or the backend are on a device that lacks it."""
    devices = {getattr(current_backend(), "device", None), *[x.device for x in variables]}
    lacks = any(str(device).lower().startswith(_WITHOUT_FLOAT64) for device in devices)
    return dtypes.float32 if lacks else dtypes.float64


def _wide(variable: Variable) -> DType:
    return dtypes.promote_types(variable.dtype, dtypes.float32)


def _first_state(variable: Variable, moments: list[str]) -> dict[str, Variable]:
    zeros = broadcast_to(cast(0, _wide(variable)), variable.shape)  # no memory, if it stays frozen
    return {"step": Buffer(0, dtypes.int64), **{name: Buffer(zeros) for name in moments}}


class SGD(Optimizer):
    """Gradient descent, with momentum if that is set.

    Args:
        params: A module, any tree of variables, or a list of parameter groups. A group is a dict of
            "params" and of the options that differ for them, up to `nesterov`.
        lr: The learning rate: a number, a variable, or a function of the step.
        momentum: The share of the last step's velocity that is kept.
        dampening: The share of each gradient that is left out of the velocity.
        weight_decay: The multiple of each parameter that is added to its gradient.
        nesterov: Whether to use Nesterov's momentum.
        max_grad_norm: A bound to which the norm of all gradients together is clipped.
        decay_mask: Given a name and a variable, says whether `weight_decay` applies to it.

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
        options = dict(zip(self._OPTIONS, (momentum, dampening, weight_decay, nesterov)))
        self._set_up(params, {"lr": lr, **options}, max_grad_norm, decay_mask)

    def _moments(self, options: Options) -> list[str]:
        if options["nesterov"] and (not options["momentum"] or options["dampening"]):
            raise ArgumentError("SGD: nesterov needs momentum, and no dampening")
        return ["momentum_buffer"] if options["momentum"] else []

    def _updated(
        self,
        value: Tensor,
        gradient: Tensor,
        state: State,
        rate: Tensor,
        decay: float,
        options: Options,
    ) -> Tensor:
        momentum, dampening = options["momentum"], options["dampening"]
        gradient = gradient + decay * value if decay else gradient
        if momentum:
            velocity = momentum * state["momentum_buffer"] + (1 - dampening) * gradient
            velocity = where(state["step"] == 1, gradient, velocity) if dampening else velocity
            state["momentum_buffer"] = velocity
            gradient = gradient + momentum * velocity if options["nesterov"] else velocity
        return value - cast(rate, value.dtype) * gradient


class Adam(Optimizer):
    """The Adam optimizer, with PyTorch's arguments and defaults.

    Args:
        params: A module, any tree of variables, or a list of parameter groups. A group is a dict of
            "params" and of the options that differ for them, up to `amsgrad`.
        lr: The learning rate: a number, a variable, or a function of the step.
        betas: The rates of decay of the averages of the gradient and of its square.
        eps: What is added to the root of the second average, before dividing by it.
        weight_decay: The multiple of each parameter that is added to its gradient.
        amsgrad: Whether to divide by the largest second average so far.
        max_grad_norm: A bound to which the norm of all gradients together is clipped.
        decay_mask: Given a name and a variable, says whether `weight_decay` applies to it.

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
        options = dict(zip(self._OPTIONS, (betas, eps, weight_decay, amsgrad)))
        self._set_up(params, {"lr": lr, **options}, max_grad_norm, decay_mask)

    def _moments(self, options: Options) -> list[str]:
        return ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if options["amsgrad"] else [])]

    def _updated(
        self,
        value: Tensor,
        gradient: Tensor,
        state: State,
        rate: Tensor,
        decay: float,
        options: Options,
    ) -> Tensor:
        first, second = options["betas"]
        gradient = gradient + decay * value if decay else gradient
        mean = first * state["exp_avg"] + (1 - first) * gradient
        spread = second * state["exp_avg_sq"] + (1 - second) * gradient * gradient
        state["exp_avg"], state["exp_avg_sq"] = mean, spread
        if options["amsgrad"]:
            spread = state["max_exp_avg_sq"] = maximum(state["max_exp_avg_sq"], spread)
        # Both moments start at zero, and so too small.
        steps = cast(state["step"], rate.dtype)
        size = cast(rate / _one_minus_power(first, steps), value.dtype)
        scale = cast(1 / sqrt(_one_minus_power(second, steps)), value.dtype)
        change: Tensor = size * mean / (sqrt(spread) * scale + options["eps"])
        return value - change


def _one_minus_power(beta: float, steps: Tensor) -> Tensor:
    """`1 - beta**steps`, which as written would cancel most of float32's digits."""
    if steps.dtype is dtypes.float64:
        return 1 - beta**steps
    return -expm1(steps * log1p(cast(beta - 1, steps.dtype)))


class AdamW(Adam):
    """`Adam`, whose `weight_decay` shrinks the parameters, as Loshchilov and Hutter propose.

    Each step multiplies them by `1 - lr * weight_decay`. The other arguments, which are `params`,
    `lr`, `betas`, `eps`, `amsgrad`, `max_grad_norm` and `decay_mask`, are as for `Adam`.
    """

    def __init__(
        self, params: Tree, lr: float | Schedule = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8, weight_decay: float = 1e-2, amsgrad: bool = False, *,
        max_grad_norm: float | None = None, decay_mask: DecayMask | None = None,
    ) -> None:  # fmt: skip
        options: Any = {"max_grad_norm": max_grad_norm, "decay_mask": decay_mask}
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)

    def _updated(
        self,
        value: Tensor,
        gradient: Tensor,
        state: State,
        rate: Tensor,
        decay: float,
        options: Options,
    ) -> Tensor:
        value = value * cast(1 - rate * decay, value.dtype) if decay else value
        return super()._updated(value, gradient, state, rate, 0, options)
