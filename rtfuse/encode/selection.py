"""Encoder selection. An installed encoder may still fail or crash, so each is probed in a subprocess."""

from __future__ import annotations

import subprocess
import sys
from fractions import Fraction
from pathlib import Path

from rtfuse.config.outputs import EncoderConfig
from rtfuse.encode.codec import Codec, FfmpegCodec
from rtfuse.encode.gstreamer import GstreamerCodec, build_jetson_elements
from rtfuse.errors import InputError

PROBE_TIMEOUT_S = 20

_DEVICE_PATHS = {
    "jetson": ("/dev/v4l2-nvenc", "/dev/nvhost-msenc"),  # an Orin Nano has neither
    "nvenc": ("/dev/nvidiactl", "/dev/dxg"),
}


def open_codec(config: EncoderConfig, size_wh: tuple[int, int], rate_hz: Fraction) -> Codec:
    if config.kind in ("jetson", "gstreamer"):
        return GstreamerCodec(config.elements or build_jetson_elements(config), size_wh, rate_hz)
    return FfmpegCodec("h264_nvenc" if config.kind == "nvenc" else "libx264", config, size_wh, rate_hz)


def replace_kind(config: EncoderConfig, kind: str) -> EncoderConfig:
    return config.model_copy(update={"kind": kind, "elements": None})


def probe_encoder(config: EncoderConfig) -> str | None:
    """Test the encoder in a subprocess, and return the reason why it is unusable, or None if it works."""
    command = [sys.executable, "-m", "rtfuse.encode.probe"]
    try:
        process = subprocess.run(
            command,
            input=config.model_dump_json().encode(),
            cwd="/",
            capture_output=True,
            timeout=PROBE_TIMEOUT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return f"timed out after {PROBE_TIMEOUT_S} s"
    if process.returncode < 0:
        return f"it crashed with signal {-process.returncode}"
    return process.stderr.decode(errors="replace").strip().rpartition("\n")[2] if process.returncode else None


def select_encoder(config: EncoderConfig) -> tuple[EncoderConfig, str]:
    """Return `config` with a concrete `kind`, and the reason. Probes only encoders whose device exists."""
    if config.kind != "auto":
        if config.kind != "x264" and (error_message := probe_encoder(config)):
            raise InputError(
                f'[encoder] kind = "{config.kind}" does not work here: {error_message}; use "auto"'
            )
        return config, "named in the rig file"
    probe_errors = []
    for kind, devices in _DEVICE_PATHS.items():
        if any(Path(device).exists() for device in devices):
            if not (error_message := probe_encoder(replace_kind(config, kind))):
                return replace_kind(config, kind), "its probe passed"
            probe_errors.append(f"{kind} failed its probe: {error_message}")
    return replace_kind(config, "x264"), "; ".join(probe_errors) or "no hardware encoder found"
