"""Fit a hierarchical model by Hamiltonian Monte Carlo, with all chains in one `vmap`.

Ten pumps of a power plant each fail at their own rate. The rates share one distribution:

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
LEAPFROG_STEPS = 12  # in each proposal
WARM_UP = 200  # transitions that only tune the step size, before any draw is kept
TARGET_ACCEPTANCE = 0.85  # the share of proposals that the tuning aims to accept


def log_gamma_density(log_x, shape, rate):
    """Return the log density of `log(x)`, where x has a gamma distribution."""
    return shape * (ua.log(rate) + log_x) - rate * ua.exp(log_x) - ua.special.gammaln(shape)


def log_posterior(logs):
    """Return the log posterior density, up to a constant.

    `logs` holds the logarithms of the parameters in `NAMES`. The chains move among logarithms
    because those have no bounds.
    """
    log_alpha, log_beta, log_rates = logs[0], logs[1], logs[2:]
    prior = log_gamma_density(log_alpha, 1.0, 1.0) + log_gamma_density(log_beta, 0.1, 1.0)
    rate_priors = log_gamma_density(log_rates, ua.exp(log_alpha), ua.exp(log_beta))
    pumps = rate_priors + FAILURES * log_rates - ua.exp(log_rates) * HOURS
    return prior + ua.sum(pumps)


def transition(position, step_size, generator):
    """Return one chain's next position, and the probability of accepting the proposed move."""
    h = step_size * generator.uniform((), low=0.5, high=1.5)  # so that no path is periodic

    def leapfrog(state, _):
        x, momentum = state
        x = x + h / 2 * momentum
        momentum = momentum + h * ua.grad(log_posterior)(x)
        return (x + h / 2 * momentum, momentum), None

    def energy(x, momentum):
        return momentum @ momentum / 2 - log_posterior(x)

    momentum = generator.normal(position.shape)
    (proposal, end_momentum), _ = ua.scan(leapfrog, (position, momentum), length=LEAPFROG_STEPS)
    log_ratio = energy(position, momentum) - energy(proposal, end_momentum)
    # A path that has diverged gives NaN, and is rejected.
    acceptance = ua.where(ua.isnan(log_ratio), 0, ua.exp(ua.minimum(log_ratio, 0)))
    is_accepted = generator.uniform(()) < acceptance
    return ua.where(is_accepted, proposal, position), acceptance


def chain(start, generator, draws):
    """Tune one chain's step size, and then return its draws of the parameters.

    Under `vmap`, each chain gets its own random numbers and its own step size.
    """

    def tune(state, weight):
        position, step_size = state
        position, acceptance = transition(position, step_size, generator)
        step_size = step_size * ua.exp(weight * (acceptance - TARGET_ACCEPTANCE))
        return (position, step_size), None

    def draw(position, _):
        position, _ = transition(position, step_size, generator)
        return position, ua.exp(position)

    first_step_size = 0.05
    weights = 1 / np.sqrt(1 + np.arange(WARM_UP))  # they shrink, so that the step size converges
    (position, step_size), _ = ua.scan(tune, (start, first_step_size), weights)
    _, samples = ua.scan(draw, position, length=draws)
    return samples


@ua.function
def sample(generator, chains, draws):
    """Run all the chains at once, and return samples of shape (chains, draws, parameters)."""
    starts = generator.normal((chains, len(NAMES)))
    return ua.vmap(chain)(starts, generator=generator, draws=draws)


def r_hat(samples):
    """Return Gelman and Rubin's R-hat for each parameter, which is near 1 if the chains agree."""
    within_chains = samples.var(axis=1).mean(axis=0)
    between_chains = samples.mean(axis=1).var(axis=0, ddof=1)
    return ua.sqrt(1 + between_chains / within_chains)


def main(arguments=None):
    """Print a summary of the posterior, and return the samples."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--mode", choices=ua.modes(), default="jax-traced")
    parser.add_argument("--chains", type=int, default=32)
    parser.add_argument("--draws", type=int, default=1000, help="how many to draw in each chain")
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
