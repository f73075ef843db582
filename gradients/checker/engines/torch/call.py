"""A call of a PyTorch function f, whose inputs include every parameter that it uses.

A parameter here is any tensor that requires grad and is a leaf of autograd's graph. To find them, f
runs once under a `TorchObserver` before the check. A *place* is an index into `self.leaves`, which
holds the flattened arguments and then the tensors that f captures.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from unified_api.core import trees
from unified_api.gradients.checker.engines.call_budget import Budget
from unified_api.gradients.checker.engines.checked_call import (
    CAPTURED,
    CheckedCall,
    CustomOpCall,
    CustomOpsUnknown,
)
from unified_api.gradients.checker.engines.precision import Array, Precision, lowest_known
from unified_api.gradients.checker.engines.subject_under_test import Input, Subject
from unified_api.gradients.checker.engines.torch import tensors
from unified_api.gradients.checker.engines.torch.autograd_graph import (
    leaf_tensors,
    leaves_behind,
    nodes_behind,
)
from unified_api.gradients.checker.engines.torch.engine import InputPlacement, TorchEngine
from unified_api.gradients.checker.engines.torch.observer import TorchObserver

_REENTRANT_CHECKPOINT_NODE = "CheckpointFunctionBackward"  # of `checkpoint(use_reentrant=True)`


class _FirstRun(NamedTuple):
    """What the first run of f showed. It names tensors by `id`, so that it keeps none alive.

    Attributes:
        observer: The observer of the run.
        direct_ids: The outputs, and the parameters that f's own ops lead back to.
        upstream_ids: All the parameters that a backward reaches, even through a tensor that was
            computed before the call.
        padding_rows: `(id of the table, row)` for each padding row of an embedding.
        input_places: The place of each input, by the id of the tensor that held its values.
    """

    observer: TorchObserver
    direct_ids: set[int]
    upstream_ids: set[int]
    padding_rows: list[tuple[int, int]]
    input_places: dict[int, int]


class TorchCall(CheckedCall):
    """A call of a PyTorch function or module."""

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
        self._any_requires_grad = any(getattr(x, "requires_grad", False) for x in self.leaves)
        self._constant_tensors: list[tuple[str, Any]] = []  # captured by f, with their names
        self._placements: dict[int, InputPlacement] = {}  # by place
        for place in self.input_values:
            leaf = self.leaves[place]
            if tensors.is_sparse(leaf):
                self.names[place] += ".values()"
            self._placements[place] = self._placement_like(leaf)

    @contextlib.contextmanager
    def session(self, budget: Budget) -> Iterator[None]:
        with torch.inference_mode(False), torch.enable_grad():
            try:
                budget.spend()
                self._find_inputs()
                yield
            finally:
                self.engine.state.restore()

    def is_checked_by_default(self, place: int) -> bool:
        """As in PyTorch's `gradcheck`, `requires_grad` decides, unless no argument has it set."""
        return not self._any_requires_grad or getattr(self.leaves[place], "requires_grad", True)

    def has_unchecked_ops(self, argnums: Any) -> bool:
        """Return whether f captures a tensor that autograd computed before the call.

        Such a tensor passes gradients on, but is not perturbed.
        """
        return argnums is None and any(x.grad_fn is not None for _, x in self._constant_tensors)

    def why_not_perturbable(self, leaf: Any) -> str:
        if tensors.is_opaque(leaf):
            kind = type(leaf).__name__
            return f"is a {kind}, whose numbers cannot be moved. Build it within f from a tensor"
        if leaf.element_size() == 1 or leaf.dtype == torch.complex32:
            return super().why_not_perturbable(leaf)
        if leaf.is_inference():
            return "was made in inference mode, so it cannot be moved. Make it outside that mode"
        kind = "sparse" if tensors.is_sparse(leaf) else "not a plain array"
        return f"is {kind}, so it cannot be moved where f holds it. Pass it as an argument"

    def constant_floats(self) -> list[tuple[str, Any]]:
        return self._constant_tensors

    def subject(self, inputs: Sequence[Input], budget: Budget) -> Subject:
        self.engine.placements = [self._placements[place] for place in self.input_values]
        return super().subject(inputs, budget)

    def leaves_for(self, values: Sequence[Any]) -> Iterator[Any]:
        for place, (leaf, value) in enumerate(zip(self.leaves, super().leaves_for(values))):
            if place not in self.input_values:
                yield value
            elif tensors.is_sparse(leaf):
                yield tensors.with_values(leaf, value)
            else:
                yield tensors.with_class_of(value, leaf)

    def run(self, values: Sequence[Any]) -> Any:
        return _with_plain_dicts(super().run(values))

    def checked_outputs(self, result: Any) -> list[Any]:
        outputs = super().checked_outputs(result)
        return [y.to_dense() if tensors.is_sparse(y) else y for y in outputs]

    def find_inner_precision(self, arrays: Sequence[Array], budget: Budget) -> Precision | None:
        budget.spend()
        with self.engine.fresh_call():
            observer, _, result = self._observed_run(arrays, range(len(arrays)))
        # The base class leaves a sparse output as the tensor that the observer saw.
        outputs = [y for y in super().checked_outputs(result) if isinstance(y, torch.Tensor)]
        return lowest_known(map(observer.precisions.get, outputs))

    def custom_op_calls(
        self, arrays: Sequence[Array], checked: Sequence[int]
    ) -> Iterator[CustomOpCall]:
        self.engine.wide = False
        self.engine.layout = None
        with self.engine.fresh_call():
            observer, _, result = self._observed_run(arrays, checked, record_calls=True)
        reached_nodes = nodes_behind(self.checked_outputs(result))
        names = self._names_by_id()
        for call in observer.calls:
            leaves = enumerate(trees.leaves(call.args))
            places = [place for place, leaf in leaves if getattr(leaf, "requires_grad", False)]
            if not places or reached_nodes.isdisjoint(call.output_nodes):
                continue
            module_name = None if call.module is None else names.get(id(call.module))
            yield CustomOpCall(
                name=call.name,
                location=call.location,
                make_call=functools.partial(TorchCall, call.function, call.args, call.kwargs),
                differentiated_places=places,
                module=module_name or None,  # the outermost module's name is empty
            )
        if observer.missed_calls:
            raise CustomOpsUnknown(
                "some custom ops are called within a transform of `torch.func`, or have a "
                "`forward` that is not a Python function"
            )

    def _observed_run(
        self,
        arrays: Sequence[Array],
        requiring_grad: Sequence[int],
        *,
        save_state: bool = False,
        record_calls: bool = False,
    ) -> tuple[TorchObserver, list[Any], Any]:
        """Run f, and return its observer, the tensors that f received, and f's result."""
        observers = []

        def run(inputs: Sequence[Any]) -> Any:
            args = self.arguments(inputs)
            kwargs = self.keywords()
            state = self.engine.state if save_state else None
            observer = TorchObserver((args, kwargs), state, record_calls)
            observers.append(observer)
            with observer.watching():
                return _with_plain_dicts(self.f(*args, **kwargs))

        values = self.engine.input_tensors(arrays)
        received, result = self.engine.run_with_autograd(run, values, requiring_grad)
        return observers[0], received, result

    def _find_inputs(self) -> None:
        """Run f once, and make inputs of the parameters that it uses."""
        state = self.engine.state
        self._save_reachable_state()
        saved_beforehand = set(state.tensors)
        run = self._first_run()
        state.release_temporaries()

        used = {id(tensor): tensor for tensor in run.observer.external}
        # The observer cannot see into all code, such as TorchScript. So f also used any parameter
        # that the backward reaches, unless that is through a tensor which the caller computed.
        behind_external = _ids(leaves_behind(list(used.values())))
        used_ids = run.direct_ids | (run.upstream_ids - behind_external)
        used |= {key: state.tensors[key].tensor for key in saved_beforehand & used_ids}
        self._capture(list(used.values()))

        places = run.input_places | self._input_places_by_id()
        for table_id, row in run.padding_rows:
            if table_id in places:
                self.fixed_rows.setdefault(places[table_id], set()).add(row)

    def _save_reachable_state(self) -> None:
        """Save the modules and parameters that can be found from f without running it."""
        state = self.engine.state
        owner = getattr(self.f, "__self__", None)
        arguments = trees.leaves((self.args, self.kwargs))
        reachable = [value for _, value in self.reachable_values]
        for value in (self.f, owner, *arguments, *reachable):
            if isinstance(value, torch.nn.Module):
                state.save_module(value)
        for value in reachable:
            if isinstance(value, torch.Tensor) and value.requires_grad:
                state.save_tensor(value)

    def _first_run(self) -> _FirstRun:
        """Run f and its backward, choose the outputs, and tell the engine how f behaves."""
        engine = self.engine
        engine.placements = list(self._placements.values())
        arrays = list(self.input_values.values())
        checked = [
            position
            for position, place in enumerate(self.input_values)
            if self.is_checked_by_default(place)
        ]
        try:
            observer, received, result = self._observed_run(arrays, checked, save_state=True)
            engine.randomness_follows_layout = engine.state.has_drawn_random_numbers()
            outputs = trees.leaves(result)
            # The graph behind a tensor that was computed before the call is not f's.
            precomputed = [x for x in observer.external if x.grad_fn is not None]
            own_nodes = nodes_behind(outputs, stop_at={x.grad_fn for x in precomputed})
            own_leaves = leaf_tensors(own_nodes)
            # A reentrant checkpoint calls `backward` itself, within the outer backward.
            is_reentrant = any(node.name() == _REENTRANT_CHECKPOINT_NODE for node in own_nodes)
            engine.backward_fills_grad = is_reentrant or engine.detect_grad_writes(
                outputs, received, sources=[*own_leaves, *precomputed]
            )
        finally:
            for saved in engine.state.tensors.values():
                saved.undo_writes()
        marked = observer.non_differentiable
        self.choose_outputs(result, lambda y: isinstance(y, torch.Tensor) and y in marked)
        engine.must_override_casts = observer.names_dtypes
        engine.f_takes_gradients = observer.takes_gradients or is_reentrant

        padding_rows = [
            (id(source), row)
            for table, row in observer.padding_rows
            for source in _same_shaped_sources(table)
        ]
        observer.padding_rows.clear()  # the tables may be temporaries, which are to be freed
        input_places = {
            id(source): place
            for place, tensor in zip(self.input_values, received)
            for source in _same_shaped_sources(tensor)
        }
        return _FirstRun(
            observer=observer,
            direct_ids=_ids([*own_leaves, *outputs]),
            upstream_ids=_ids(leaves_behind(outputs)),
            padding_rows=padding_rows,
            input_places=input_places,
        )

    def _capture(self, used: Sequence[Any]) -> None:
        """Make an input of each parameter among the tensors that f used. The rest are constants."""
        names = self._names_by_id()
        places = self._input_places_by_id()
        # A parameter of a module that is an argument belongs to that argument, for `argnums`.
        argnums = {
            id(parameter): argnum
            for leaf, argnum in zip(self.leaves, self.argnums)
            if isinstance(leaf, torch.nn.Module)
            for parameter in leaf.parameters()
        }
        for number, tensor in enumerate(used):
            saved = self.engine.state.tensors.get(id(tensor))
            place = places.get(id(tensor))  # known already if f also receives it as an argument
            name = names.get(id(tensor), f"captured tensor {number}")
            if place is None and tensor.is_leaf and tensor.requires_grad:
                place = len(self.leaves)
                if name in self.names:
                    name = f"captured {name}"
                self.add_leaf(name, tensor, argnums.get(id(tensor), CAPTURED))
                if saved is None:  # its data cannot be replaced, so the check is inconclusive
                    self.input_values.pop(place, None)
            if saved is None or place not in self.input_values:
                self._constant_tensors.append((name, tensor))
                continue
            self._placements[place] = self._placement_like(tensor)._replace(caller_tensor=saved)
            saved.is_input = True
            if place < self.num_argument_leaves:
                self.names[place] = names.get(id(tensor), self.names[place])

    def _input_places_by_id(self) -> dict[int, int]:
        return {id(self.leaves[place]): place for place in self.input_values}

    def _names_by_id(self) -> dict[int, str]:
        """Return a name for each known tensor and module.

        What is in a model has the name that `named_parameters` gives it. If f uses several models,
        the model's own name comes first.
        """
        candidates = [*self.reachable_values, *zip(self.names, self.leaves)]
        names = {id(value): name for name, value in reversed(candidates)}  # the first name wins
        roots = self.engine.state.root_modules
        models = [root for root in roots if root.state_dict(keep_vars=True)]
        for number, model in enumerate(models):
            if len(models) == 1 or model is self.f:
                prefix = ""
            else:
                prefix = names.get(id(model), f"{type(model).__name__} {number}")
            members = itertools.chain(
                model.named_modules(prefix=prefix),
                model.named_buffers(prefix),
                model.named_parameters(prefix),
            )
            names |= {id(member): name for name, member in members}
        return names

    def _placement_like(self, leaf: Any) -> InputPlacement:
        """Return the placement that gives an input the device and the layout of this leaf."""
        if not isinstance(leaf, torch.Tensor):
            return InputPlacement(self.engine.device)
        layout = None if tensors.is_sparse(leaf) else tensors.layout_of(leaf)
        return InputPlacement(leaf.device, layout)


def _ids(values: Sequence[Any]) -> set[int]:
    return set(map(id, values))


def _same_shaped_sources(tensor: Any) -> list[Any]:
    """Return the autograd leaves that a tensor may be a copy or a cast of. A leaf gives itself."""
    if tensor.is_leaf:
        return [tensor]
    return [leaf for leaf in leaves_behind([tensor]) if leaf.shape == tensor.shape]


def _with_plain_dicts(result: Any) -> Any:
    """Replace each mapping in a result by a dict, since a model's own class would be one leaf."""

    def convert(part: Any) -> Any:
        if not isinstance(part, Mapping):
            return part
        return {key: _with_plain_dicts(value) for key, value in part.items()}

    parts, structure = trees.flatten_above(result, lambda part: isinstance(part, Mapping))
    return structure.unflatten(map(convert, parts))
