"""Measures the accuracy and the cost of the gradient checker: `python -m benchmarks.checker`."""
