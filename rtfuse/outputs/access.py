"""Access control: a server binds only to loopback unless a password is set, outside the rig file."""

from __future__ import annotations

import hmac
import ipaddress
import os
import socket
from dataclasses import dataclass, field
from pathlib import Path

from rtfuse.config.outputs import AccessConfig
from rtfuse.config.secrets import PasswordSource, read_password
from rtfuse.errors import InputError

_PASSWORD_HINT = "set RTFUSE_PASSWORD, or give password_file under [access]"


@dataclass(frozen=True, slots=True)
class Credentials:
    user: str
    password: str = field(repr=False)

    def verify_login(self, user: str, password: str) -> bool:
        return compare_secrets(user, self.user) & compare_secrets(password, self.password)


def compare_secrets(provided: str, expected: str) -> bool:
    """Return whether two strings are equal, in constant time. Accepts any characters."""
    return hmac.compare_digest(
        provided.encode(errors="surrogatepass"), expected.encode(errors="surrogatepass")
    )


def load_credentials(config: AccessConfig) -> Credentials | None:
    """Load the password from the source in `[access]`, RTFUSE_PASSWORD_FILE or RTFUSE_PASSWORD, in order."""
    password = read_password(config)
    if password is None and (path := os.environ.get("RTFUSE_PASSWORD_FILE")):
        password = read_password(PasswordSource(password_file=Path(path)))
    password = password or os.environ.get("RTFUSE_PASSWORD")
    if not password and "user" in config.model_fields_set:
        raise InputError(f"[access] names the user {config.user} but no password; {_PASSWORD_HINT}")
    return Credentials(config.user, password) if password else None


def check_exposure(section: str, host: str, credentials: Credentials | None) -> None:
    if credentials is None and not ipaddress.ip_address(host).is_loopback:
        raise InputError(
            f'[{section}] host = "{host}" can be reached from other machines and needs a password; '
            f"{_PASSWORD_HINT}"
        )


def open_listener(section: str, host: str, port: int, credentials: Credentials | None) -> socket.socket:
    """Open the listening TCP socket for the rig file's `[section]`."""
    check_exposure(section, host, credentials)
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise InputError(
            f"cannot listen on {host} port {port}: {os.strerror(error.errno or 0)}; "
            f"stop what uses it, or change host or port under [{section}]"
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # every connection inherits it
    return listener


def format_server_url(scheme: str, listener: socket.socket, path: str) -> str:
    """Return the URL of `listener`. A wildcard address is replaced by the machine's host name."""
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = socket.gethostname()
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}{path}"
