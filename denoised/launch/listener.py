"""The API's socket."""

import errno
import ipaddress
import socket

from denoised.errors import UserError
from denoised.settings import Settings


def listen(settings: Settings) -> socket.socket:
    host, port = settings.host.strip("[]"), settings.port
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first.
        if not settings.needs_keys and not ipaddress.ip_address(address[0]).is_loopback:
            raise UserError(
                f"listening on {host} would let anyone in; first set a key, as in"
                " `export DENOISED_API_KEYS=$(openssl rand -hex 24)`"
            )
        return socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"port {port} is in use; stop what is using it, or choose another with --port") from error
        raise UserError(f"cannot listen on {host}:{port} ({error.strerror}); check --host and --port") from error


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
