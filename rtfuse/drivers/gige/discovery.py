"""GigE Vision discovery. It needs no SDK and does not take control of a camera."""

from __future__ import annotations

import select
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Interface

import psutil

from rtfuse.config.cameras import GigeCamera
from rtfuse.drivers.base import decode_device_string
from rtfuse.errors import DeviceLost

_PORT = 3956
_REQUEST = struct.pack(">BBHHH", 0x42, 0x11, 2, 0, 1)  # 0x10 lets a camera on a foreign subnet broadcast back
_REPLY = struct.Struct(">I4x36x4s32x32s32s80x16s")  # status and command, address, vendor, model, serial
_ACKNOWLEDGED = 3
_IP_PKTINFO = 8
_PACKET_INFO = struct.Struct("I4s4s")


@dataclass(frozen=True, slots=True)
class DiscoveryReply:
    """The fields of a GVCP discovery acknowledgement."""

    vendor: str
    model: str
    serial: str
    address: IPv4Address
    interface: str
    """The host's network interface that received the reply."""

    @property
    def is_on_host_subnet(self) -> bool:
        return any(
            self.address in host_address.network
            for host_address in get_host_addresses().get(self.interface, ())
        )


def get_host_addresses() -> dict[str, list[IPv4Interface]]:
    addresses: dict[str, list[IPv4Interface]] = {}
    for label, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family == socket.AF_INET:
                interface = label.partition(":")[0]  # eth0:avahi is an address of eth0
                addresses.setdefault(interface, []).append(IPv4Interface((entry.address, entry.netmask)))
    return addresses


def discover_cameras(address: IPv4Address | None = None, timeout_s: float = 1.0) -> Iterator[DiscoveryReply]:
    """Yield each camera that replies within `timeout_s`, asking `address` or broadcasting on every interface.

    The protocol allows a camera one second to reply.
    """
    deadline_s = time.monotonic() + timeout_s
    reported_cameras = set()
    with socket.socket(type=socket.SOCK_DGRAM) as udp_socket:
        udp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        udp_socket.setsockopt(socket.IPPROTO_IP, _IP_PKTINFO, 1)
        while (remaining_s := deadline_s - time.monotonic()) > 0:
            _send_request(udp_socket, address)
            while (
                select.select([udp_socket], [], [], min(remaining_s, 0.25))[0]
                and time.monotonic() < deadline_s
            ):
                reply, ((_, _, packet_info),), _, _ = udp_socket.recvmsg(
                    1024, socket.CMSG_SPACE(_PACKET_INFO.size)
                )
                camera = parse_reply(reply, socket.if_indextoname(_PACKET_INFO.unpack(packet_info)[0]))
                if camera and (camera.serial, camera.address) not in reported_cameras:
                    reported_cameras.add((camera.serial, camera.address))
                    yield camera


def _send_request(udp_socket: socket.socket, address: IPv4Address | None) -> None:
    if address:
        with suppress(OSError):  # no route while the link is down
            udp_socket.sendto(_REQUEST, (str(address), _PORT))
        return
    for interface, addresses in get_host_addresses().items():
        for host_address in addresses:
            with suppress(OSError):  # the interface is down
                packet_info = _PACKET_INFO.pack(
                    socket.if_nametoindex(interface), host_address.ip.packed, bytes(4)
                )
                udp_socket.sendmsg(
                    [_REQUEST], [(socket.IPPROTO_IP, _IP_PKTINFO, packet_info)], 0, ("<broadcast>", _PORT)
                )


def parse_reply(reply: bytes, interface: str) -> DiscoveryReply | None:
    if len(reply) < _REPLY.size:
        return None
    status, address, *names = _REPLY.unpack_from(reply)
    vendor, model, serial = map(decode_device_string, names)
    camera = DiscoveryReply(vendor, model, serial, IPv4Address(address), interface)
    return camera if status == _ACKNOWLEDGED else None


def locate_camera(config: GigeCamera) -> DiscoveryReply:
    for camera in discover_cameras(config.address):
        if config.serial in (None, camera.serial):
            return camera
        if config.address:
            raise DeviceLost(
                f"the camera at {config.address} is {camera.serial}, not {config.serial}; "
                "remove address to find it by its serial number"
            )
    raise make_not_found_error(config)


def make_not_found_error(config: GigeCamera) -> DeviceLost:
    return DeviceLost(f"{config.name} is not found; check its power and cable, then run `rtfuse doctor`")
