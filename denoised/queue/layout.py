"""What Python and the Lua scripts must agree on about the data in Redis. `lua/shared/keys.lua` has the other keys."""

import json
from typing import Any

FORMAT = 2
FORMAT_KEY = "denoised:format"
CHANGES_CHANNEL = "denoised:changes"
WAKE_CHANNEL = "denoised:wake"
OBJECT_PREFIX = "denoised:object:"

# RQ needs a call in every job. Workers never make this one, and the request is the job's description.
DRAWING_PAYLOAD = json.dumps(["denoised.draw", None, [], {}])

WEBHOOK_QUEUE = "denoised-webhooks"
SLOW_WEBHOOK_QUEUE = "denoised-slow-webhooks"
SLOW_SUFFIX = "-slow"  # Of a delivery's id there.
DELIVERY_FUNCTION = "denoised.webhooks.delivery.deliver"
RETRY_GAPS = [3, 10, 30, 120, 600, 1800, 2 * 3600, 5 * 3600, 10 * 3600, 24 * 3600]
DELIVERY_OPTIONS: dict[str, Any] = {"timeout": 15, "result_ttl": 0, "failure_ttl": 2 * 24 * 3600}

# A delivery's RQ job, as `Queue.enqueue` would store it.
DELIVERY = {
    "func": DELIVERY_FUNCTION,
    "fields": {
        "origin": WEBHOOK_QUEUE,
        "status": "queued",
        "retries_left": len(RETRY_GAPS),
        "retry_intervals": json.dumps(RETRY_GAPS),
        **DELIVERY_OPTIONS,
    },
}


def queue_name(version: str, owner: str) -> str:
    """With no slash, which rq-dashboard's URLs cannot hold."""
    return f"{version}:{owner}"
