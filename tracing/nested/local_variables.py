"""The base of the context layers that keep some code from touching the variables around it."""

from unified_api.core import Cell, Layer, Tensor


class LocalVariablesLayer(Layer):
    """A context layer that knows which variables were created under it.

    A subclass restricts what code may do with the variables that existed before. Variables that the
    code creates for itself are no part of that outer state, so the subclass leaves them alone.

    Attributes:
        local_variables: The variables that were created under this context layer.
    """

    def __init__(self) -> None:
        self.local_variables: set[Cell] = set()

    def declare(self, variable: Cell, value: Tensor) -> None:
        self.local_variables.add(variable)
        self.parent.declare(variable, value)
