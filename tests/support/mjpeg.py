"""A loopback HTTP camera that sends MJPEG."""

import itertools
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _MjpegHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        camera = self.server
        if camera.status != 200:
            self.send_error(camera.status)
            return
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        start_s = time.monotonic()
        with suppress(ConnectionError):
            for index in itertools.count():
                jpeg = camera.make_jpeg(index)
                header = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(jpeg)
                self.wfile.write(header + jpeg + b"\r\n")
                time.sleep(max(start_s + (index + 1) / camera.rate_hz - time.monotonic(), 0))

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_mjpeg(make_jpeg, rate_hz=10, status=200):
    """Yield a server that sends `make_jpeg(index)` at its `url`. `make_jpeg` and `status` may be changed."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _MjpegHandler) as server:
        server.make_jpeg, server.rate_hz, server.status = make_jpeg, rate_hz, status
        server.url = f"http://127.0.0.1:{server.server_port}/video"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
