"""`Op`: one primitive, which means the same thing in every context."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias, final

from unified_api.core.context import current
from unified_api.core.spec import TensorSpec
from unified_api.core.tensor import Tensor
from unified_api.errors import ArgumentError, Error

Attrs: TypeAlias = Mapping[str, Any]

OPS: dict[str, "Op"] = {}


@final
@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Op:
    """A name and a rule, `infer(*specs, **attrs)`, for the specs of its outputs.

    Kernels, gradient rules and saved graphs find an op by its name. Its attributes are hashable,
    and canonical: the public function has dealt with promotion, scalars and negative axes.
    """

    name: str
    infer: Callable[..., Any]
    _: KW_ONLY
    multiple: bool = False
    """`infer` and the kernel return a tuple, of any length."""
    elementwise: bool = False
    """Each output element depends on just the matching elements of the broadcast inputs."""
    transparent: bool = False
    """The outputs are the first inputs. The op matters to gradients only, and has no kernel."""
    effect: bool = False
    """It acts on the world, so it runs exactly once per call, in order."""
    host: Callable[..., Any] | None = None
    """NumPy code that is its kernel on every backend. It may raise, and returns a tuple."""
    error: Callable[..., Exception] | None = None
    """Makes the op a check, with no outputs. Its kernel returns a flag and an integer, and
    `error(integer, **attrs)` is raised if the flag is set."""
    rebuild: Callable[..., Sequence[Tensor]] | None = None
    """Called for a replayed node in place of `execute`, as the shapes may be better known now."""

    def __post_init__(self) -> None:
        if OPS.setdefault(self.name, self) is not self:
            raise ArgumentError(f"there is already an op named {self.name!r}")

    def __call__(self, *inputs: Tensor, **attrs: Any) -> Tensor:
        """Run an op with one output in the current context."""
        return current().execute(self, inputs, attrs)[0]

    def apply(self, *inputs: Tensor, **attrs: Any) -> tuple[Tensor, ...]:
        """Run an op with any number of outputs in the current context."""
        return current().execute(self, inputs, attrs)

    def output_specs(self, specs: Sequence[TensorSpec], attrs: Attrs) -> tuple[TensorSpec, ...]:
        """The result of `infer` as a tuple, with the op's name put before any error."""
        try:
            inferred = self.infer(*specs, **attrs)
        except Error as error:
            error.args = (f"{self.name}: {error}",)
            raise
        return tuple(inferred) if self.multiple else (inferred,)

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self.name,)

    def __repr__(self) -> str:
        return f"Op({self.name!r})"


def _find(name: str) -> Op:
    return OPS[name]
