import socket
import uuid

import pytest

from rtfuse.outputs.systemd import SystemdNotifier


@pytest.fixture(params=["file", "abstract"])
def receive_messages(request, monkeypatch, tmp_path):
    """A function that returns the messages received since its last call."""
    monkeypatch.chdir(tmp_path)
    name = "notify" if request.param == "file" else f"@rtfuse-test-{uuid.uuid4()}"
    monkeypatch.setenv("NOTIFY_SOCKET", name)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd_socket:
        systemd_socket.bind(name.replace("@", "\0"))
        systemd_socket.setblocking(False)

        def drain_socket():
            try:
                return [systemd_socket.recv(1 << 16).decode(), *drain_socket()]
            except BlockingIOError:
                return []

        yield drain_socket


def test_notifier_sends_ready_rate_limited_watchdog_and_stopping(receive_messages):
    times_s = iter([10.0, 10.1, 10.6])
    with SystemdNotifier(clock=lambda: next(times_s)) as notifier:
        assert receive_messages() == ["READY=1"]
        for status in ("first", "too soon", "third"):
            notifier.notify_watchdog(status)
    assert receive_messages() == ["WATCHDOG=1\nSTATUS=first", "WATCHDOG=1\nSTATUS=third", "STOPPING=1"]


def test_status_is_sanitized_and_fits_one_datagram(receive_messages):
    SystemdNotifier().notify_watchdog("camera\nMAINPID=1\0" + "📷" * 5000)
    (message,) = receive_messages()
    assert message.splitlines()[1].startswith("STATUS=camera MAINPID=1 📷")
    assert message.count("\n") == 1
    assert len(message.encode()) < 4096


def test_notifier_recovers_after_failed_send(receive_messages, tmp_path):
    times_s = iter([1.0, 2.0])
    notifier = SystemdNotifier(clock=lambda: next(times_s))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(notifier, "_address", str(tmp_path / "absent"))
        notifier.notify_watchdog("lost")
    notifier.notify_watchdog("delivered")
    assert receive_messages() == ["WATCHDOG=1\nSTATUS=delivered"]
