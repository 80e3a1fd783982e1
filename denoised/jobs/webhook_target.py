"""Where a webhook may go. The URL is parsed by the library that will call it, so the two cannot disagree."""

import httpx
from pydantic import BaseModel

from denoised.errors import UserError

_DEFAULT_PORTS = {"http": 80, "https": 443}


class Target(BaseModel):
    url: str
    root_path: str  # Of the API that accepted the job, for the URLs in it.


def check_url(text: str, listed_hosts: list[str]) -> httpx.URL:
    """No message quotes more than the host, since the rest may hold a secret."""
    if not listed_hosts:
        raise UserError("webhook cannot be used: the server lists no host in DENOISED_WEBHOOK_HOSTS")
    try:
        url = httpx.URL(text.strip())
        is_valid = url.scheme in _DEFAULT_PORTS and url.host and 0 < port_of(url) < 2**16
    except httpx.InvalidURL, ValueError:
        is_valid = False
    if not is_valid:
        raise UserError("webhook must be a whole http:// or https:// URL")
    if url.userinfo:
        raise UserError("webhook must not hold a user name or password; check its signature instead")
    if not any(_covers(entry, url) for entry in listed_hosts):
        raise UserError(f"webhook goes to {receiver_of(url)!r:.100}, which is not in DENOISED_WEBHOOK_HOSTS")
    return url


def port_of(url: httpx.URL) -> int:
    return _DEFAULT_PORTS[url.scheme] if url.port is None else url.port


def receiver_of(url: httpx.URL) -> str:
    return f"{url.host}:{port_of(url)}"


def _covers(entry: str, url: httpx.URL) -> bool:
    listed = httpx.URL(f"//{entry}")
    return listed.raw_host == url.raw_host and listed.port in (None, port_of(url))
