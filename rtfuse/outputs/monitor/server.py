"""The monitor's HTTP server, which runs on its own thread."""

from __future__ import annotations

import logging
import socket
import traceback
from contextlib import suppress

from aiohttp import web
from aiohttp.http import HttpProcessingError

from rtfuse.config.operator import MonitorConfig
from rtfuse.outputs.access import Credentials, format_server_url, open_listener
from rtfuse.outputs.monitor.access_control import AccessControl
from rtfuse.outputs.monitor.api import MonitorApi, convert_errors_to_json, validate_query
from rtfuse.outputs.monitor.video import VideoFeeds
from rtfuse.protocols import Reporter
from rtfuse.runtime.threads import ServerThread

MAX_OTHER_CONNECTIONS = 256
"""The limit on connections that carry no live video."""

_MAX_REQUEST_BYTES = 16 << 10
_IDLE_TIMEOUT_S = 30.0
_PRUNE_INTERVAL_S = 0.1
_CLIENT_ERRORS = (HttpProcessingError, web.RequestPayloadError, ConnectionError)


class _UniqueTracebackFilter(logging.Filter):
    """Logs each distinct traceback once, and none for client errors, so a client cannot flood the log."""

    def __init__(self) -> None:
        super().__init__()
        self._logged_signatures: set[tuple[object, ...]] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        _, error, trace = record.exc_info or (None, None, None)
        signature = (type(error), *((frame.f_code, line) for frame, line in traceback.walk_tb(trace)))
        is_new = signature not in self._logged_signatures
        self._logged_signatures.add(signature)
        return is_new and not isinstance(error, _CLIENT_ERRORS)


_http_log = logging.getLogger(f"{__name__}.http")
_http_log.addFilter(_UniqueTracebackFilter())


class MonitorServer(ServerThread):
    """Serves `api`. `url` is set on entering."""

    url: str

    def __init__(
        self,
        config: MonitorConfig,
        credentials: Credentials | None,
        api: MonitorApi,
        feeds: VideoFeeds,
        reporter: Reporter,
    ) -> None:
        super().__init__("monitor", reporter)
        self._config, self._credentials = config, credentials
        self._api, self._feeds = api, feeds

    def __enter__(self) -> MonitorServer:
        self._listener = open_listener("monitor", self._config.host, self._config.port, self._credentials)
        self.url = format_server_url("http", self._listener, "/")
        # The kernel closes a connection whose peer has accepted no data for this long.
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(_IDLE_TIMEOUT_S * 1e3))
        return super().__enter__()

    def _handle_callback_error(self, error: Exception) -> None:
        _http_log.error("the monitor failed to serve a client", exc_info=error)  # does not stop the rig

    async def _serve(self) -> None:
        access_control = AccessControl(
            self._credentials, self._config.hostnames, self._listener.getsockname()[1]
        )
        app = web.Application(
            middlewares=[convert_errors_to_json, access_control.authorize_request, validate_query],
            client_max_size=_MAX_REQUEST_BYTES,
        )
        app.on_response_prepare.append(access_control.add_headers)
        app.add_routes(self._api.get_routes())
        runner = web.AppRunner(
            app, access_log=None, logger=_http_log, keepalive_timeout=_IDLE_TIMEOUT_S, shutdown_timeout=0.1
        )
        await runner.setup()
        assert runner.server is not None
        try:
            await web.SockSite(runner, self._listener).start()
            while await self._sleep_unless_stopped(_PRUNE_INTERVAL_S):
                # Abort the oldest, so that idle connections cannot lock out new clients.
                non_video_connections = [
                    connection
                    for connection in runner.server.connections
                    if connection not in self._feeds.connections
                ]
                _abort_connections(non_video_connections[:-MAX_OTHER_CONNECTIONS])
        finally:
            _abort_connections(runner.server.connections)
            await runner.cleanup()


def _abort_connections(connections: list[web.RequestHandler]) -> None:
    """Shut the sockets down. `close` would wait for a stalled peer, and would not interrupt `sendfile`."""
    for connection in connections:
        if connection.transport:
            with suppress(OSError):
                connection.transport.get_extra_info("socket").shutdown(socket.SHUT_RDWR)
