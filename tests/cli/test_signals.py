import subprocess
import sys

INTERRUPTED_COMPILER = """
import signal, time
import numba
from numba.core.codegen import JITCodeLibrary
from rtfuse.cli._signals import install_interrupt_handlers

hook = JITCodeLibrary._object_compiled_hook

def interrupted_hook(module, code):
    signal.raise_signal(signal.SIGTERM)
    hook(module, code)

JITCodeLibrary._object_compiled_hook = interrupted_hook
install_interrupt_handlers()
try:
    numba.njit(lambda: 1)()
    time.sleep(30)
except KeyboardInterrupt:
    signal.setitimer(signal.ITIMER_REAL, 0)
    print("unwound")
"""


def test_signal_in_a_compiler_callback_is_not_lost():
    command = [sys.executable, "-c", INTERRUPTED_COMPILER]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("unwound\n", "")
