"""A call whose inputs also include every leaf that requires grad and that f reaches."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from unified_api.core import trees as structure
from unified_api.gradients.checker.engines.call_budget import Budget
from unified_api.gradients.checker.engines.checked_call import CAPTURED, Call, OpsUnknown, Use
from unified_api.gradients.checker.engines.precision import Array, Precision, passed_on
from unified_api.gradients.checker.engines.torch import tensors
from unified_api.gradients.checker.engines.torch.engine import (
    REENTRANT,
    Home,
    TorchEngine,
    leaves_of,
    nodes,
)
from unified_api.gradients.checker.engines.torch.observer import Spy


class TorchCall(Call):
    engine: TorchEngine

    def __init__(
        self,
        f: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any] | None = None,
        outputs: Any = None,
    ) -> None:
        with torch.inference_mode(False):
            super().__init__(TorchEngine(args), f, args, kwargs, outputs)
        self._only_marked = any(getattr(leaf, "requires_grad", False) for leaf in self.leaves)
        self._constants: list[tuple[str, Any]] = []
        self._homes: dict[int, Home] = {}
        for place in self.values:
            leaf = self.leaves[place]
            if tensors.is_sparse(leaf):
                self.names[place] += ".values()"
            self._homes[place] = self._home(leaf)

    @contextlib.contextmanager
    def session(self, budget: Budget) -> Iterator[None]:
        with torch.inference_mode(False), torch.enable_grad(), contextlib.ExitStack() as stack:
            stack.callback(self.engine.state.restore)
            budget.spend()
            self._find_inputs()
            yield

    def is_wanted(self, place: int) -> bool:
        """As in gradcheck, `requires_grad` decides, unless no argument has it."""
        return not self._only_marked or getattr(self.leaves[place], "requires_grad", True)

    def has_unchecked_ops(self, argnums: Any) -> bool:
        """A tensor that was computed before the call passes gradients on, and is not moved."""
        return argnums is None and any(x.grad_fn is not None for _, x in self._constants)

    def obstacle(self, leaf: Any) -> str:
        if tensors.is_opaque(leaf):
            kind = type(leaf).__name__
            return f"is a {kind}, whose numbers cannot be moved. Build it within f from a tensor"
        if leaf.element_size() == 1 or leaf.dtype == torch.complex32:
            return super().obstacle(leaf)
        if leaf.is_inference():
            return "was made in inference mode, so it cannot be moved. Make it outside that mode"
        kind = "sparse" if tensors.is_sparse(leaf) else "no plain array"
        return f"is {kind}, so it cannot be moved where f holds it. Pass it as an argument"

    def constants(self) -> list[tuple[str, Any]]:
        return self._constants

    def subject(self, *args: Any) -> Any:
        self.engine.homes = [self._homes[place] for place in self.values]
        return super().subject(*args)

    def filled(self, values: Sequence[Any]) -> Iterator[Any]:
        for place, (leaf, value) in enumerate(zip(self.leaves, super().filled(values))):
            if place not in self.values:
                yield value
            elif tensors.is_sparse(leaf):
                yield tensors.with_values(leaf, value)
            else:
                yield tensors.of_its_class(value, leaf)

    def run(self, values: Sequence[Any]) -> Any:
        return _opened(super().run(values))

    def select(self, result: Any) -> list[Any]:
        return [y.to_dense() if tensors.is_sparse(y) else y for y in super().select(result)]

    def look_inside(self, arrays: Sequence[Array], budget: Budget) -> Precision | None:
        budget.spend()
        with self.engine.calling():
            spy, _, result = self._spied_on(arrays, range(len(arrays)))
        outputs = [y for y in Call.select(self, result) if isinstance(y, torch.Tensor)]
        return passed_on(map(spy.precisions.get, outputs), np.dtype(float))

    def uses(self, arrays: Sequence[Array], checked: Sequence[int]) -> Iterator[Use]:
        self.engine.wide, self.engine.layout = False, None
        with self.engine.calling():
            spy, _, result = self._spied_on(arrays, checked, keeps_calls=True)
        graph = nodes(self.select(result))
        names = self._names()
        for name, location, op, args, kwargs, results, module in spy.calls:
            leaves = enumerate(structure.leaves(args))
            wanted = [place for place, x in leaves if getattr(x, "requires_grad", False)]
            if wanted and not graph.isdisjoint(results):
                alone = functools.partial(TorchCall, op, args, kwargs)
                caller = None if module is None else names.get(id(module)) or None
                yield Use(name, location, alone, wanted, caller)
        if spy.missed_calls:
            raise OpsUnknown(
                "some are called within a transform of `torch.func`, or have a `forward` that is "
                "no Python function"
            )

    def _spied_on(
        self,
        arrays: Sequence[Array],
        checked: Sequence[int],
        first: bool = False,
        keeps_calls: bool = False,
    ) -> tuple[Spy, list[Any], Any]:
        """The spy, the inputs that f was given, and its result."""
        spies = []

        def run(inputs: Sequence[Any]) -> Any:
            args, kwargs = self.arguments(inputs), self.keywords()
            spy = Spy((args, kwargs), self.engine.state if first else None, keeps_calls)
            spies.append(spy)
            with spy.watching():
                return _opened(self.f(*args, **kwargs))

        inputs, result = self.engine.record(run, self.engine.placed(arrays), checked)
        return spies[0], inputs, result

    def _find_inputs(self) -> None:
        """Runs f once, to see what it reaches and what it changes."""
        engine, state = self.engine, self.engine.state
        owner = getattr(self.f, "__self__", None)
        known = [self.f, owner, *structure.leaves((self.args, self.kwargs))]
        for each in (*known, *(value for _, value in self.reachable)):
            if isinstance(each, torch.nn.Module):
                state.hold_module(each)
        for _, each in self.reachable:
            if isinstance(each, torch.Tensor) and each.requires_grad:
                state.hold(each)
        before = set(state.held)
        engine.homes = list(self._homes.values())
        wanted = [n for n, place in enumerate(self.values) if self.is_wanted(place)]
        try:
            spy, inputs, result = self._spied_on(list(self.values.values()), wanted, first=True)
            engine.draws_by_layout = state.has_drawn()
            outputs = structure.leaves(result)
            # What lies behind a tensor that was computed before the call is not f's doing.
            graph = nodes(outputs, {x.grad_fn for x in spy.outside})
            is_reentrant = any(node.name() == REENTRANT for node in graph)
            ends = [*leaves_of(graph), *(x for x in spy.outside if x.grad_fn is not None)]
            engine.fills_grad = is_reentrant or engine.writes_grad(outputs, inputs, ends)
        finally:
            for held in state.held.values():
                held.undo_writes()
        self.choose_outputs(result, lambda y: isinstance(y, torch.Tensor) and y in spy.marked)
        engine.casts, engine.differentiates = spy.casts, spy.differentiates or is_reentrant
        owned = set(map(id, [*leaves_of(graph), *outputs]))
        beyond = set(map(id, leaves_of(nodes(outputs))))
        padding = [(id(leaf), row) for table, row in spy.padding for leaf in _copied(table)]
        places = {id(leaf): place for place, x in zip(self.values, inputs) for leaf in _copied(x)}
        spy.padding.clear()
        del graph, ends, inputs, outputs, result
        state.release_temporaries()
        used = {id(x): x for x in spy.outside}
        # The tensors that are gone now were made by f, in code that the spy cannot see.
        owned |= beyond - set(map(id, leaves_of(nodes(list(used.values())))))
        used |= {key: state.held[key].tensor for key in before & owned}
        self._capture(list(used.values()))
        places |= {id(self.leaves[place]): place for place in self.values}
        for table, row in padding:
            if table in places:
                self.fixed_rows.setdefault(places[table], set()).add(row)

    def _capture(self, used: Sequence[Any]) -> None:
        state, names = self.engine.state, self._names()
        places = {id(self.leaves[place]): place for place in self.values}
        argnums = {
            id(x): argnum
            for leaf, argnum in zip(self.leaves, self.argnums)
            if isinstance(leaf, torch.nn.Module)
            for x in leaf.parameters()
        }
        for number, tensor in enumerate(used):
            held, place = state.held.get(id(tensor)), places.get(id(tensor))
            name = names.get(id(tensor), f"captured tensor {number}")
            if place is None and tensor.is_leaf and tensor.requires_grad:
                place = len(self.leaves)
                name = f"captured {name}" if name in self.names else name
                self.add(name, tensor, argnums.get(id(tensor), CAPTURED))
                if not held:  # so the check is inconclusive
                    self.values.pop(place, None)
            if held and place in self.values:  # an argument that f also holds is one input
                self._homes[place] = self._home(tensor)._replace(held=held)
                held.is_input = True
                if place < self.given:
                    self.names[place] = names.get(id(tensor), self.names[place])
            else:
                self._constants.append((name, tensor))

    def _names(self) -> dict[int, str]:
        """As `named_parameters` has them, after the name of the model if there are several."""
        known = [*self.reachable, *zip(self.names, self.leaves)]
        names = {id(value): name for name, value in reversed(known)}
        roots = [root for root in self.engine.state.roots if root.state_dict(keep_vars=True)]
        for number, root in enumerate(roots):
            prefix = names.get(id(root), f"{type(root).__name__} {number}")
            prefix = "" if len(roots) == 1 or root is self.f else prefix
            parts = root.named_modules(prefix=prefix), root.named_buffers(prefix)
            names |= {id(x): name for name, x in chain(*parts, root.named_parameters(prefix))}
        return names

    def _home(self, leaf: Any) -> Home:
        if not isinstance(leaf, torch.Tensor):
            return Home(self.engine.device)
        return Home(leaf.device, None if tensors.is_sparse(leaf) else tensors.layout_of(leaf))


def _copied(tensor: Any) -> list[Any]:
    """The leaves of the same shape from which a tensor was computed, or else the tensor itself."""
    if tensor.is_leaf:
        return [tensor]
    return [leaf for leaf in leaves_of(nodes([tensor])) if leaf.shape == tensor.shape]


def _opened(result: Any) -> Any:
    """With plain dicts for the classes of mapping that models return."""
    parts, found = structure.flatten_above(result, lambda part: isinstance(part, Mapping))
    return found.unflatten(
        {key: _opened(x) for key, x in part.items()} if isinstance(part, Mapping) else part
        for part in parts
    )
