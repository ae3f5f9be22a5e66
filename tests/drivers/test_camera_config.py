"""Camera sections as users write them."""

import pytest

from rtfuse.config import load_rig
from rtfuse.errors import InputError
from tests.drivers.peers import create_source
from tests.support.qemu import REPOSITORY_ROOT

EXAMPLES = sorted((REPOSITORY_ROOT / "drivers/rigs").glob("*.toml"))


def load_polar(tmp_path, section):
    (tmp_path / "rig.toml").write_text("[cameras.polar]\n" + section.replace(" | ", "\n"))
    return load_rig(tmp_path / "rig.toml").cameras["polar"]


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_the_example_rigs_load(path):
    assert load_rig(path).cameras


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ('kind = "arena"', "serial or address is required"),
        ('kind = "arena" | serial = 1 | exposure = 5', "did you mean 'exposure_us'"),
        ('kind = "arena" | serial = 1 | exposure_us = "5 ms"', 'without quotes or unit, or "auto"'),
        ('kind = "arena" | serial = 1 | trigger = "Line0" | rate_hz = 5', "not both"),
        ('kind = "arena" | serial = 1 | trigger = "Software"', "give the camera's input"),
        ('kind = "arena" | serial = 1 | nodes = { Gain = [1] }', "Gain needs one"),
        ('kind = "aravis" | address = "camera.local"', "IPv4"),
        ('kind = ["arena"]', "is unknown"),
        ('kind = "stream" | url = "clip.mp4"', "SCHEME://HOST/PATH"),
        ('kind = "stream" | url = "rtsp://camera/x" | password_env = "P"', "give both or neither"),
        ('kind = "stream" | url = "rtsp://me:hunter 2@camera/x"', "url holds a password"),
        ('kind = "stream" | url = "http://camera/x?user=me&pwd=hunter2"', "url holds a password"),
        ('kind = "stream" | url = "rtsp://me@camera/x" | password = "hunter2"', "does not belong"),
        ('kind = "gstreamer" | pipeline = "rtspsrc user-pw=hunter2"', "pipeline holds a password"),
    ],
)
def test_invalid_section_gives_an_error_without_its_secret(tmp_path, section, message):
    with pytest.raises(InputError, match=message) as caught:
        load_polar(tmp_path, section)
    assert "hunter" not in str(caught.value)


def test_missing_password_is_detected_before_opening():
    with pytest.raises(InputError, match="NO_SUCH_VARIABLE"):
        create_source(
            "visible", kind="stream", url="rtsp://me:{password}@camera", password_env="NO_SUCH_VARIABLE"
        )


def test_plug_ins_are_listed_and_a_broken_one_is_named(tmp_path, plugin):
    assert load_polar(tmp_path, 'kind = "acme" | port = 7 | latency_ms = 3').options == {"port": 7}
    with pytest.raises(InputError, match="gstreamer, acme, broken"):
        load_polar(tmp_path, 'kind = "acne"')
    with pytest.raises(InputError, match="acme_driver:Absent does not load"):
        create_source("thermal", kind="broken")
