import pytest

import rtfuse
from tests.support.rigs import write_rig


@pytest.fixture(scope="module")
def rig_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("rig")


@pytest.fixture(scope="module")
def running_rig(rig_directory):
    sections = {
        "name": "gate <1>",
        "monitor": {"port": 0, "max_clients": 4, "hostnames": ["gate.test"]},
        "record": {"dir": "recordings", "autostart": False},
        "registration": {"drift": "off"},
    }
    with rtfuse.open_rig(write_rig(rig_directory, **sections)) as rig:
        next(iter(rig))
        yield rig


@pytest.fixture
def rig(running_rig):
    """A small rig of three simulated cameras, with default settings."""
    yield running_rig
    running_rig.settings.change(
        {"fusion": None, "picture": None, "thermal": None, "registration": {"nudge": None}}
    )


@pytest.fixture
def url(rig):
    return rig.urls[0]
