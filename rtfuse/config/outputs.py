"""The sections of a rig file for video outputs and access control."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, IPvAnyAddress, TypeAdapter, field_validator, model_validator

from rtfuse.config.secrets import PasswordSource, check_password_placeholder, split_url
from rtfuse.schema import FilePath, Section

PUBLISH_FORMATS = {"rtsp": "rtsp", "rtsps": "rtsp", "rtmp": "flv", "rtmps": "flv", "srt": "mpegts"}
"""FFmpeg's muxer for each scheme."""

_PASSWORD_IN_STREAM_ID = re.compile(r"=publish:[^:&]*:[^:&]*:(?!\{password\})")  # MediaMTX's syntax
_SRT_QUERY = re.compile(r"(((streamid|passphrase)=[^&]*|latency=[0-9]{1,9})(&|$))*")


def _parse_listen_address(host: str) -> str:
    try:
        return "127.0.0.1" if host == "localhost" else str(TypeAdapter(IPvAnyAddress).validate_python(host))
    except ValueError:
        raise ValueError('not an IP address; give one of this machine\'s, or "0.0.0.0" for all') from None


ListenHost = Annotated[str, AfterValidator(_parse_listen_address)]
Port = Annotated[int, Field(ge=0, le=65535)]
"""0 selects any free port."""


class AccessConfig(PasswordSource):
    """The credentials that the RTSP server and the monitor require."""

    user: str = Field("rtfuse", pattern=r"^[A-Za-z0-9._-]{1,64}$")


class EncoderConfig(Section):
    kind: Literal["auto", "x264", "nvenc", "jetson", "gstreamer"] = "auto"
    elements: str | None = None
    """For `gstreamer`: the part of a pipeline that turns I420 into H.264."""
    crf: int = Field(23, ge=10, le=40)
    """The constant rate factor: lower values give higher quality and bit rate."""
    max_mbps: float = Field(16.0, ge=0.1, le=200)
    keyframe_s: float = Field(2.0, ge=0.1, le=30)

    @model_validator(mode="after")
    def _check_elements(self) -> EncoderConfig:
        if (self.kind == "gstreamer") != bool(self.elements):
            raise ValueError('kind = "gstreamer" and elements go together; give both or neither')
        return self


class RtspConfig(Section):
    host: ListenHost = "127.0.0.1"
    port: Port = 8554
    udp_port: int | None = Field(None, ge=1024, le=65534, multiple_of=2)
    """The source port of RTP; RTCP uses the next one. Defaults to any free pair."""
    max_clients: int = Field(32, ge=1, le=256)
    timeout_s: int = Field(60, ge=1, le=3600)
    """A client that is inactive for this long is disconnected."""


class PublishConfig(PasswordSource):
    url: str
    """May contain the placeholder `{password}`."""
    ca_file: FilePath | None = None
    """Verifies the server of an rtsps or rtmps URL, instead of the system's certificate authorities."""

    @model_validator(mode="after")
    def _check_url(self) -> PublishConfig:
        check_password_placeholder("url", self.url, self)
        if _PASSWORD_IN_STREAM_ID.search(self.url):
            raise ValueError("streamid holds a password; write {password} there and give password_env")
        parts = split_url(self.url)
        has_known_scheme = self.url.partition(":")[0] in PUBLISH_FORMATS
        if (
            not parts
            or not has_known_scheme
            or re.search(r"\s", self.url)
            or (parts.scheme == "srt" and not parts.port)
        ):
            raise ValueError(
                f"url is unusable; write SCHEME://HOST:PORT/PATH with one of {', '.join(PUBLISH_FORMATS)}"
            )
        if parts.scheme == "srt" and not _SRT_QUERY.fullmatch(self.url.partition("?")[2]):
            raise ValueError("an srt url takes only streamid, passphrase and latency (in microseconds)")
        return self


class RecordConfig(Section):
    dir: FilePath
    autostart: bool = True
    """If False, recording is started from the monitor."""
    raw: bool = False
    """Also record every camera's raw frames, losslessly."""
    segment_s: float = Field(300.0, ge=0.1, le=86400)
    max_gb: float | None = Field(None, gt=0)
    max_age_days: float | None = Field(None, gt=0)


class OutputSections(Section):
    """The output sections. An output is disabled if its section is absent."""

    encoder: EncoderConfig = EncoderConfig()
    access: AccessConfig = AccessConfig()
    rtsp: RtspConfig | None = None
    publish: tuple[PublishConfig, ...] = Field((), max_length=8)
    record: RecordConfig | None = None

    @field_validator("publish", mode="before")
    @classmethod
    def _wrap_single_table(cls, tables: Any) -> Any:
        return [tables] if isinstance(tables, dict) else tables
