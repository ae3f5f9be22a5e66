"""The monitor's access control: rejects cross-site requests, and requests without the password."""

from __future__ import annotations

import asyncio
import ipaddress
import secrets
import socket
from collections.abc import Collection

from aiohttp import BasicAuth, web
from aiohttp.typedefs import Handler

from rtfuse.outputs.access import Credentials, compare_secrets

_WRONG_PASSWORD_DELAY_S = 0.5
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; media-src 'self' blob:; img-src 'self' data:; "
    "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class AccessControl:
    def __init__(self, credentials: Credentials | None, hostnames: Collection[str], port: int) -> None:
        hostname = socket.gethostname()
        self._allowed_hostnames = {
            name.lower() for name in ("localhost", hostname, f"{hostname}.local", *hostnames)
        }
        self._credentials = credentials
        # Safari sends no credentials with a WebSocket, so the page sets a cookie that authorizes the video.
        self._cookie_name, self._token = f"rtfuse-{port}", secrets.token_urlsafe()

    @web.middleware
    async def authorize_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._check_origin(request)
        await self._check_password(request)
        response = await handler(request)
        if self._credentials and request.path == "/":
            response.set_cookie(
                self._cookie_name, self._token, httponly=True, samesite="Strict", path="/api/video"
            )
        return response

    @staticmethod
    async def add_headers(_request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_SECURITY_HEADERS)

    def _check_origin(self, request: web.Request) -> None:
        try:
            name = (request.url.host or "").lower()
        except ValueError:
            raise web.HTTPBadRequest(reason="the Host header is malformed") from None
        if name not in self._allowed_hostnames and not _is_ip_address(name):
            raise web.HTTPForbidden(reason="this host name is unknown; add it to hostnames under [monitor]")
        origin = request.headers.get("Origin")
        is_cross_site = origin is not None and origin.partition("://")[2].lower() != request.host.lower()
        is_cross_site |= request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")
        is_page_navigation = request.method == "GET" and request.path == "/"
        if is_cross_site and not is_page_navigation:
            raise web.HTTPForbidden(reason="cross-site requests are rejected")

    async def _check_password(self, request: web.Request) -> None:
        if self._credentials is None:
            return
        if request.path == "/api/video" and compare_secrets(
            request.cookies.get(self._cookie_name, ""), self._token
        ):
            return
        if header := request.headers.get("Authorization"):
            try:
                provided = BasicAuth.decode(header, encoding="utf-8")
            except ValueError:
                provided = BasicAuth("")
            if self._credentials.verify_login(provided.login, provided.password):
                return
            await asyncio.sleep(_WRONG_PASSWORD_DELAY_S)
        challenge = {"WWW-Authenticate": 'Basic realm="rtfuse", charset="UTF-8"'}
        raise web.HTTPUnauthorized(reason="a user and password are needed", headers=challenge)


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
