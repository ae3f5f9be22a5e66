"""The contract of every source. guest_v4l2.py runs the same checks on the V4L2 driver."""

from contextlib import ExitStack

import pytest

from tests.drivers.contract import CHECKS
from tests.drivers.peers import RTSP_URL, RtspCamera, StockCamera, create_source
from tests.support.requirements import require_program


@pytest.fixture(params=["file", "simulated", "arena", "aravis", "stream", "gstreamer", "plug-in"])
def source_factory(request, tmp_path):
    """A factory of unopened sources for one running camera."""
    kind, get_fixture = request.param, request.getfixturevalue
    role, keys = "visible", {"kind": kind}
    with ExitStack() as peers:
        if kind == "file":
            keys |= {"path": get_fixture("clips")["h264"], "loop": True}
        elif kind == "simulated":
            keys |= {"size": (160, 128)}
        elif kind == "arena":
            get_fixture("fake_arena_sdk").cameras.append(
                get_fixture("fake_arena_sdk").Camera("221", content=bytes(range(256)))
            )
            role, keys = "polar", keys | {"serial": "221", "region": (0, 0, 64, 32), "rate_hz": 50}
        elif kind == "aravis":
            get_fixture("network")
            peers.enter_context(StockCamera())
            keys |= {"serial": "GV01", "region": (0, 0, 128, 64), "rate_hz": 50}
        elif kind == "stream":
            get_fixture("network")
            peers.enter_context(RtspCamera(tmp_path, get_fixture("clips")["h264"]))
            keys |= {"url": RTSP_URL, **get_fixture("password")}
        elif kind == "gstreamer":
            require_program("gst-launch-1.0")
            keys |= {"pipeline": "videotestsrc is-live=true pattern=ball ! video/x-raw,format=I420"}
        else:
            role, keys = "thermal", get_fixture("plugin")
        yield lambda: create_source(role, **keys)


@pytest.mark.parametrize("check", CHECKS)
def test_contract(source_factory, check):
    check(source_factory)
