"""Encoding compared with plain PyAV, and the RTSP server with gst-rtsp-server on the same packets.

Pass any of encode, latency, serving and rig to run only those. The comparison needs PyGObject, from
PyPI or Debian, and Debian's gir1.2-gst-rtsp-server-1.0.
"""

import gc
import itertools
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from fractions import Fraction

import av
import cv2
import numpy as np

import rtfuse
from benchmarks.harness import get_data_directory, print_report
from rtfuse.config import RigConfig
from rtfuse.config.outputs import RtspConfig
from rtfuse.encode.encoder import Encoder
from rtfuse.encode.selection import open_codec
from rtfuse.encode.yuv import YuvConverter
from rtfuse.evaluate.timing import keep_allocator_warm, time_interleaved
from rtfuse.formats.video import VideoReader
from rtfuse.imaging.colour import to_grey
from rtfuse.outputs.rtsp.server import RtspServer
from rtfuse.pipeline.health import HealthTracker
from rtfuse.runtime.channels import Channel
from tests.support.outputs import (
    X264,
    decode_packets,
    make_fused_frame,
    make_numbered_image,
    read_image_number,
)
from tests.support.rtsp import RtspClient
from tests.support.waiting import wait_until

SIZE_WH = (1280, 1024)
RATE_HZ = 60
CLIENT_COUNT = 20


def load_video_images():
    """Return real video frames, upscaled and with sensor noise added, ordered forward and then backward."""
    video = VideoReader(get_data_directory() / "video/plaza/vis.mp4")
    noise = np.random.default_rng(0).normal(0, 3, (SIZE_WH[1] + 30, SIZE_WH[0], 3)).astype(np.int16)
    images = [
        cv2.add(cv2.resize(pixels, SIZE_WH), noise[index : index + SIZE_WH[1]], dtype=cv2.CV_8U)
        for index, (_, pixels) in enumerate(itertools.islice(video, 31))
    ]
    return images + images[-2:0:-1]


def iter_paced(items, stop_event):
    start_s = time.monotonic()
    for index, item in enumerate(itertools.cycle(items)):
        if stop_event.wait(start_s + index / RATE_HZ - time.monotonic()):
            return
        yield index, item


@contextmanager
def run_in_background(job):
    stop_event = threading.Event()
    thread = threading.Thread(target=job, args=(stop_event,))
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


@contextmanager
def run_process(command, **options):
    with subprocess.Popen(command.split(), **options) as process:
        try:
            yield process
        finally:
            process.kill()


