"""Run the application under uvicorn."""

import asyncio
import logging
import resource
import signal
import socket

import uvicorn
from fastapi import FastAPI

from denoised.app.service import CLOSING_GRACE_SECONDS, Service

log = logging.getLogger(__name__)

FEW_OPEN_FILES = 4096


class _Server(uvicorn.Server):
    service: Service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.service.begin_closing()
        for server in self.servers:
            server.close()
        await asyncio.sleep(0.1)  # A connection accepted just now would be closed with its request unread.
        await super().shutdown(sockets)


def run(app: FastAPI, listener: socket.socket) -> None:
    _raise_open_file_limit()
    config = uvicorn.Config(
        app,
        access_log=False,  # URLs carry tokens.
        log_config=None,
        log_level="warning",
        proxy_headers=False,
        server_header=False,
        ws="none",
        timeout_keep_alive=75,  # Longer than a proxy's, so that the proxy is the one to close.
        timeout_graceful_shutdown=CLOSING_GRACE_SECONDS + 5,
    )
    server = _Server(config)
    server.service = app.state.service
    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises the signal again once it has shut down.
        signal.signal(number, server.handle_exit)
    server.run([listener])


def _raise_open_file_limit() -> None:
    """Each waiting client holds a file. At the limit, the event loop resets new connections and logs nothing."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    if hard < FEW_OPEN_FILES:
        log.warning("fewer than %d clients can connect at once; raise the hard limit on open files (ulimit -Hn)", hard)
