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
_WAIT = re.compile(r'(?:^|[,;])\s*wait\s*(?:=\s*"?(?P<seconds>[0-9]+(?:\.[0-9]+)?)"?\s*)?(?:$|[,;])', re.IGNORECASE)


def wait_seconds(request: Request) -> float | None:
    """RFC 7240's `wait`, up to the longest allowed. A preference that cannot be met is no error (section 2)."""
    preferences = ",".join(request.headers.getlist("prefer"))
    match = _WAIT.search(preferences)
    if not match:
        return None
    longest = service_of(request).settings.max_wait_seconds
    return min(float(match["seconds"] or longest), longest)


def wants_picture(request: Request) -> bool:
    """Whether `Accept` names a PNG, and ranks it above JSON."""
    weights = {}
    for entry in request.headers.get("accept", "").lower().split(","):
        weight = re.search(r";\s*q=([01](\.[0-9]*)?)", entry)
        weights[entry.partition(";")[0].strip()] = float(weight[1]) if weight else 1.0
    if all(kind.startswith("image/") for kind in weights) and not weights.keys() & {"image/png", "image/*"}:
        raise UserError(f"Accept: {next(iter(weights))!r:.40} cannot be met; pictures are image/png")
    return weights.get("image/png", weights.get("image/*", 0)) > weights.get("application/json", 0)
