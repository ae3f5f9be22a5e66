"""A private network namespace, so that discovery broadcasts and fixed ports reach nothing else."""

import ctypes
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.requirements import require_program, skip_or_fail

_CLONE_NEWNET = 0x40000000


@contextmanager
def enter_private_network():
    """Move this thread into a new network namespace that has only loopback, and back afterwards.

    Sockets, threads and child processes made inside the block belong to it; older threads do not.
    """
    ip = require_program("ip")
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as original_namespace:
        # Re-entering the current namespace changes nothing, and proves that it can be restored.
        if libc.setns(original_namespace.fileno(), _CLONE_NEWNET) or libc.unshare(_CLONE_NEWNET):
            skip_or_fail("a network namespace: run the tests as root, or under `unshare -rn`")
        try:
            subprocess.run([ip, "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(original_namespace.fileno(), _CLONE_NEWNET) == 0, os.strerror(
                ctypes.get_errno()
            )
