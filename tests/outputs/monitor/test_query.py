"""Query parameters that an endpoint does not take, or that are repeated."""

import asyncio

import aiohttp
import pytest

from tests.support.rigs import send_request


@pytest.mark.parametrize(
    "method, path",
    [
        *(("GET", path) for path in ("", "page/monitor.js", "healthz", "metrics")),
        *(("GET", f"api/{name}") for name in ("status", "settings", "snapshot", "readings", "video")),
        ("GET", "api/recordings"),
        ("GET", "api/recordings/a.mp4"),
        ("PATCH", "api/settings"),
        ("POST", "api/settings/save"),
        ("PUT", "api/recording"),
    ],
)
def test_unknown_parameter_is_rejected_before_the_request_takes_effect(rig, url, method, path):
    body = {"PATCH": {"picture": {"palette": "ironbow"}}, "PUT": {"recording": True}}.get(method)
    status, response = send_request(f"{url}{path}?dry_run=1", method, body)
    assert status == 400 and "unknown query parameter 'dry_run'" in response["error"]
    assert rig.settings.current()["picture"]["palette"] == "natural"
    assert not rig.status()["outputs"]["record"]["recording"]


@pytest.mark.parametrize(
    "path, expected_message",
    [
        ("snapshot?View=thermal", "'View'; /api/snapshot takes view"),
        ("snapshot?thermal", "'thermal'"),
        ("snapshot?format=h264", "'format'"),
        ("status?view=thermal", "'view'; /api/status takes none"),
        ("snapshot?view=fused&view=thermal", "'view' is repeated"),
        ("readings?x=0&y=0&x=1", "'x' is repeated"),
    ],
)
def test_error_names_the_parameter(url, path, expected_message):
    status, response = send_request(f"{url}api/{path}")
    assert status == 400 and expected_message in response["error"]


@pytest.mark.parametrize("query", ["veiw=thermal", "format=mp4&format=h264"])
def test_websocket_handshake_is_rejected(url, query):
    async def connect_websocket():
        async with aiohttp.ClientSession() as session, session.ws_connect(f"{url}api/video?{query}"):
            pass

    with pytest.raises(aiohttp.WSServerHandshakeError, match="400"):
        asyncio.run(connect_websocket())
