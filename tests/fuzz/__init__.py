"""Fuzzers, which write seeded random programs and compare their results. README.md lists them."""
