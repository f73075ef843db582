"""The test by which a pass skips the programs that have none of its dtypes."""

from unified_api.core import DType, Program


def uses_dtypes(program: Program, wanted: frozenset[DType]) -> bool:
    """Return whether a program, or a program nested in it, has a value of a wanted dtype."""

    def search() -> bool:
        if any(spec.dtype in wanted for spec in set(program.specs)):
            return True
        holders = [node for node in program.nodes if node.op.multiple]
        return any(uses_dtypes(nested, wanted) for node in holders for nested in node.programs)

    return program.derive((uses_dtypes, wanted), search)
