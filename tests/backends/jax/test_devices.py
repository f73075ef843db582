"""Tests the JAX backend on chosen devices and on meshes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import unified_api as ua


@pytest.mark.slow
def test_on_four_devices():
    # JAX fixes the number of devices when it starts.
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("four_devices.py")]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("device", ["cpu:99", "cpu:-1", "abacus", 0])
def test_an_unknown_device(device):
    with pytest.raises(ua.errors.BackendError, match=r"no device .* one of \["):
        ua.ImmediateContext("jax", device=device)
