"""Typed publish/subscribe channels, which connect a rig's pipeline to its outputs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from rtfuse.frame import Frame, FrameSet, FusedFrame, Packet, Role

_Message = TypeVar("_Message")


class Channel(Generic[_Message]):
    """Delivers each message to every subscriber, in subscription order, on the publisher's thread.

    A subscriber must not block or raise: it hands the message to its own bounded queue. Any thread may
    publish, subscribe or unsubscribe.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._subscribers: tuple[Callable[[_Message], object], ...] = ()

    @property
    def has_subscribers(self) -> bool:
        return bool(self._subscribers)

    def publish(self, message: _Message) -> None:
        for subscriber in self._subscribers:
            subscriber(message)

    def subscribe(self, subscriber: Callable[[_Message], object]) -> None:
        with self._lock:
            self._subscribers += (subscriber,)

    def unsubscribe(self, subscriber: Callable[[_Message], object]) -> None:
        """Remove `subscriber`. A `publish` call that is in progress may still deliver to it."""
        with self._lock:
            self._subscribers = tuple(other for other in self._subscribers if other != subscriber)


class RetainedChannel(Channel[_Message]):
    """A channel for state: a new subscriber immediately receives the last message, if there is one."""

    def __init__(self) -> None:
        super().__init__()
        self._retained: tuple[_Message, ...] = ()

    def publish(self, message: _Message) -> None:
        with self._lock:
            self._retained = (message,)
            super().publish(message)

    def subscribe(self, subscriber: Callable[[_Message], object]) -> None:
        with self._lock:
            super().subscribe(subscriber)
            for message in self._retained:
                subscriber(message)


class CameraFrame(NamedTuple):
    role: Role
    frame: Frame


class SerializableCalibration(Protocol):
    """What subscribers use of `rtfuse.formats.calibration.Calibration`, which this layer cannot import."""

    def model_dump_json(self) -> str: ...


@dataclass(frozen=True, slots=True)
class Channels:
    """The channels of one rig."""

    camera_frames: Channel[CameraFrame] = field(default_factory=Channel)
    """Every raw frame of every camera, fused or not. Published on the capture threads."""
    frame_sets: Channel[FrameSet] = field(default_factory=Channel)
    """Every synchronized set with a live camera, before fusion. Published on the fusion thread."""
    fused_frames: Channel[FusedFrame] = field(default_factory=Channel)
    """Published on the fusion thread."""
    packets: Channel[Packet] = field(default_factory=Channel)
    """The encoded fused frames. Published on the encoder's thread, which idles without subscribers."""
    keyframe_requests: Channel[None] = field(default_factory=Channel)
    """From the subscribers of `packets` to the encoder."""
    settings: Channel[Mapping[str, Any]] = field(default_factory=RetainedChannel)
    """The live settings as JSON, by rig file section, after each change."""
    calibration: Channel[SerializableCalibration] = field(default_factory=RetainedChannel)
    """The calibration in use, whenever it is loaded or estimated."""

    def request_keyframe(self) -> None:
        self.keyframe_requests.publish(None)
