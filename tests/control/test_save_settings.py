"""Saving live settings into a rig file."""

import os
import random
import re
from types import SimpleNamespace

import pytest

from rtfuse.config import load_rig
from rtfuse.control.settings import LiveSettings
from rtfuse.errors import InputError
from rtfuse.processing.settings import ProcessorSettings
from rtfuse.runtime.channels import Channel
from tests.support.toml_spellings import TomlSpeller

CAMERAS = {role: {"kind": "simulated"} for role in ("visible", "thermal", "polar")}
CAMERA_LINES = "".join(f'cameras.{role}.kind = "simulated"\n' for role in CAMERAS)
OFFSET_CHOICES = {"x_px": [2, -0.5, 0], "y_px": [-1, 1e-7], "scale": [1, 1.25]}
SETTING_CHOICES = {
    "fusion": {"method": ["blend", "pyramid"]},
    "picture": {
        "palette": ["ironbow", "natural"],
        "isotherm": [37.5, 1e22],
        "shadow_lift": [0, 1],
        "colour_scale": [True, False],
    },
    "thermal": {"level": [20, -3.25], "span": [10, 0.5], "local_contrast": [0, 1]},
    "registration": {
        "distance_m": ["auto", 4],
        "nudge": {"thermal": OFFSET_CHOICES, "polar": OFFSET_CHOICES},
    },
}


def open_settings(path):
    processor = SimpleNamespace(settings=ProcessorSettings(), replace_method=lambda method: None)
    return LiveSettings(load_rig(path), path, processor, lambda config: None, Channel())


def save_patch(path, patch):
    settings = open_settings(path)
    settings.change(patch)
    settings.save()
    assert open_settings(path).current() == settings.current()


def draw_settings(rng, choices, null_probability=0):
    if isinstance(choices, list):
        return rng.choice(choices)
    return {
        key: None if rng.random() < null_probability else draw_settings(rng, item, null_probability)
        for key, item in choices.items()
        if rng.random() < 0.7
    }


def get_comment_anchors(text):
    """Map each comment to the key or header on its line, or else to the next one below it."""
    anchors, pending_comments = {}, []
    for line in text.lstrip("\ufeff").splitlines():
        statement, _, comment = line.partition("#")
        pending_comments += [comment] if comment else []
        if statement.strip():
            anchors |= dict.fromkeys(pending_comments, statement.partition("=")[0].strip())
            pending_comments = []
    return anchors | dict.fromkeys(pending_comments)


def list_keys(text):
    return [line.partition("#")[0].partition("=")[0].strip() for line in text.lstrip("\ufeff").splitlines()]


@pytest.mark.parametrize("seed", range(60))
def test_saved_equals_live_and_comments_stay_for_any_spelling(tmp_path, seed):
    rng, path = random.Random(seed), tmp_path / "rig.toml"
    document = {"cameras": CAMERAS, "rtsp": {"port": 1}, **draw_settings(rng, SETTING_CHOICES)}
    path.write_bytes(TomlSpeller(rng).spell_document(document).encode())
    settings = open_settings(path)
    for _ in range(3):
        before = path.read_bytes().decode()
        settings.change(draw_settings(rng, SETTING_CHOICES, null_probability=0.25))
        settings.save()
        after = path.read_bytes().decode()

        assert open_settings(path).current() == settings.current()
        assert re.findall("#[^\r\n]*", after) == re.findall("#[^\r\n]*", before)
        old_keys, new_keys, new_anchors = list_keys(before), list_keys(after), get_comment_anchors(after)
        for comment, key in get_comment_anchors(before).items():
            if key and old_keys.count(key) == new_keys.count(key) == 1:
                assert new_anchors[comment] == key
        assert after.startswith("\ufeff") == before.startswith("\ufeff")
        assert set(re.findall("\r?\n", after)) == set(re.findall("\r?\n", before))


