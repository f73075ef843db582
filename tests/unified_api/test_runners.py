import os
import subprocess
import sys

import numpy as np
import pytest
from absl.testing import parameterized

import unified_api as ua

DOUBLE = ua.function(lambda x: 2 * x)


def check_inside(mode):
    assert DOUBLE.trace_count == 0
    y = DOUBLE(np.ones(2))
    assert DOUBLE.trace_count == mode.traced
    assert (y.device == "cpu") == (mode.backend == "numpy")


def test_fixture(ua_mode):
    check_inside(ua_mode)


class TestMethods(parameterized.TestCase):
    @ua.testing.all_modes
    def test_alone(self, mode):
        check_inside(mode)

    @parameterized.parameters(1, 2)
    @ua.testing.all_modes
    def test_stacked(self, n, mode):
        self.assertIn(n, (1, 2))
        check_inside(mode)


@ua.testing.all_modes
class TestClass(parameterized.TestCase):
    def setUp(self):
        self.backend = self.mode.backend

    @parameterized.named_parameters(("one", 1), ("two", 2))
    def test_each(self, n):
        self.assertEqual(self.backend, self.mode.backend)
        check_inside(self.mode)


USER_TESTS = """
import unittest
import unified_api as ua

def test_forgets_to_trace(ua_mode):
    ua.exp(1.0)

class Methods(unittest.TestCase):
    @ua.testing.all_modes
    def test_forgets_to_trace(self, mode):
        ua.exp(1.0)

@ua.testing.all_modes
class Whole(unittest.TestCase):
    def test_forgets_to_trace(self):
        ua.exp(1.0)
"""


def test_a_traced_test_must_trace(tmp_path):
    (tmp_path / "test_user.py").write_text(USER_TESTS)
    command = [sys.executable, "-m", "pytest", "-q", "--ua-modes=numpy"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "3 failed, 3 passed" in output and "mode.run(model" in output


def test_selecting_modes(monkeypatch):
    monkeypatch.setenv("UNIFIED_API_MODES", "jax-traced, eager")
    assert ua.modes() == ("numpy-eager", "jax-eager", "jax-traced")
    monkeypatch.setenv("UNIFIED_API_MODES", "jaxx")
    with pytest.raises(ValueError, match="jaxx"):
        ua.modes()


THIRD_BACKEND = """
import unified_api as ua

class Third(ua.Backend):
    def __init__(self):
        self.numpy = ua.ImmediateContext("numpy").backend
        self.array_types = self.numpy.array_types

    def kernel(self, op, specs, attrs):
        print(op.name)
        return self.numpy.kernel(op, specs, attrs)

    def compile(self, program):
        print("compiled")
        return self.numpy.compile(program)
"""


def test_a_package_can_add_a_backend(tmp_path):
    (tmp_path / "third.py").write_text(THIRD_BACKEND)
    (info := tmp_path / "third-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: third\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[unified_api.backends]\nthird = third:Third\n")
    code = "import unified_api as ua\n"
    code += "for m in ua.modes(): print(float(m.run(ua.exp, ua.zeros(()))))"
    environment = {**os.environ, "UNIFIED_API_MODES": "third"}
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True
    )
    assert output.split() == ["exp", "1.0", "compiled", "1.0"]
