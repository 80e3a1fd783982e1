"""Requests that wait out a busy or restarting server."""

import logging
import math
import threading
import time
from typing import Any

import httpx

from denoised.errors import UserError

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 600  # For a server that does not answer. One that says Retry-After is waited for.
QUIET_SECONDS = 30


class Stopped(Exception):
    """The run is ending, so the request was given up."""


class Unacceptable(UserError):
    """The server has refused this one request for what it says."""


class Connection:
    def __init__(self, url: str, key: str | None) -> None:
        self.url = url if "://" in url else f"http://{url}"
        headers = {"Authorization": f"Bearer {key}".encode()} if key else {}
        try:
            self.http = httpx.Client(base_url=self.url, headers=headers, timeout=30)  # type: ignore[arg-type]
        except httpx.InvalidURL as error:
            raise UserError(f"--url {url} is not an address ({error})") from error
        self.stopping = threading.Event()
        self._has_answered = False
        self._complained_at = -math.inf

    def send(self, method: str, path: str, *, may_be_gone: bool = False, **options: Any) -> httpx.Response:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                response = self.http.request(method, path, **options)
            except httpx.TransportError as error:
                if not self._has_answered or time.monotonic() > deadline:
                    raise UserError(
                        f"cannot reach {self.url} ({error}); start `denoised serve`, or give --url"
                    ) from error
                self._pause(1, str(error))
                continue
            self._has_answered = True
            if response.is_success or (may_be_gone and response.status_code == 404):
                return response
            retry_after = response.headers.get("retry-after", "")
            if response.status_code in (429, 503) and retry_after.isdecimal():
                deadline = time.monotonic() + PATIENCE_SECONDS
                self._pause(int(retry_after), _detail(response))
            elif response.status_code in (502, 503, 504) and time.monotonic() < deadline:
                self._pause(1, _detail(response))  # A proxy, whose server is away.
            elif response.status_code == 422:
                raise Unacceptable(_detail(response))
            else:
                advice = " (give --key, or set DENOISED_API_KEY)" if response.status_code == 401 else ""
                raise UserError(_detail(response) + advice)

    def complain(self, message: str) -> None:
        """Log it, unless something was logged of late."""
        if time.monotonic() - self._complained_at > QUIET_SECONDS:
            self._complained_at = time.monotonic()
            log.warning("%s", message)

    def _pause(self, seconds: float, reason: str) -> None:
        self.complain(f"waiting for the server: {reason}")
        if self.stopping.wait(seconds):
            raise Stopped


def _detail(response: httpx.Response) -> str:
    if response.headers.get("content-type") == "application/problem+json":
        return response.json()["detail"]
    return f"{response.url} answered {response.status_code} {response.reason_phrase}"
