"""`rtfuse cameras`, `init` and `doctor`."""

import json
import os
import re
import struct
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtfuse.config import load_rig
from rtfuse.drivers.gige.discovery import DiscoveryReply, parse_reply
from rtfuse.drivers.host import doctor
from rtfuse.drivers.host import inventory as attached
from rtfuse.drivers.host.inventory import AttachedCamera
from rtfuse.drivers.host.template import format_rig_file, get_simulated_roles
from tests.drivers.peers import EmulatedCamera, VethCamera, run_ip

FAKE_SDK = Path(__file__).with_name("fake_sdk")


def test_cameras_are_listed_written_to_a_rig_file_and_diagnosed(network, cli, tmp_path):
    run_ip("address add 127.0.0.2/8 dev lo")
    with EmulatedCamera(tmp_path), EmulatedCamera(tmp_path, model="AX5", serial="7", address="127.0.0.2"):
        listing = cli("cameras")
        assert re.search(r"polar +Lucid Vision Labs PHX050S-P +221 +aravis +127.0.0.1 on lo", listing.stdout)
        assert "Arena SDK is not installed" in listing.stderr
        cli("init", cwd=tmp_path)
        assert "already exists" in cli("init", cwd=tmp_path, status=2).stderr
        cameras = load_rig(tmp_path / "rig.toml").cameras
        assert (cameras["polar"].serial, cameras["thermal"].serial) == ("221", "7")
        report = cli("doctor", tmp_path / "rig.toml").stdout
    assert "polar: PHX050S-P 221: 2448x2048, 8 bits, 25 Hz" in report
    assert "the cameras send 1108 Mbit/s" in report


def test_lucid_camera_uses_the_arena_sdk_if_installed(network, cli, tmp_path):
    with EmulatedCamera(tmp_path, model="PHX050S1-Q"):
        listing = cli("cameras", "--json", env=os.environ | {"PYTHONPATH": str(FAKE_SDK)})
    assert {"kind": "arena", "serial": "221"} in [camera["keys"] for camera in json.loads(listing.stdout)]


def test_doctor_hints_fix_the_network(network, monkeypatch):
    monkeypatch.setattr(attached, "_find_v4l2_cameras", list)

    def get_ip_hints():
        diagnostics = doctor.run_diagnostics(cameras)
        return [diagnostic.hint for diagnostic in diagnostics if diagnostic.hint.startswith("sudo ip")]

    with VethCamera():
        cameras = doctor.get_attached_configs()
        run_ip("address flush dev cable")
        # The camera still replies to discovery, but has no route.
        run_ip("address add 169.254.7.1/32 dev cable")
        assert get_ip_hints() == [
            "sudo ip address add 169.254.7.3/16 dev cable",
            "sudo ip link set dev cable mtu 9000",
        ]
        for hint in get_ip_hints():
            run_ip(hint.removeprefix("sudo ip "))
        assert [
            diagnostic.severity
            for diagnostic in doctor.run_diagnostics(cameras)
            if diagnostic.subject != "sockets"
        ] == ["ok"] * 4


def test_missing_sdk_is_a_problem_with_a_hint(network, cli, tmp_path):
    (tmp_path / "rig.toml").write_text('[cameras.polar]\nkind = "arena"\nserial = 1\n')
    report = cli("doctor", tmp_path / "rig.toml", status=1).stdout
    assert re.search(r"problem +polar: Lucid's Arena SDK does not load.*\n +hint: install", report)


@pytest.mark.parametrize(
    ("speed_mbps", "required_mbps", "hint"),
    [
        (1000, 900, ""),
        (0, 900, ""),
        (100, 50, "sudo ethtool -s eth1"),
        (1000, 1200, "lower each rate_hz to 81%"),
    ],
)
def test_bandwidth_is_checked_against_the_link_speed(speed_mbps, required_mbps, hint):
    _, diagnostic = doctor.check_link("eth1", 9000, speed_mbps, required_mbps)
    assert diagnostic.hint.startswith(hint)
    assert diagnostic.severity == ("problem" if hint else "ok")


def test_socket_buffer_hint_matches_the_bundled_sysctl_file():
    sysctl_file = (Path(__file__).parents[2] / "drivers/60-rtfuse-gige.conf").read_text().replace(" ", "")
    assert doctor.check_socket_buffer(212992).hint.split()[3] in sysctl_file
    assert doctor.check_socket_buffer(32 << 20).severity == "ok"


@pytest.mark.parametrize(
    "roles", [[], ["visible"], ["thermal"], ["polar"], ["thermal", "visible", "visible", "polar"]]
)
def test_generated_rig_file_loads_with_every_hint_uncommented(tmp_path, roles):
    keys = {"kind": "aravis", "serial": 'a"\\ #1'}
    text = format_rig_file([AttachedCamera(role, 'Cam "[x]"', "", "here", keys) for role in roles])
    (tmp_path / "rig.toml").write_text(re.sub(r"(?m)^# (?!kind|serial)(\w+ = |\[record)", r"\1", text))
    cameras = load_rig(tmp_path / "rig.toml").cameras
    assert all(cameras[role].serial == keys["serial"] for role in roles)


@pytest.mark.parametrize(
    ("roles", "expected"),
    [([], ["thermal", "visible"]), (["visible"], ["thermal"]), (["thermal"], []), (["polar"], [])],
)
def test_cameras_are_simulated_only_if_the_attached_ones_cannot_run_alone(roles, expected):
    cameras = [AttachedCamera(role, "model", "", "here", {"kind": "aravis"}) for role in roles]
    assert get_simulated_roles(cameras) == expected


def build_discovery_reply(address, vendor, model, serial, status=0):
    """Build a GVCP DISCOVERY_ACK: an 8-byte header, then the first 248 bytes of the bootstrap registers."""
    registers = bytearray(b"\xaa" * 248)
    registers[0x24:0x28] = address.packed
    for offset, size, value in ((0x48, 32, vendor), (0x68, 32, model), (0xD8, 16, serial)):
        registers[offset : offset + size] = value[:size].ljust(size, b"\0")
    return struct.pack(">HHHH", status, 3, len(registers), 1) + registers


ADDRESSES = st.ip_addresses(v=4)
IDENTIFIERS = st.text("ABCxyz019-_.", max_size=16)
CONTROL_BYTES = st.sampled_from([b"\n", b"\r", b"\x1b", b"\x7f", "\u202e".encode()])


@given(ADDRESSES, IDENTIFIERS, IDENTIFIERS, IDENTIFIERS, st.binary(max_size=20))
def test_discovery_reply_round_trips(address, vendor, model, serial, trailer):
    reply = build_discovery_reply(address, vendor.encode(), model.encode(), serial.encode())
    assert parse_reply(reply + trailer, "eth0") == DiscoveryReply(vendor, model, serial, address, "eth0")


@given(ADDRESSES, CONTROL_BYTES, st.binary(max_size=32))
def test_discovery_strings_end_at_nul_and_lose_unprintable_characters(address, control, noise):
    reply = build_discovery_reply(address, b"A" + control + b"B", b"C\0D" + noise, control + noise)
    camera = parse_reply(reply, "eth0")
    assert (camera.vendor, camera.model) == ("AB", "C")
    assert camera.serial.isprintable()


@given(ADDRESSES, st.integers(0, 239), st.integers(1, 0xFFFF))
def test_truncated_or_failed_discovery_reply_is_ignored(address, length, status):
    fields = address, b"Lucid", b"PHX050S-P", b"221"
    assert parse_reply(build_discovery_reply(*fields)[:length], "eth0") is None
    assert parse_reply(build_discovery_reply(*fields, status=status), "eth0") is None
