import pytest

from rtfuse.config.outputs import AccessConfig
from rtfuse.errors import InputError
from rtfuse.outputs.access import Credentials, format_server_url, load_credentials, open_listener
from rtfuse.outputs.registry import check_outputs
from tests.support.netns import enter_private_network
from tests.support.outputs import make_rig_config


@pytest.fixture(autouse=True)
def _clear_password_environment(monkeypatch):
    monkeypatch.delenv("RTFUSE_PASSWORD", raising=False)
    monkeypatch.delenv("RTFUSE_PASSWORD_FILE", raising=False)


def check_sections(**sections):
    check_outputs(make_rig_config(**sections))


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.7"])
def test_non_loopback_host_requires_password(host, monkeypatch):
    with pytest.raises(InputError, match="needs a password"):
        check_sections(rtsp={"host": host})
    monkeypatch.setenv("RTFUSE_PASSWORD", "")
    with pytest.raises(InputError, match="needs a password"):
        check_sections(rtsp={"host": host})
    monkeypatch.setenv("RTFUSE_PASSWORD", "secret")
    check_sections(rtsp={"host": host})


def test_open_listener_requires_password_on_non_loopback_host():
    with enter_private_network():
        with pytest.raises(InputError, match=r"\[monitor\].*needs a password"):
            open_listener("monitor", "0.0.0.0", 80, None)
        with open_listener("monitor", "0.0.0.0", 80, Credentials("a", "b")) as listener:
            assert "0.0.0.0" not in format_server_url("http", listener, "/")


@pytest.mark.parametrize(
    "file_content", [b"p\xc3\xa4 ss", b"p\xc3\xa4 ss\n", b"\xef\xbb\xbfp\xc3\xa4 ss \r\n\r\n"]
)
def test_password_file_ignores_bom_and_trailing_whitespace(tmp_path, monkeypatch, file_content):
    (tmp_path / "secret").write_bytes(file_content)
    credentials = load_credentials(AccessConfig(user="guard", password_file=tmp_path / "secret"))
    assert credentials.verify_login("guard", "pä ss")
    assert not credentials.verify_login("guard", "pä") and not credentials.verify_login("rtfuse", "pä ss")
    assert "ss" not in repr(credentials)
    monkeypatch.setenv("RTFUSE_PASSWORD_FILE", str(tmp_path / "secret"))
    assert load_credentials(AccessConfig()).verify_login("rtfuse", "pä ss")


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"access": {"password": "hunter2"}}, "does not belong in the rig file"),
        ({"access": {"user": "guard"}}, "no password"),
        ({"access": {"password_env": "RTFUSE_UNSET"}}, "RTFUSE_UNSET is empty or not set"),
        ({"access": {"password_file": "/dev/null"}}, "0 lines"),
        ({"access": {"password_file": "a", "password_env": "B"}}, "keep one"),
        ({"rtsp": {"host": "box.example"}}, "not an IP address"),
        ({"rtsp": {"port": 70000}}, "rtsp.port"),
        ({"encoder": {"kind": "gstreamer"}}, "go together"),
        ({"publish": {"url": "rtsp://box:hunter2@server/a"}}, "holds a password"),
        ({"publish": {"url": "rtmp://server/a?user=box&pass=hunter2"}}, "holds a password"),
        ({"publish": {"url": "srt://server:8890?passphrase=hunter2"}}, "holds a password"),
        ({"publish": {"url": "srt://server:8890?streamid=publish:a:box:hunter2"}}, "holds a password"),
        ({"publish": {"url": "rtsp://box:{password}@server/a"}}, "both or neither"),
        ({"publish": {"url": "file:///tmp/hunter2"}}, "url is unusable"),
        ({"publish": {"url": "rtsp://server:port/hunter2"}}, "url is unusable"),
        ({"publish": {"url": "srt://server"}}, "url is unusable"),
        ({"publish": {"url": "srt://server:8890?mode=listener"}}, "takes only"),
        ({"publish": {"url": "srt://server:8890?latency=soon"}}, "takes only"),
        ({"publish": {"url": "rtsps://server/a", "ca_file": "absent.pem"}}, "not a file"),
    ],
)
def test_invalid_config_gives_one_line_error_without_secrets(sections, message):
    with pytest.raises(InputError, match=message) as exception_info:
        check_sections(**sections)
    assert "hunter2" not in str(exception_info.value) and "\n" not in str(exception_info.value)
