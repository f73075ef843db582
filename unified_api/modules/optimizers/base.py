"""`Optimizer`, the base class that keeps the groups and the state, and takes a step.

All that changes from step to step, such as the moments, the count of steps and the learning rate,
is in variables. So a compiled training step traces once. *Moments* are the running tensors that an
update rule keeps for each variable, such as SGD's velocity.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn, TypeAlias, final

from unified_api._migration.objects import upgrade_optimizer
from unified_api.core import DType, Tensor, Tree, current, dtypes, trees
from unified_api.core.immediate import current_backend
from unified_api.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError
from unified_api.gradients.origins import record_step
from unified_api.modules import checks
from unified_api.modules.module import Buffer, weights_of
from unified_api.modules.optimizers.clipping import clip_by_norm
from unified_api.modules.optimizers.groups import (
    ParameterGroup,
    Unsaved,
    as_groups,
    as_tree,
    split_options,
)
from unified_api.modules.optimizers.matching import gradients_of
from unified_api.modules.optimizers.parameters import Parameters
from unified_api.ops.elementwise import where
from unified_api.ops.manipulation import broadcast_to
from unified_api.ops.markers import stop_gradient
from unified_api.ops.reductions import widened
from unified_api.ops.tensor.conversion import cast, is_array, to_tensor
from unified_api.ops.tensor.idle_gradient import IdleGradient
from unified_api.ops.variable import Variable

DecayMask: TypeAlias = Callable[[str, Variable], bool]
Options: TypeAlias = dict[str, Any]
State: TypeAlias = dict[str, Tensor]  # one variable's "step", and its moments

_DEVICES_WITHOUT_FLOAT64 = ("mps", "metal")  # Apple's GPUs, as PyTorch and JAX name them


class UpdateSettings(NamedTuple):
    """The settings for one variable's update.

    Attributes:
        rate: The learning rate at this step.
        decay: The weight decay, which is 0 if `decay_mask` left the variable out.
        options: The other options of the variable's group, by name.
    """

    rate: Tensor
    decay: float
    options: Options


class Optimizer(ParameterGroup):
    """The base of the optimizers. A subclass defines `_OPTIONS`, `_moment_names` and `_update`.

    An optimizer is its own first parameter group, so that its options are plain attributes. As a
    tree it holds its own state, and not the variables that it trains.
    """

    _OPTIONS: ClassVar[tuple[str, ...]]  # the options that a group may set, besides `lr`
    _later_groups: tuple[ParameterGroup, ...] = ()

    def _moment_names(self, options: Options) -> list[str]:
        """Return the moments that a variable needs, or raise if the options do not go together."""
        raise NotImplementedError

    def _update(
        self, value: Tensor, gradient: Tensor, state: State, settings: UpdateSettings
    ) -> Tensor:
        """Return a variable's next value, and put its next moments in `state`.

        `state["step"]` already counts this step.
        """
        raise NotImplementedError

    def _set_up(
        self,
        params: Tree,
        defaults: Options,
        max_grad_norm: float | None,
        decay_mask: DecayMask | None,
    ) -> None:
        """Initialize the optimizer, for a subclass. `defaults` has `lr` and each of `_OPTIONS`."""
        owner = type(self).__name__
        params = as_tree(params)
        groups = as_groups(owner, params)
        if groups is not None:
            groups = [{**group, "params": as_tree(group["params"])} for group in groups]
        variables = weights_of(params if groups is None else [x["params"] for x in groups])
        if not variables:
            raise _no_variables_error(owner)
        if decay_mask is not None and not callable(decay_mask):
            raise ArgumentTypeError(
                f"{owner}: decay_mask must be a function of a name and a variable"
            )
        if max_grad_norm is not None:
            max_grad_norm = checks.non_negative(self, "max_grad_norm", max_grad_norm)
        self.max_grad_norm = max_grad_norm
        self._defaults = Unsaved(self._checked_options(defaults))
        self._parameters = Parameters(named={}, decays=set())
        self.steps = Buffer(0, dtypes.int64)
        self._make_rate(_rate_dtype(variables.values()))
        self.state: dict[str, dict[str, Variable]] = {}
        if groups is None:
            self._add_group({"params": params}, index=0, root="", decay_mask=decay_mask)
        else:
            for index, group in enumerate(groups):
                self._add_group(group, index, root=f"{index}.params", decay_mask=decay_mask)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        upgrade_optimizer(self, Unsaved)  # the pickle may come from an earlier release

    def __repr__(self) -> str:
        options = self._options_of(self) | {"max_grad_norm": self.max_grad_norm}
        shown = "".join(f", {name}={value!r}" for name, value in options.items())
        if self._later_groups:
            shown = f" in {len(self._groups())} groups"
        return f"{type(self).__name__}({len(self.state)} variables{shown})"

    # Groups and their options

    @property
    def lr(self) -> Any:
        """The first group's learning rate at the next step, as a tensor.

        Assigning a number, a variable or a schedule sets it for all groups, and raises
        `ArgumentError` if there are several groups and any was given its own rate. Assigning a new
        number does not make a compiled step trace again.
        """
        return self._rate_at(self.steps)

    @lr.setter
    def lr(self, lr: Any) -> None:
        self._set_in_all_groups("lr", lr)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._OPTIONS and name in vars(self):
            self._set_in_all_groups(name, value)
        else:
            super().__setattr__(name, value)

    @property
    def param_groups(self) -> tuple[MutableMapping[str, Any], ...]:
        """The parameter groups, each as a mapping of its "params" and its options.

        Assigning an option, as in `group["lr"] *= 0.5`, changes the optimizer.
        """
        return tuple([_GroupView(self, index) for index in range(len(self._groups()))])

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Start to train more variables, as a new group.

        Args:
            param_group: A dict with a tree of variables under "params", and any options. Those that
                it leaves out have the values that the optimizer was made with. `decay_mask` does
                not apply to this group.

        Raises:
            ArgumentTypeError: `param_group` is not a dict with "params".
            ArgumentError: An option is unknown or out of range, or a variable is in another group.
        """
        owner = type(self).__name__
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise ArgumentTypeError(f'{owner}: a parameter group must be a dict with "params"')
        index = len(self._groups())
        group = {**param_group, "params": as_tree(param_group["params"])}
        self._add_group(group, index, root=f"{index}.params", decay_mask=None)

    def _groups(self) -> tuple[ParameterGroup, ...]:
        return self, *self._later_groups

    def _add_group(
        self, given: Mapping[str, Any], index: int, root: str, decay_mask: DecayMask | None
    ) -> None:
        """Add the user's dict as group `index`. The names of its variables begin with `root`."""
        owner = type(self).__name__
        params = given["params"]
        own_options, labels = split_options(owner, given, ["lr", *self._OPTIONS])
        options = self._checked_options(self._defaults.value | own_options)
        by_path = _checked_weights(owner, params, taken=self._parameters.named.values())
        named = weights_of({root: params}) if root else by_path
        if clashes := named.keys() & self._parameters.named.keys():
            raise ArgumentError(f"{owner}: two variables would have the name {min(clashes)!r}")
        decays = {
            name
            for name, (path, variable) in zip(named, by_path.items())
            if decay_mask is None or decay_mask(path, variable)
        }

        group: ParameterGroup = self
        if index > 0:
            group = ParameterGroup()
            group._make_rate(self._rate.dtype)
            self._later_groups += (group,)
        group._own = tuple(own_options)
        group._labels = tuple(labels.items())
        group._set_rate(options.pop("lr"))
        vars(group).update(options)
        moments = self._moment_names(options)
        self.state |= {name: _initial_state(x, moments) for name, x in named.items()}
        self._parameters = self._parameters.with_group(index, params, root, named, decays)

    def _set_in_all_groups(self, name: str, value: Any) -> None:
        """Set an option in every group, or raise if one of several groups has its own value."""
        groups = self._groups()
        if len(groups) > 1 and any(name in group._own for group in groups):
            raise ArgumentError(
                f"{type(self).__name__}: a parameter group has its own {name}, so say which group "
                f"is meant: optimizer.param_groups[index][{name!r}] = ..."
            )
        for group in groups:
            self._set_option(group, name, value)

    def _set_option(self, group: ParameterGroup, name: str, value: Any) -> None:
        value = _checked_option(self, name, value)
        if name == "lr":
            group._set_rate(value)
        else:
            vars(group)[name] = value

    def _options_of(self, group: ParameterGroup) -> Options:
        """Return a group's options, without `lr`."""
        return {name: getattr(group, name) for name in self._OPTIONS}

    def _checked_options(self, options: Options) -> Options:
        checked = {name: _checked_option(self, name, value) for name, value in options.items()}
        self._moment_names(checked)  # this refuses options that do not go together
        return checked

    # Taking a step

    def step(self, gradients: Tree) -> None:
        """Update each trainable variable from its gradient.

        As in PyTorch, a variable is skipped if its gradient is `None` or the loss did not use it.
        It then does not decay, and its moments and its count of steps stay as they are. Gradients
        are never stored, so there is no `zero_grad`.

        Args:
            gradients: What `grad` or a tape gives for any tree that holds the variables. Gradients
                from elsewhere must have the layout in which the optimizer was given the variables.

        Raises:
            ArgumentError: A gradient is missing, the gradients could be matched to the variables in
                two ways, or a layer has been replaced since the optimizer was made.
            ShapeError: A gradient does not have its variable's shape.
            NumericsError: A schedule of your own gives a rate that is not finite.
        """
        parameters = self._parameters
        groups = self._groups()
        applied, conditions = self._gradients_to_apply(gradients)
        options = list(map(self._options_of, groups))
        self._check_moments_exist(applied, options)
        rates = [group._rate_at(self.steps) for group in groups]
        if self.max_grad_norm is not None:
            applied = clip_by_norm(applied, self.max_grad_norm)
        for name, gradient in applied.items():
            index = parameters.group_of(name)
            decay = options[index]["weight_decay"] if name in parameters.decays else 0
            settings = UpdateSettings(rates[index], decay, options[index])
            self._step_variable(name, gradient, settings, conditions.get(name))
        self.steps.assign_add(1)

    def _step_variable(
        self, name: str, gradient: Tensor, settings: UpdateSettings, condition: Tensor | None
    ) -> None:
        """Update one variable and its state, unless a `condition` is given and is false."""
        variable = self._parameters.named[name]
        buffers = self.state[name]
        state = {key: buffer.value for key, buffer in buffers.items()}
        state["step"] += 1
        value = self._update(widened(stop_gradient(variable)), gradient, state, settings)
        assignments = [(buffer, state[key]) for key, buffer in buffers.items()]
        assignments.append((variable, cast(value, variable.dtype)))
        for target, new in assignments:
            if condition is not None:
                new = where(condition, new, stop_gradient(target))
            target.assign(new)

    def _gradients_to_apply(self, tree: Tree) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the gradients to apply, and the conditions for applying them, both by name.

        A variable that the loss did not use is *idle*, and must be skipped. A gradient has a
        condition only if its variable may be idle. The condition is a boolean tensor, which is true
        if the gradient is not all zeros or the variable turns out to have been used.
        """
        owner = type(self).__name__
        gradients, conditions = {}, {}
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
            gradients[name] = cast(stop_gradient(gradient), _update_dtype(variable))
            if may_be_idle:
                is_nonzero = (gradient != 0).any()
                conditions[name] = is_nonzero if used is None else is_nonzero | used
        return gradients, conditions

    def _check_moments_exist(self, names: Iterable[str], options: Sequence[Options]) -> None:
        """Raise if an option that was switched on later needs a moment that a variable lacks."""
        needed_by_group = list(map(self._moment_names, options))
        for name in names:
            for moment in needed_by_group[self._parameters.group_of(name)]:
                if moment not in self.state[name]:
                    option = "momentum" if moment == "momentum_buffer" else "amsgrad"
                    raise ArgumentError(
                        f"{type(self).__name__}: the optimizer was made with no {option}, and "
                        f"lacks the state for it; make a new optimizer to use {option}"
                    )


@final
class _GroupView(MutableMapping[str, Any]):
    """An item of `param_groups`, through which one group's options are read and assigned."""

    def __init__(self, optimizer: Optimizer, index: int) -> None:
        self._optimizer = optimizer
        self._index = index
        self._group = optimizer._groups()[index]

    def __getitem__(self, key: str) -> Any:
        if key == "params":
            parameters = self._optimizer._parameters
            names = [name for name in parameters.named if parameters.group_of(name) == self._index]
            return tuple([parameters.named[name] for name in names])
        if key == "lr":
            rate = self._group._rate_at(self._optimizer.steps)
            return rate if current().tracing else rate.item()
        entries = self._optimizer._options_of(self._group) | dict(self._group._labels)
        return entries[key]

    def __setitem__(self, key: str, value: Any) -> None:
        owner = type(self._optimizer).__name__
        if key == "params":
            raise ArgumentError(
                f"{owner}: a group's variables cannot be changed; call add_param_group to add more"
            )
        options, labels = split_options(owner, {key: value}, ["lr", *self._optimizer._OPTIONS])
        if options:
            self._optimizer._set_option(self._group, key, value)
        else:
            self._group._labels = tuple((dict(self._group._labels) | labels).items())

    def __delitem__(self, key: str) -> NoReturn:
        raise ArgumentError(f"the entry {key!r} of a parameter group cannot be deleted")

    def __iter__(self) -> Iterator[str]:
        return iter(["params", "lr", *self._optimizer._OPTIONS, *dict(self._group._labels)])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))


