"""The backends, which run ops and compile programs. Each is loaded on first use, by entry point.

`numpy/`, `jax/` and `torch/` run on those libraries, and `native/` compiles to machine code.
`auto.py` starts on NumPy and moves to native code. `shared/` holds what several backends use.
"""
