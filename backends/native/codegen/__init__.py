"""Code generation: from the description of a routine to LLVM IR, and then to machine code.

`jit` compiles routines, and `dispatch` finds the `emit_*` module that writes each. They all write
through the `builder`. Only numbers, and names that are made here, enter the text of the IR, so a
graph from an untrusted file cannot inject code.
"""
