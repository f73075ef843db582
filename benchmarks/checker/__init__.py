"""How well, and at what cost, the gradient checker does. Run `python -m benchmarks.checker`."""
