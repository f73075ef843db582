"""Attaching definitions to ops, which are declared before the ops that define them exist."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from unified_api.core import OPS, Tensor

Definition: TypeAlias = Callable[..., Tensor | Sequence[Tensor]]


def define(name: str, definition: Definition) -> None:
    """Make an op a composite. `definition(*inputs, **attrs)` only ever sees static shapes."""
    object.__setattr__(OPS[name], "definition", definition)
