"""Tests that examples/ode.py recovers its constants, with the same gradient in every mode."""

import numpy as np
import pytest

import unified_api as ua
from examples import ode


@pytest.mark.slow
def test_the_constants_are_recovered(capsys):
    np.testing.assert_allclose(ode.main(["--noise", "0"]), ode.TRUTH, rtol=1e-3)
    assert "PASS" in capsys.readouterr().out


@pytest.mark.slow
def test_every_mode_gives_the_same_gradient():
    ua.testing.check_parity(ua.value_and_grad(ode.misfit), ode.GUESS, ode.measure(20, 0.05))


@pytest.mark.parametrize("arguments", ["--mode fast", "--steps 5", "--noise -1", "--noise nan"])
def test_bad_arguments(arguments, capsys):
    with pytest.raises(SystemExit):
        ode.main(arguments.split())
    assert arguments.split()[0] in capsys.readouterr().err.splitlines()[-1]