def _checked_option(optimizer: Optimizer, name: str, value: Any) -> Any:
    """Return the value of any optimizer's option in its canonical form, or raise."""
    if name == "lr":
        return _checked_rate(optimizer, value)
    if name == "betas":
        return _checked_betas(optimizer, value)
    if name in ("nesterov", "amsgrad"):
        return bool(value)
    if name == "dampening":
        return checks.number(optimizer, name, value)
    return checks.non_negative(optimizer, name, value)


def _checked_rate(optimizer: Optimizer, lr: Any) -> Any:
    if callable(lr):
        return lr
    lr = checks.number(optimizer, "lr", lr)
    can_compare = isinstance(lr, int | float)  # a tensor may be traced
    return checks.non_negative(optimizer, "lr", lr) if can_compare else lr


def _checked_betas(optimizer: Optimizer, value: Any) -> tuple[float, ...]:
    given = value if isinstance(value, Iterable) else [value]
    betas = tuple([checks.number(optimizer, "each of betas", beta) for beta in given])
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ArgumentError(
            f"{type(optimizer).__name__}: betas are two numbers in [0, 1), got {value!r}"
        )
    return betas


def _checked_weights(owner: str, params: Tree, taken: Iterable[Variable]) -> dict[str, Variable]:
    """Return the variables of a new group by path. `taken` has the other groups' variables."""
    weights = weights_of(params)
    has_wrong_leaves = any(
        is_array(x) or isinstance(x, set | frozenset) for x in trees.leaves(params)
    )
    if has_wrong_leaves and not weights:  # a group that is merely empty is allowed
        raise _no_variables_error(owner)
    in_other_groups = set(taken)
    for path, variable in weights.items():
        if variable.dtype in dtypes.COMPLEX:
            raise DTypeError(f"{owner}: {path!r} is complex; train its two parts as real variables")
        if variable in in_other_groups:
            raise ArgumentError(
                f"{owner}: {path!r} is in more than one parameter group; "
                "a variable, even a tied one, belongs to just one"
            )
    return weights


def _no_variables_error(owner: str) -> ArgumentTypeError:
    return ArgumentTypeError(
        f"{owner}: params must be a module, or a tree that holds a floating-point ua.Variable, and "
        "a set is not a tree. To train tensors, first call ua.tree.map(ua.Variable, params)"
    )


def _rate_dtype(variables: Iterable[Variable]) -> DType:
    """Return float64, or float32 if the variables or the backend are on a device that lacks it."""
    devices = {getattr(current_backend(), "device", None), *[x.device for x in variables]}
    lacks_float64 = any(str(x).lower().startswith(_DEVICES_WITHOUT_FLOAT64) for x in devices)
    return dtypes.float32 if lacks_float64 else dtypes.float64


def _update_dtype(variable: Variable) -> DType:
    """Return the dtype of a variable's moments and update, which is at least float32."""
    return dtypes.promote_types(variable.dtype, dtypes.float32)


def _initial_state(variable: Variable, moments: list[str]) -> dict[str, Variable]:
    # A broadcast takes no memory, which matters for a variable that stays frozen.
    zeros = broadcast_to(cast(0, _update_dtype(variable)), variable.shape)
    return {"step": Buffer(0, dtypes.int64), **{name: Buffer(zeros) for name in moments}}
