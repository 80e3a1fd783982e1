"""What a client's headers ask for: to wait, and to get a picture."""

import re

from fastapi import Request

from denoised.app.service import service_of
from denoised.errors import UserError

PREFER_PARAMETER = {
    "name": "Prefer",
    "in": "header",
    "description": "`wait` or `wait=seconds`: answer once the job has ended, or that time is up.",
    "schema": {"type": "string"},
}


def wait_seconds(request: Request) -> float | None:
    """RFC 7240's `wait`. Without a number, it is the longest allowed."""
    preferences = ",".join(request.headers.getlist("prefer"))
    match = re.search(r"(?:^|[,;])\s*wait\s*(?:=([^,;]*))?(?:$|[,;])", preferences, re.IGNORECASE)
    if not match:
        return None
    longest = service_of(request).settings.max_wait_seconds
    if match[1] is None:
        return longest
    number = match[1].strip(' "')
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", number) or float(number) > longest:
        raise UserError(f"Prefer: wait={number!r:.40} must be a number of seconds from 0 to {longest:g}")
    return float(number)


def wants_picture(request: Request) -> bool:
    """Whether `Accept` names a PNG, and ranks it above JSON."""
    weights = {}
    for entry in request.headers.get("accept", "").lower().split(","):
        weight = re.search(r";\s*q=([01](\.[0-9]*)?)", entry)
        weights[entry.partition(";")[0].strip()] = float(weight[1]) if weight else 1.0
    if all(kind.startswith("image/") for kind in weights) and not weights.keys() & {"image/png", "image/*"}:
        raise UserError(f"Accept: {next(iter(weights))!r:.40} cannot be met; pictures are image/png")
    return weights.get("image/png", weights.get("image/*", 0)) > weights.get("application/json", 0)
