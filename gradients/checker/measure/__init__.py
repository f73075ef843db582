"""Measures the derivatives of f by finite differences, with error bars.

Nothing in this folder sees the gradient under test, so a measurement cannot be biased towards it.

What is moved and what is watched:
    leaves          an input array as a vector of the real numbers that are free to move
    directions      the directions along which derivatives are taken
    perturbations   random points very near the inputs
    probes          special inputs, such as zeros and ties, at which to check as well
    outputs         the outputs as a short vector of real numbers
    local_function  f near one point: how its outputs change for a step along a direction

From differences to derivatives:
    steps           evaluates f at a geometric sequence of step sizes
    richardson      extrapolates the differences, and picks the best step size
    noise           estimates the rounding noise of f, and tells it from real jumps
    derivatives     the two entry points: a quick estimate, and a sweep over all step sizes
"""
