"""Runs the tests in inside/, which need Ray, in a network namespace of their own."""

import importlib.util
import subprocess
import sys

import pytest

from tests.scaling import isolation


@pytest.mark.slow
@pytest.mark.timeout(900)  # A whole suite, beside the other tests.
def test_on_a_real_cluster(tmp_path):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("Ray is not installed")
    if obstacle := isolation.obstacle():
        pytest.skip(obstacle)
    command = [sys.executable, "-m", "pytest", "tests/scaling/inside", "-v", "-pno:cacheprovider"]
    ran = isolation.run(*command, f"--basetemp={tmp_path}", stdout=subprocess.PIPE, text=True)
    assert ran.returncode == 0, ran.stdout
