"""Publishing to a real MediaMTX, in a private network namespace."""

import signal
import subprocess
import time

import av
import pytest

from rtfuse.errors import InputError
from rtfuse.outputs.publish.publisher import can_verify_rtmps
from tests.support.netns import enter_private_network
from tests.support.outputs import open_live_rig, read_image_number
from tests.support.requirements import require_program
from tests.support.rtsp import RtspClient, get_mediamtx_path, run_mediamtx
from tests.support.waiting import wait_until

PASSWORD = "sesame+$&=open"
USERS = [
    {"user": "box", "pass": PASSWORD, "permissions": [{"action": "publish"}]},
    {"user": "any", "permissions": [{"action": "read"}, {"action": "api"}]},
]
URLS = {
    "rtsp": "rtsp://box:{password}@127.0.0.1:8554/rtsp",
    "rtmp": "rtmp://127.0.0.1/rtmp?user=box&pass={password}",
    "srt": "srt://127.0.0.1:8890?streamid=publish:srt:box:{password}&latency=50000",
}
FREQUENT_KEYFRAMES = {"keyframe_s": 0.3}


@pytest.fixture(autouse=True)
def _use_private_network(monkeypatch):
    monkeypatch.setenv("FLEET_PASSWORD", PASSWORD)
    with enter_private_network():
        yield


def make_targets(*urls, **options):
    return [{"url": url, "password_env": "FLEET_PASSWORD", **options} for url in urls]


def read_next_frame(name):
    """Return the number and width of the next frame that a client of MediaMTX receives."""
    wait_until(lambda: get_mediamtx_path(name))
    options = {"rtsp_transport": "tcp", "fpsprobesize": "0"}
    with av.open(f"rtsp://127.0.0.1:8554/{name}", options=options, timeout=30) as container:
        frame = next(container.decode(video=0))
        return read_image_number(frame.to_ndarray(format="gray")), frame.width


def test_each_protocol_publishes_and_reconnects_after_server_restart(tmp_path):
    with open_live_rig(noise=30, publish=make_targets(*URLS.values()), encoder=FREQUENT_KEYFRAMES) as rig:
        for _ in range(2):
            wait_until(lambda: len(rig.health.alarms) == 3)
            assert "sesame" not in repr(rig.health.alarms) + repr(rig.outputs.get_status())
            start_number = rig.latest_number
            with run_mediamtx(tmp_path, authInternalUsers=USERS):
                assert all(read_next_frame(name)[0] > start_number for name in URLS)
                wait_until(lambda: not rig.health.alarms)
                assert all(target["connected"] for target in rig.outputs.get_status()["publish"])


def test_frame_size_change_reannounces_stream(tmp_path):
    with (
        run_mediamtx(tmp_path, authInternalUsers=USERS),
        open_live_rig(publish=make_targets(URLS["rtmp"]), encoder=FREQUENT_KEYFRAMES) as rig,
    ):
        first_source_id = wait_until(lambda: get_mediamtx_path("rtmp"))["source"]["id"]
        rig.size = (320, 240)
        wait_until(lambda: (path := get_mediamtx_path("rtmp")) and path["source"]["id"] != first_source_id)
        assert read_next_frame("rtmp")[1] == 320


def test_unresponsive_server_does_not_stall_rig_and_resumes_live(tmp_path):
    with (
        run_mediamtx(tmp_path, authInternalUsers=USERS) as server,
        open_live_rig(
            (640, 480), 150, publish=make_targets(URLS["rtsp"]), encoder=FREQUENT_KEYFRAMES, rtsp={"port": 0}
        ) as rig,
        RtspClient(rig.outputs.urls[0]) as client,
    ):
        read_next_frame("rtsp")
        server.send_signal(signal.SIGSTOP)
        client.play()
        deadline_s = time.monotonic() + 120
        while not rig.health.alarms and time.monotonic() < deadline_s:
            client.read_packet()
        assert "does not respond" in rig.health.alarms["publish.1"]
        resume_number = rig.latest_number
        server.send_signal(signal.SIGCONT)
        wait_until(lambda: not rig.health.alarms)
        assert read_next_frame("rtsp")[0] > resume_number
        server.send_signal(signal.SIGSTOP)
        sender = rig.outputs["publish"].publishers[0]._sender.process
    assert sender.wait(30) is not None


@pytest.mark.parametrize(
    "url",
    ["rtsps://box:{password}@%s:8322/%s", "rtmps://%s:1936/%s?user=box&pass={password}"],
    ids=["rtsps", "rtmps"],
)
def test_tls_publishes_only_to_trusted_server(tmp_path, url):
    if url.startswith("rtmps") and not can_verify_rtmps():
        pytest.skip("this PyAV cannot verify rtmps certificates")
    openssl_arguments = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout server.key -out server.crt"
    )
    subject_arguments = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"]
    subprocess.run(
        [require_program("openssl"), *openssl_arguments.split(), *subject_arguments], cwd=tmp_path, check=True
    )
    publish = [
        *make_targets(url % ("localhost", "unknown")),
        *make_targets(
            url % ("127.0.0.1", "misnamed"), url % ("localhost", "trusted"), ca_file=tmp_path / "server.crt"
        ),
    ]
    with (
        run_mediamtx(tmp_path, authInternalUsers=USERS, rtspEncryption="optional", rtmpEncryption="optional"),
        open_live_rig(publish=publish, encoder=FREQUENT_KEYFRAMES) as rig,
    ):
        wait_until(
            lambda: get_mediamtx_path("trusted") and set(rig.health.alarms) == {"publish.1", "publish.2"}
        )
        assert not get_mediamtx_path("unknown") and not get_mediamtx_path("misnamed")


def test_rtmps_is_rejected_if_pyav_cannot_verify_certificates(monkeypatch):
    monkeypatch.setattr(av, "__version__", "17.1.0")
    with (
        pytest.raises(InputError, match="publish by rtsps"),
        open_live_rig(publish={"url": "rtmps://localhost/a"}),
    ):
        pass


def test_wrong_password_is_reported_in_alarm(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEET_PASSWORD", "guess")
    with (
        run_mediamtx(tmp_path, authInternalUsers=USERS),
        open_live_rig(publish=make_targets(URLS["rtsp"])) as rig,
    ):
        assert "401" in wait_until(lambda: rig.health.alarms.get("publish.1"))
        assert not rig.outputs.get_status()["publish"][0]["connected"]
