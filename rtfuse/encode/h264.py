"""Parsing of H.264 byte streams in Annex B format."""

from __future__ import annotations

IDR, SPS, PPS = 5, 7, 8


def split_nal_units(data: bytes) -> list[bytes]:
    """Split `data` into NAL units, without their start codes."""
    units = (part.rstrip(b"\0") for part in data.split(b"\0\0\1")[1:])
    return [unit for unit in units if unit]


def get_nal_type(unit: bytes) -> int:
    return unit[0] & 0x1F


def extract_parameter_sets(keyframe: bytes) -> list[bytes]:
    """Return the SPS and PPS of `keyframe`. Packets can share a file or decoder while these are equal."""
    return [unit for unit in split_nal_units(keyframe) if get_nal_type(unit) in (SPS, PPS)]


def format_profile_level(sps: bytes) -> str:
    """Return the six hexadecimal digits of SDP's `profile-level-id` and of the `avc1.` codec string."""
    return sps[1:4].hex()