class GstRtspServer:
    """gst-rtsp-server, in this process like `RtspServer`, so that neither pays for a pipe."""

    def __init__(self, request_keyframe):
        sys.path.append("/usr/lib/python3/dist-packages")
        import gi

        gi.require_versions({"Gst": "1.0", "GstRtspServer": "1.0"})
        from gi.repository import GLib, Gst, GstRtspServer

        Gst.init(None)
        self._wrap_buffer, self._source, self._loop = Gst.Buffer.new_wrapped, None, GLib.MainLoop()
        self._request_keyframe = request_keyframe
        factory = GstRtspServer.RTSPMediaFactory()
        factory.set_shared(True)
        factory.set_launch(
            "( appsrc name=in is-live=true do-timestamp=true format=time "
            "caps=video/x-h264,stream-format=byte-stream,alignment=au ! "
            "h264parse ! rtph264pay name=pay0 config-interval=-1 )"
        )
        factory.connect("media-configure", self._on_media)
        self._server = GstRtspServer.RTSPServer(address="127.0.0.1", service="0")
        self._server.get_mount_points().add_factory("/fused", factory)
        self._server.attach(None)
        self.url = f"rtsp://127.0.0.1:{self._server.get_bound_port()}/fused"

    def __enter__(self):
        threading.Thread(target=self._loop.run, daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self._loop.quit()

    def _on_media(self, factory, media):
        self._source = media.get_element().get_by_name("in")
        self._request_keyframe()

    def write(self, packet):
        if self._source:
            self._source.emit("push-buffer", self._wrap_buffer(packet.data))


@contextmanager
def open_both_servers(request_keyframe):
    server = RtspServer(RtspConfig(port=0), None, HealthTracker(), request_keyframe)
    with server, GstRtspServer(request_keyframe) as peer:
        yield {"rtfuse": server, "gst-rtsp-server": peer}


def summarise_durations(durations_ns):
    return {
        f"p{percentile}_ms": round(float(np.percentile(durations_ns, percentile)) / 1e6, 2)
        for percentile in (50, 99)
    }


def measure_encoding():
    """Time the conversion and encoding of one image on one thread. PyAV uses the same preset."""

    def make_candidates(images, pixel_format):
        codec, converter = open_codec(X264, SIZE_WH, Fraction(RATE_HZ)), YuvConverter(SIZE_WH)
        pyav_context = av.CodecContext.create("libx264", "w")
        pyav_context.width, pyav_context.height, pyav_context.pix_fmt, pyav_context.thread_count = (
            *SIZE_WH,
            "yuv420p",
            1,
        )
        pyav_context.framerate, pyav_context.time_base = Fraction(RATE_HZ), Fraction(1, RATE_HZ)
        pyav_context.options = {"preset": "ultrafast", "tune": "zerolatency", "crf": "23"}
        rtfuse_images, pyav_images = itertools.cycle(images), itertools.cycle(images)
        return {
            "rtfuse": lambda: codec.encode(converter.convert_image(next(rtfuse_images)), 0, keyframe=False),
            "pyav": lambda: pyav_context.encode(av.VideoFrame.from_ndarray(next(pyav_images), pixel_format)),
        }

    images = load_video_images()
    return {
        "bgr": time_interleaved(make_candidates(images, "bgr24")),
        "grey": time_interleaved(make_candidates([to_grey(image) for image in images], "gray")),
    }


def iter_decoded_numbers(url, transport, frame_count):
    """Yield each frame's number as GStreamer decodes it, after skipping the first half second."""
    crop = f"videocrop right={SIZE_WH[0] - 256} bottom={SIZE_WH[1] - 16}"
    command = (
        f"gst-launch-1.0 -q rtspsrc location={url} protocols={transport} latency=0 ! rtph264depay ! "
        f"avdec_h264 max-threads=1 ! {crop} ! video/x-raw,format=I420 ! fdsink sync=false"
    )
    with run_process(command, stdout=subprocess.PIPE) as player:
        for index in range(-RATE_HZ // 2, frame_count):
            planes = np.frombuffer(player.stdout.read(256 * 24), np.uint8).reshape(24, 256)
            if index >= 0:
                yield read_image_number(planes)


def measure_first_frame_ns(url):
    time.sleep(0.2)
    started_ns = time.monotonic_ns()
    with RtspClient(url) as client:
        client.send_request("DESCRIBE")
        client.play()
        assert decode_packets([client.read_packet()])
        return time.monotonic_ns() - started_ns


def measure_latency():
    """Measure the latency from capture to a decoded frame at a client, alternating between the servers."""
    images, captured_ns, samples = load_video_images(), {}, {}

    def feed_frames(stop_event):
        for index, image in iter_paced(images, stop_event):
            numbered_image = image.copy()
            numbered_image[:16, :256] = make_numbered_image(index)[:16, :, None]
            captured_ns[index] = time.monotonic_ns()
            encoder.write(make_fused_frame(numbered_image, captured_ns[index], RATE_HZ))

    with (
        Encoder(X264, HealthTracker(), Channel()) as encoder,
        open_both_servers(encoder.request_keyframe) as servers,
        run_in_background(feed_frames),
    ):
        for _, transport, (name, server) in itertools.product(range(5), ("tcp", "udp"), servers.items()):
            encoder.packets.subscribe(server.write)
            for number in iter_decoded_numbers(server.url, transport, RATE_HZ):
                samples.setdefault(f"{transport} {name}", []).append(
                    time.monotonic_ns() - captured_ns[number]
                )
            encoder.packets.unsubscribe(server.write)
        encoder.packets.subscribe(servers["rtfuse"].write)
        samples["joining rtfuse"] = [measure_first_frame_ns(servers["rtfuse"].url) for _ in range(8)]
    return {name: summarise_durations(durations) for name, durations in samples.items()}


def run_clients(connection, counts):
    """Run the clients, half over TCP and half over UDP. They share one process and do not decode."""

    def count_packets(index):
        options = {"rtsp_transport": ("tcp", "udp")[index % 2], "fpsprobesize": "0"}
        with av.open(url, options=options) as container:
            for _ in container.demux():
                counts[index] += 1

    os.nice(10)
    connection.send("ready")
    url = connection.recv()
    for index in range(CLIENT_COUNT):
        threading.Thread(target=count_packets, args=(index,)).start()
        time.sleep(0.1)


class ClientProcess:
    def __enter__(self):
        context = multiprocessing.get_context("spawn")
        self._connection, child_connection = context.Pipe()
        self._counts = context.RawArray("q", CLIENT_COUNT)
        self._process = context.Process(target=run_clients, args=(child_connection, self._counts))
        self._process.start()
        self._connection.recv()
        return self

    def __exit__(self, *exc_info):
        self._process.kill()
        self._process.join()

    def connect_clients(self, url):
        self._connection.send(url)
        wait_until(lambda: self.get_frame_counts().min() > RATE_HZ // 2)

    def get_frame_counts(self):
        return np.array(self._counts)


def measure_serving():
    """Measure the CPU load of each server alone, with CLIENT_COUNT clients."""
    codec, converter = open_codec(X264, SIZE_WH, Fraction(RATE_HZ)), YuvConverter(SIZE_WH)
    packets = [
        codec.encode(converter.convert_image(image), 0, not index)[0]
        for index, image in enumerate(load_video_images())
    ]
    results = {"mbps": round(sum(len(packet.data) for packet in packets) * 8 / 1e6, 1)}
    with open_both_servers(lambda: None) as servers:
        for name, server in servers.items():

            def feed_frames(stop_event, server=server):
                for _, packet in iter_paced(packets, stop_event):
                    server.write(replace(packet, captured_ns=time.monotonic_ns()))

            with run_in_background(feed_frames), ClientProcess() as clients:
                clients.connect_clients(server.url)
                initial_counts, cpu_s = clients.get_frame_counts(), time.process_time()
                time.sleep(3)
                results[name] = {
                    "percent_of_a_core": round((time.process_time() - cpu_s) / 3 * 100, 1),
                    "slowest_viewer_fps": round(
                        float((clients.get_frame_counts() - initial_counts).min() / 3), 1
                    ),
                }
    return results


def measure_rigs():
    """Measure the whole pipeline while CLIENT_COUNT clients connect and play on the same cores."""

    def make_camera_pair(rate_hz):
        sizes = {"thermal": (640, 512), "visible": SIZE_WH}
        return {role: {"kind": "simulated", "size": size, "rate_hz": rate_hz} for role, size in sizes.items()}

    return {
        "polar 24 fps": measure_rig({"polar": {"kind": "simulated", "size": (2448, 2048), "rate_hz": 24}}),
        **{f"thermal and visible {rate} fps": measure_rig(make_camera_pair(rate)) for rate in (30, 60)},
    }


def measure_rig(cameras):
    config = RigConfig.model_validate({"cameras": cameras, "rtsp": {"port": 0}})
    with ClientProcess() as clients, rtfuse.open_rig(config) as rig:
        gc.freeze()  # as in `rtfuse run`, like the switch interval
        time.sleep(3)
        idle_status = rig.status()
        clients.connect_clients(rig.urls[0])
        initial_counts, connected_status = clients.get_frame_counts(), rig.status()
        time.sleep(6)
        min_frame_count, final_status = (clients.get_frame_counts() - initial_counts).min(), rig.status()
    return {
        "frames_fused_while_watched": final_status["frames_fused"] - connected_status["frames_fused"],
        "frames_at_slowest_viewer": int(min_frame_count),
        "dropped_so_far": {
            "alone": idle_status["dropped"],
            "joined": connected_status["dropped"],
            "watched": final_status["dropped"],
        },
        "latency_ms": {"alone": idle_status["latency_ms"], "watched": final_status["latency_ms"]},
    }


if __name__ == "__main__":
    keep_allocator_warm()
    cv2.setNumThreads(1)
    sys.setswitchinterval(0.001)
    benchmarks = {
        "encode": measure_encoding,
        "latency": measure_latency,
        "serving": measure_serving,
        "rig": measure_rigs,
    }
    print_report({name: benchmarks[name]() for name in sys.argv[1:] or benchmarks})
