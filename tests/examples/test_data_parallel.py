"""Tests that the two processes of examples/data_parallel.py get a single process's gradients."""

import pytest

import unified_api as ua
from examples import data_parallel as example


@pytest.mark.slow
@pytest.mark.skipif(not example.stays_on_loopback(), reason="the host's name is not on loopback")
def test_two_processes_get_the_single_process_gradients(tmp_path):
    example.main(["--steps", "3", "--output", str(tmp_path / "last")])
    params = example.initial_params()
    for _ in range(3):
        params, _, gradients = ua.run(example.step, params, *example.dataset(), mode="numpy-eager")
    expected = {"params": params, "gradients": gradients}
    ua.testing.assert_close(ua.load_state(tmp_path / "last", like=expected), expected)
