"""System requirements of tests. A missing one skips the test with its reason, or fails it if `CI` is set."""

import ctypes
import os
import shutil
import subprocess

import pytest


def skip_or_fail(requirement):
    if os.environ.get("CI"):
        pytest.fail(f"CI lacks {requirement}")
    pytest.skip(f"needs {requirement}")


def require_program(name):
    """Return the path of the program `name`."""
    return shutil.which(name) or skip_or_fail(f"the program {name}")


def require_library(soname):
    try:
        ctypes.CDLL(soname)
    except OSError:
        skip_or_fail(f"the shared library {soname}")


def require_python(version):
    """Return the path of the real interpreter for `version`, even if its name is a pyenv shim."""
    command = [require_program(f"python{version}"), "-c", "import sys; print(sys.executable)"]
    environment = os.environ | {"PYENV_VERSION": f"{version}:system"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    return result.stdout.strip() or skip_or_fail(f"Python {version}")
