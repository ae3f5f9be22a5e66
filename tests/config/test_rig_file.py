from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtfuse.config import load_rig
from rtfuse.errors import InputError

RIG = """
[cameras.thermal]
kind = "file"
path = "clips/ir.mp4"

[cameras.visible]
kind = "simulated"
"""


def load_rig_text(directory, text, encoding="utf-8"):
    (directory / "rig.toml").write_bytes(text.encode(encoding))
    return load_rig(directory / "rig.toml")


def test_paths_are_relative_to_the_rig_file_and_absent_outputs_are_disabled(tmp_path):
    rig = load_rig_text(tmp_path, RIG + "[rtsp]")
    assert rig.cameras["thermal"].path == tmp_path / "clips/ir.mp4"
    assert (rig.rtsp.port, rig.record, rig.monitor) == (8554, None, None)


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    assert load_rig_text(tmp_path, RIG.replace("\n", "\r\n"), "utf-8-sig") == load_rig_text(tmp_path, RIG)


def test_path_may_use_backslashes(tmp_path):
    assert load_rig_text(tmp_path, RIG.replace('"clips/ir.mp4"', r"'clips\ir.mp4'")) == load_rig_text(
        tmp_path, RIG
    )


def test_a_path_may_start_with_a_tilde(tmp_path):
    rig = load_rig_text(tmp_path, RIG.replace("clips", "~clips") + '[record]\ndir = "~/gate"')
    assert (rig.cameras["thermal"].path, rig.record.dir) == (tmp_path / "~clips/ir.mp4", Path.home() / "gate")


@pytest.mark.parametrize(
    "text, message",
    [
        (RIG + "[rtps]", "unknown key 'rtps'; did you mean 'rtsp'"),
        (RIG + "rate = 9", "cameras.visible: unknown key 'rate'; did you mean 'rate_hz'"),
        (RIG + "[rtsp]\nport = 70000", "rtsp.port = 70000"),
        (RIG + "[record]", "record.dir: missing"),
        (RIG.replace('"simulated"', '"webcam"'), "cameras.visible: kind .webcam. is unknown.*v4l2"),
        (RIG.replace('kind = "simulated"', ""), "cameras.visible: .*kind"),
        (RIG.replace("visible", "colour"), "colour.*'thermal', 'visible' or 'polar'"),
        ('[cameras.visible]\nkind = "simulated"', "nothing to fuse"),
        (RIG.replace("clips/ir", "C:\\clips\\ir"), "not valid TOML.*line 4"),
        (RIG.replace("clips/ir", "clips\\thermal"), "thermal.path.*write the path with /"),
        ("version = 2\nnew_key = 1" + RIG, "upgrade rtfuse"),
        ("", "cameras: missing"),
    ],
)
def test_invalid_rig_file_gives_a_one_line_error(tmp_path, text, message):
    with pytest.raises(InputError, match=f"rig.toml.*{message}") as caught:
        load_rig_text(tmp_path, text)
    assert "\n" not in str(caught.value)


@given(st.integers(0, len(RIG)), st.integers(0, 12), st.text('[]="\n.#{} a1', max_size=6))
def test_any_small_edit_loads_or_raises_input_error(tmp_path_factory, start, length, inserted_text):
    try:
        rig = load_rig_text(
            tmp_path_factory.mktemp("rig"), RIG[:start] + inserted_text + RIG[start + length :]
        )
    except InputError as error:
        assert "rig.toml" in str(error)
    else:
        assert set(rig.cameras) == {"thermal", "visible"}