@pytest.mark.parametrize(
    "text, patch, expected_text",
    [
        (
            "[registration]\nnudge.thermal = { x_px = 2, y_px = -1 }\n",
            {"registration": {"nudge": {"polar": {"x_px": 3}}}},
            "[registration]\nnudge.thermal = { x_px = 2, y_px = -1 }\nnudge.polar.x_px = 3.0\n",
        ),
        (
            "[thermal]\n# Above\nlevel = 20  # Beside\nspan = 5",
            {"thermal": {"level": None, "span": 6}},
            "[thermal]\n# Above\n# Beside\nspan = 6.0",
        ),
        (
            "[thermal]\nlevel = 20 # Beside\n\n# The server\n[rtsp]\n# port = 1\n",
            {"thermal": {"span": 6}, "picture": {"isotherm": 1}},
            "[thermal]\nlevel = 20 # Beside\nspan = 6.0\n\n# The server\n[rtsp]\n# port = 1\n"
            "\n[picture]\nisotherm = 1.0\n",
        ),
        (
            "name = '''\n[thermal] # a'''\nmonitor.hostnames = [\n'a', # ]\n]\n[[publish]]\nurl = 'rtmp://a/#'\n",
            {"thermal": {"span": 6}},
            "name = '''\n[thermal] # a'''\nmonitor.hostnames = [\n'a', # ]\n]\n[[publish]]\nurl = 'rtmp://a/#'\n"
            "\n[thermal]\nspan = 6.0\n",
        ),
        (
            "thermal = {\n  level = 1, # One\n  span = 2, # Two\n}\n",
            {"thermal": {"level": None, "span": 3}},
            "thermal = {\n  # One\n  span = 3.0, # Two\n}\n",
        ),
    ],
)
def test_save_writes_exact_text(tmp_path, text, patch, expected_text):
    (tmp_path / "rig.toml").write_text(CAMERA_LINES + text)
    save_patch(tmp_path / "rig.toml", patch)
    assert (tmp_path / "rig.toml").read_text() == CAMERA_LINES + expected_text


def test_save_keeps_symlink_mode_and_owner(tmp_path):
    target, link = tmp_path / "target.toml", tmp_path / "rig.toml"
    target.write_text(CAMERA_LINES)
    target.chmod(0o640)
    owner = (1234, 1234) if os.geteuid() == 0 else (os.geteuid(), max([os.getegid(), *os.getgroups()]))
    os.chown(target, *owner)
    link.symlink_to(target.name)
    save_patch(link, {"thermal": {"span": 6}})
    status = target.stat()
    assert link.is_symlink() and (status.st_mode & 0o777, status.st_uid, status.st_gid) == (0o640, *owner)


def test_save_keeps_edits_made_on_disk(tmp_path):
    path = tmp_path / "rig.toml"
    path.write_text(CAMERA_LINES)
    settings = open_settings(path)
    path.write_text(CAMERA_LINES + "thermal.level = 7\nregistration.nudge.polar.y_px = 5\n")
    settings.change({"thermal": {"span": 6}, "registration": {"nudge": {"polar": {"x_px": 3}}}})
    settings.save()
    rig = load_rig(path)
    offset = rig.registration.nudge["polar"]
    assert (rig.thermal.level, rig.thermal.span, offset.x_px, offset.y_px) == (7, 6, 3, 5)


@pytest.mark.parametrize("edit", ["thermal = 5", "[thermal", "[[thermal]]", "thermal.span.low = 1"])
def test_invalid_edit_on_disk_is_reported_and_save_can_be_retried(tmp_path, edit):
    path = tmp_path / "rig.toml"
    path.write_text(CAMERA_LINES)
    settings = open_settings(path)
    settings.change({"thermal": {"span": 6}})
    path.write_text(CAMERA_LINES + edit)
    with pytest.raises(InputError, match=r"rig\.toml"):
        settings.save()
    assert path.read_text() == CAMERA_LINES + edit
    path.write_text(CAMERA_LINES)
    settings.save()
    assert load_rig(path).thermal.span == 6
