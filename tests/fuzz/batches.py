"""Splits a fuzzer's seeds into test cases, so that pytest's workers can share them."""

import pytest


def batches(seeds, size):
    """Parametrize a test's `seeds` over ranges of `size` seeds. Only the first range is quick."""
    cases = []
    for start in range(0, len(seeds), size):
        marks = [] if start == 0 else [pytest.mark.slow]
        cases.append(pytest.param(seeds[start : start + size], marks=marks, id=str(seeds[start])))
    return pytest.mark.parametrize("seeds", cases)
