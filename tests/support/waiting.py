import socket
import threading
import time
from contextlib import contextmanager


def wait_until(condition, timeout_s=30):
    """Poll until `condition` returns something true, and return that."""
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, f"still waiting after {timeout_s} s"
        time.sleep(0.02)
    return result


@contextmanager
def call_on_timeout(callback, timeout_s=30):
    """Call `callback` from another thread if the block lasts `timeout_s`, to interrupt a blocking wait."""
    timer = threading.Timer(timeout_s, callback)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
