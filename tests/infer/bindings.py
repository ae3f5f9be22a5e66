"""NVIDIA's TensorRT binding wheels, made importable without a GPU.

Stub libraries replace TensorRT itself, so classes, enums and signatures are real but nothing can run.
Requires gcc and binutils on x86-64.
"""

import re
import subprocess
import sys
from pathlib import Path

from tests.support.requirements import skip_or_fail

PYTHON = "3.11"  # the newest Python that TensorRT 8.6 has wheels for
WHEELS = {
    "8.6.1": "tensorrt-bindings==8.6.1",
    "10.3.0": "tensorrt-cu12-bindings==10.3.0",
    "11.4.0": "tensorrt-cu13-bindings==11.4.0.106",
}
CACHE = Path(__file__).parents[2] / ".cache" / "tensorrt" / PYTHON


def run_command(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def get_bindings_directory(version):
    """Return the directory of the wheel for `version`, downloading it (about 1 MB) on first use."""
    if not (CACHE / version).exists():
        try:
            install_bindings(version)
        except (OSError, subprocess.CalledProcessError) as error:
            skip_or_fail(f"{WHEELS[version]} ({error})")
    return CACHE / version


def install_bindings(version):
    staging_directory = CACHE / f"{version}.partial"
    pip = (sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:", "--upgrade")
    run_command(*pip, "--python-version", PYTHON, "--target", staging_directory, WHEELS[version])
    extension = staging_directory / "tensorrt_bindings" / "tensorrt.so"
    # Skip C and C++ runtime symbols (they have an @version suffix) and Python's (prefix Py).
    symbols = re.findall(r" U (?!_?Py)(\w+)$", run_command("nm", "-D", "-u", extension), re.MULTILINE)
    source = "".join(f"void *{symbol}(void) {{ return 0; }}\n" for symbol in symbols)
    for library in re.findall(r"\[(libnv[^]]+)]", run_command("readelf", "-d", extension)):
        run_command(
            "gcc", "-shared", "-fPIC", "-x", "c", "-o", staging_directory / library, "-", input=source
        )
    staging_directory.rename(CACHE / version)
