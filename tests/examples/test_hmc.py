"""Tests that examples/hmc.py finds the posterior, and takes the same steps in every mode."""

import numpy as np
import pytest
from scipy import stats

import unified_api as ua
from examples import hmc


def exact_means():
    """The rates integrate out, which leaves two dimensions for a grid."""
    alpha, beta = np.exp(np.mgrid[-6:3:300j, -12:4:300j])[..., None]
    counts = stats.nbinom.logpmf(hmc.FAILURES, alpha, beta / (beta + hmc.HOURS))
    prior = stats.expon.pdf(alpha) * stats.gamma.pdf(beta, 0.1) * alpha * beta
    weights = prior * np.exp(counts.sum(-1, keepdims=True))
    values = np.concatenate([alpha, beta, (hmc.FAILURES + alpha) / (hmc.HOURS + beta)], -1)
    return (values * weights).sum((0, 1)) / weights.sum()


@pytest.mark.slow
def test_the_chains_find_the_posterior(capsys):
    samples = np.asarray(hmc.main([]))
    errors = samples.mean(1).std(0, ddof=1) / np.sqrt(len(samples))
    assert np.all(abs(samples.mean((0, 1)) - exact_means()) < 4 * errors)
    assert np.all(errors < 0.02 * exact_means())
    assert ua.max(hmc.r_hat(ua.asarray(samples))) < 1.02
    assert "rate 10" in capsys.readouterr().out


@pytest.mark.slow
def test_every_mode_takes_the_same_step():
    def step(positions, generator):
        return ua.vmap(hmc.transition)(positions, step_size=0.02, generator=generator)

    ua.testing.check_parity(step, np.zeros((3, 12)), ua.random.Generator(0))


@pytest.mark.parametrize("arguments", ["--mode fast", "--chains 1", "--draws 0"])
def test_bad_arguments(arguments, capsys):
    with pytest.raises(SystemExit):
        hmc.main(arguments.split())
    assert arguments.split()[0] in capsys.readouterr().err.splitlines()[-1]
