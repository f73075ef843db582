"""A program as a function that JAX can trace, including its errors, effects and control flow.

XLA cannot raise. So a status, the first failed node and a detail, is threaded through everything
that can fail or has an effect, and the caller raises once the program has run. Passing it to each
callback also keeps effects in order, and stops them after a failure.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, final

import jax.numpy as jnp
import numpy as np
from jax import lax

from unified_api.backends.jax.callbacks import call_host
from unified_api.backends.jax.kernels import select
from unified_api.core.op import Attrs
from unified_api.core.program import Node, Program
from unified_api.core.source import blame
from unified_api.core.tensor import Array
from unified_api.tracing.nested.custom_op import check_results

# Two int64s: 0 or one more than the index of the failed node, and a detail. `None` in a program
# that cannot fail, which then never has to be waited for.
Status: TypeAlias = Array | None
Step: TypeAlias = tuple[Sequence[Array], Status]


def has_native_kernel(attrs: Attrs) -> bool:
    """Whether these are the attributes of a custom op's forward, with a kernel in `jax.numpy`."""
    return "wanted" not in attrs and getattr(attrs.get("op"), "jax", None) is not None


@final
class Lowering:
    """Evaluates one program under a JAX trace, and remembers which of its nodes can fail."""

    def __init__(self) -> None:
        self._fallible: list[Node] = []
        self._exceptions: dict[int, BaseException] = {}
        self._tickets = itertools.count(1)

    def run(self, program: Program, values: Mapping[int, Array]) -> tuple[Array, ...]:
        """The outputs, followed by the status if the program is observable."""
        status = jnp.zeros(2, jnp.int64) if program.observable else None
        outputs, status = self._evaluate(program, values, status)
        return (*outputs, status) if program.observable else tuple(outputs)

    def raise_failure(self, status: Array) -> None:
        """Wait for the program, and raise what its first failed node would have."""
        failed, detail = np.asarray(status).tolist()
        if failed:
            op, _, attrs, _, location = self._fallible[failed - 1]
            error = op.error(detail, **attrs) if op.error else self._exceptions.pop(detail)
            blame(error, location)
            raise error

    def _evaluate(self, program: Program, given: Mapping[int, Array], status: Status) -> Step:
        values = {v: jnp.asarray(x) for v, x in program.constants.items() if v not in given}
        values.update(given)
        for node in program.nodes:
            inputs = [values[value] for value in node.inputs]
            if node.op.multiple:
                outputs, status = self._apply(program, node, inputs, status)
                values.update(zip(node.outputs, outputs))
            else:
                values[node.outputs[0]] = select(node.op, node.attrs)(*inputs)
        return [values[value] for value in program.outputs], status

    def _apply(self, program: Program, node: Node, inputs: list[Array], status: Status) -> Step:
        op, attrs = node.op, node.attrs
        specs = [program.specs[value] for value in node.outputs]
        if node.programs:
            control: Callable[..., Step] = getattr(self, f"_{op.name}")
            if node.observable:
                return control(inputs, status, **attrs)
            return control(inputs, None, **attrs)[0], status
        if op.host and has_native_kernel(attrs):
            results = attrs["op"].jax(*inputs, **attrs["options"].fill())
            results = [
                jnp.asarray(y) for y in (results if isinstance(results, tuple) else [results])
            ]
            check_results(attrs["op"], "`jax` kernel", results, specs)
            return results, status
        if op.host is None and op.error is None:
            return select(op, attrs)(*inputs), status
        assert status is not None
        if op.host:
            outputs, detail = call_host(node, inputs, specs, status[0] != 0, self._keep)
            failed = detail != 0
        else:
            outputs, (failed, detail) = [], select(op, attrs)(*inputs)
        self._fallible.append(node)
        failure = jnp.stack([jnp.int64(len(self._fallible)), jnp.int64(detail)])
        return outputs, jnp.where((status[0] == 0) & failed, failure, status)

    def _keep(self, exception: BaseException) -> int:
        """Hold an exception from a callback, and give the ticket to claim it with."""
        ticket = next(self._tickets)
        self._exceptions[ticket] = exception
        return ticket

    def _call(self, program: Program, inputs: Sequence[Array], status: Status) -> Step:
        return self._evaluate(program, dict(zip(program.inputs, inputs)), status)

    def _cond(
        self, inputs: list[Array], status: Status, if_true: Program, if_false: Program
    ) -> Step:
        step: Step = lax.cond(
            inputs[0],
            lambda: self._call(if_true, inputs[1:], status),
            lambda: self._call(if_false, inputs[1:], status),
        )
        return step

    def _while_loop(
        self,
        inputs: list[Array],
        status: Status,
        body: Program,
        carries: int,
        max_steps: int | None,
    ) -> Step:
        def going(state: Any) -> Array:
            carry, status, count = state
            going = carry[0] if status is None else carry[0] & (status[0] == 0)
            return going if max_steps is None else going & (count < max_steps)

        def step(state: Any) -> Any:
            carry, status, count = state
            return *self._call(body, [*carry, *inputs[carries:]], status), count + 1

        carry, status, _ = lax.while_loop(going, step, (inputs[:carries], status, 0))
        return carry, status

    def _scan(
        self,
        inputs: list[Array],
        status: Status,
        body: Program,
        carries: int,
        scanned: int,
        length: int,
        reverse: bool,
    ) -> Step:
        end = carries + scanned

        def step(state: Step, x: list[Array]) -> tuple[Step, Sequence[Array]]:
            outputs, status = self._call(body, [*state[0], *x, *inputs[end:]], state[1])
            return (outputs[:carries], status), outputs[carries:]

        first: Step = (inputs[:carries], status)
        (carry, status), ys = lax.scan(step, first, inputs[carries:end], length, reverse)
        return [*carry, *ys], status
