"""Fit an ODE to measurements, with gradients through its solver and through SciPy.

A marble rolls in a rippled dish whose height is -J0(x), a Bessel function. With friction,

    x'' = -stiffness * J1(x) - damping * x'

Both constants, and the speed at which the marble set off, are recovered from noisy positions.
"""

import argparse
import math

import numpy as np
from scipy import integrate, optimize, special

import unified_api as ua

NAMES = "stiffness", "damping", "speed"
TRUTH = np.array([4.0, 0.3, 2.5])
GUESS = np.array([3.0, 0.6, 1.5])
DURATION = 10.0

# SciPy's function becomes a differentiable op. `special.jvp(1, x)` is SciPy's derivative of J1.
bessel_j1 = ua.custom_op(special.j1, vjp=lambda g, x: (g * special.jvp(1, x),))


def velocity(state, stiffness, damping):
    """Return the time derivative of the state, which is the position and the speed."""
    x, v = state
    return ua.stack([v, -stiffness * bessel_j1(x) - damping * v])


def runge_kutta(f, y, h):
    """Advance y' = f(y) by one fourth-order Runge-Kutta step of size `h`."""
    k1 = f(y)
    k2 = f(y + h / 2 * k1)
    k3 = f(y + h / 2 * k2)
    k4 = f(y + h * k3)
    return y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def positions(params, steps):
    """Return where the marble is after each step."""
    stiffness, damping, speed = params

    def step(state, _):
        state = runge_kutta(lambda y: velocity(y, stiffness, damping), state, DURATION / steps)
        return state, state[0]

    # `scan` traces the step once, however many steps there are.
    _, path = ua.scan(step, ua.stack([0.0, speed]), length=steps)
    return path


def misfit(params, measured):
    """Return the mean squared difference between the model's positions and the measured ones."""
    return ua.mean((positions(params, len(measured)) - measured) ** 2)


def measure(count, noise):
    """Return noisy positions from SciPy's own solver, which shares no code with the model."""
    stiffness, damping, speed = TRUTH
    solution = integrate.solve_ivp(
        lambda t, y: [y[1], -stiffness * special.j1(y[0]) - damping * y[1]],
        (0, DURATION),
        [0, speed],
        t_eval=np.linspace(0, DURATION, count + 1)[1:],
        rtol=1e-10,
        atol=1e-12,
    )
    return np.random.default_rng(0).normal(solution.y[0], noise)


def fit(measured):
    """Minimize the misfit with SciPy, which takes our function of value and gradient as it is."""
    objective = ua.function(ua.value_and_grad(misfit))
    bounds = [(0, 10), (0, 2), (0, 5)]
    return optimize.minimize(
        objective, GUESS, args=(measured,), method="L-BFGS-B", jac=True, bounds=bounds
    )


def main(arguments=None):
    """Check the gradient, fit the parameters, and return them."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--mode", choices=ua.modes(), default="numpy-traced")
    parser.add_argument("--steps", type=int, default=100, help="the number of measurements")
    parser.add_argument("--noise", type=float, default=0.05, help="the noise's standard deviation")
    options = parser.parse_args(arguments)
    if options.steps < 20:
        parser.error("--steps must be at least 20, for the solver to follow the marble")
    if not 0 <= options.noise < math.inf:
        parser.error("--noise must be finite and at least 0")
    measured = measure(options.steps, options.noise)

    with ua.Mode(options.mode):
        print(ua.check_gradients(misfit, GUESS, measured, argnums=0))
        result = fit(measured)
    if not result.success:
        raise SystemExit(f"The fit did not converge: {result.message}")
    print(f"\n{'':10}{'guess':>8}{'fitted':>8}{'true':>8}")
    for name, *values in zip(NAMES, GUESS, result.x, TRUTH):
        print(f"{name:10}" + "".join(f"{value:8.4f}" for value in values))
    print(f"\n{result.nfev} evaluations; the residuals have a size of {result.fun**0.5:.2g}.")
    return result.x


if __name__ == "__main__":
    main()
