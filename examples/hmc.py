"""Fit a hierarchical model by Hamiltonian Monte Carlo, with all chains in one `vmap`.

Ten pumps of a power plant each fail at a rate of their own, and the rates have much in common:

    failures ~ Poisson(rate * hours),  rate ~ Gamma(alpha, beta)
    alpha ~ Exponential(1),            beta ~ Gamma(0.1, 1)

The data are from Gaver and O'Muircheartaigh (Technometrics, 1987), and the priors from George,
Makov and Smith (Scandinavian Journal of Statistics, 1993).
"""

import argparse

import numpy as np

import unified_api as ua

FAILURES = np.array([5, 1, 5, 14, 3, 19, 1, 1, 4, 22])
HOURS = np.array([94.3, 15.7, 62.9, 126, 5.24, 31.4, 1.05, 1.05, 2.1, 10.5])  # in thousands
NAMES = "alpha", "beta", *(f"rate {i + 1}" for i in range(len(HOURS)))
LEAPS, ACCEPTANCE, WARM_UP = 12, 0.85, 200


def log_gamma_density(log_x, shape, rate):
    """The density of `log(x)`, if x has a gamma distribution."""
    return shape * (ua.log(rate) + log_x) - rate * ua.exp(log_x) - ua.special.gammaln(shape)


def log_posterior(logs):
    """Up to a constant. A chain moves among the logarithms, which have no bounds."""
    alpha, beta, rates = ua.exp(logs[0]), ua.exp(logs[1]), ua.exp(logs[2:])
    prior = log_gamma_density(logs[0], 1.0, 1.0) + log_gamma_density(logs[1], 0.1, 1.0)
    pumps = log_gamma_density(logs[2:], alpha, beta) + FAILURES * logs[2:] - rates * HOURS
    return prior + ua.sum(pumps)


def transition(position, step_size, generator):
    """The next position of one chain, and the chance that it had of moving."""
    h = step_size * generator.uniform((), low=0.5, high=1.5)  # so that no path is periodic

    def leap(state, _):
        x, momentum = state
        x = x + h / 2 * momentum
        momentum = momentum + h * ua.grad(log_posterior)(x)
        return (x + h / 2 * momentum, momentum), None

    def energy(x, momentum):
        return momentum @ momentum / 2 - log_posterior(x)

    start = position, generator.normal(position.shape)
    end, _ = ua.scan(leap, start, length=LEAPS)
    gain = energy(*start) - energy(*end)
    chance = ua.where(ua.isnan(gain), 0, ua.exp(ua.minimum(gain, 0)))
    return ua.where(generator.uniform(()) < chance, end[0], position), chance


def chain(start, generator, draws):
    """Written for one chain. Under `vmap`, each has its own random numbers and step size."""

    def tune(state, weight):
        position, step_size = state
        position, chance = transition(position, step_size, generator)
        return (position, step_size * ua.exp(weight * (chance - ACCEPTANCE))), None

    def draw(position, _):
        position, _ = transition(position, step_size, generator)
        return position, ua.exp(position)

    (position, step_size), _ = ua.scan(tune, (start, 0.05), 1 / np.sqrt(1 + np.arange(WARM_UP)))
    return ua.scan(draw, position, length=draws)[1]


@ua.function
def sample(generator, chains, draws):
    starts = generator.normal((chains, len(NAMES)))
    return ua.vmap(chain)(starts, generator=generator, draws=draws)


def r_hat(samples):
    """Gelman and Rubin's ratio of the spread of all chains to that of one. Near 1, they agree."""
    within, between = samples.var(1).mean(0), samples.mean(1).var(0, ddof=1)
    return ua.sqrt(1 + between / within)


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--mode", choices=ua.modes(), default="jax-traced")
    parser.add_argument("--chains", type=int, default=32)
    parser.add_argument("--draws", type=int, default=1000, help="from each chain")
    options = parser.parse_args(arguments)
    if min(options.chains, options.draws) < 2:
        parser.error("--chains and --draws must be at least 2")

    with ua.Mode(options.mode):
        samples = sample(ua.random.Generator(0), options.chains, options.draws)
    print(f"{'':8}{'mean':>8}{'std':>8}{'R-hat':>8}")
    for name, *values in zip(NAMES, samples.mean((0, 1)), samples.std((0, 1)), r_hat(samples)):
        print(f"{name:8}" + "".join(f"{value:8.3f}" for value in values))
    return samples


if __name__ == "__main__":
    main()
