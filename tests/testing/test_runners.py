"""Tests the pytest plugin and the other ways to run a user's test in every mode."""

import os
import subprocess
import sys

import numpy as np
import pytest
from absl.testing import parameterized

import unified_api as ua

DOUBLE = ua.function(lambda x: 2 * x)


def check_inside(mode):
    """Check that the test runs inside this mode, and started with empty trace caches."""
    assert DOUBLE.trace_count == 0
    y = DOUBLE(np.ones(2))
    assert DOUBLE.trace_count == mode.traced
    assert (y.device == "cpu") == (mode.backend != "jax")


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
    info = tmp_path / "third-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: third\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[unified_api.backends]\nthird = third:Third\n")
    code = "import unified_api as ua\n"
    code += "for m in ua.modes(): print(float(m.run(ua.exp, ua.zeros(()))))"
    environment = {**os.environ, "UNIFIED_API_MODES": "third"}
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True
    )
    assert output.split() == ["exp", "1.0", "compiled", "1.0"]


MARKED_TESTS = """
import unittest
from unittest import mock
import pytest
import unified_api as ua

class Marks(unittest.TestCase):
    @pytest.mark.skip
    @ua.testing.all_modes
    def test_skipped(self, mode):
        assert False

    @unittest.skip("no")
    @ua.testing.all_modes
    def test_skipped_by_unittest(self, mode):
        assert False

    @unittest.expectedFailure
    @ua.testing.all_modes
    def test_fails(self, mode):
        assert False

class Methods(unittest.IsolatedAsyncioTestCase):
    @unittest.expectedFailure
    @mock.patch("os.getpid")
    @ua.testing.all_modes
    async def test_patched(self, _, mode):
        assert False

    @ua.testing.all_modes
    async def test_runs(self, mode):
        assert ua.run(lambda: ua.asarray(0)) == mode.traced

@ua.testing.all_modes
class Whole(unittest.IsolatedAsyncioTestCase):
    async def test_runs(self):
        function = ua.function(lambda: None)
        function()
        assert function.trace_count == 0
"""


def test_marks_and_async_tests(tmp_path):
    (tmp_path / "test_user.py").write_text(MARKED_TESTS)
    command = [sys.executable, "-m", "pytest", "-q", "--ua-modes=numpy"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "2 failed, 2 passed, 3 skipped, 3 xfailed" in output
    assert output.count("::test_runs_numpy_traced") == 2


def test_the_plugin_imports_nothing_for_another_project(tmp_path):
    test = "import sys\ndef test():\n    assert not {'numpy', 'unified_api'} & sys.modules.keys()"
    (tmp_path / "test_user.py").write_text(test)
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "UNIFIED_API_MODES": ""}
    command = [sys.executable, "-m", "pytest", "-p", "unified_api"]  # the entry point's name
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True)


def test_the_native_mode_is_left_out_on_windows(monkeypatch):
    monkeypatch.delenv("UNIFIED_API_MODES", raising=False)
    elsewhere = set(ua.modes())
    with monkeypatch.context() as patch:
        patch.setattr("sys.platform", "win32")
        assert elsewhere - set(ua.modes()) == {"native-traced"}
        with pytest.raises(ua.errors.BackendError, match="Windows"):
            ua.run(ua.negative, np.ones(1), mode="native-traced")
