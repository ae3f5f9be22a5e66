import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.infer.bindings import PYTHON, WHEELS, get_bindings_directory
from tests.infer.support import FAKES
from tests.support.requirements import require_python


@pytest.mark.parametrize("version", WHEELS)
def test_fake_tensorrt_api_matches_real_wheel(version):
    wheel = get_bindings_directory(version)
    environment = {"PYTHONPATH": f"{FAKES}:{wheel}", "LD_LIBRARY_PATH": str(wheel), "FAKE_TENSORRT": version}
    script = Path(__file__).with_name("compare_bindings.py")
    mismatches = json.loads(
        subprocess.check_output([require_python(PYTHON), script], env=os.environ | environment)
    )
    assert {
        "trt.Builder.__init__",
        "trt.BuilderFlag.TF32",
        "trt.IExecutionContext.nvtx_verbosity",
    } < mismatches.keys()
    assert {name: mismatch for name, mismatch in mismatches.items() if mismatch} == {}
