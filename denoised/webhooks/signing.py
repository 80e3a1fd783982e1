"""Signatures as Standard Webhooks specifies them: https://www.standardwebhooks.com."""

import base64
import binascii
import hmac

from denoised.errors import UserError
from denoised.settings import Settings

FEWEST_KEY_BYTES = 16


def check_secret(settings: Settings) -> None:
    if settings.webhook_hosts:
        key_of(settings.webhook_secret)


def key_of(secret: str | None) -> bytes:
    try:
        encoded = (secret or "").strip().removeprefix("whsec_")
        key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except binascii.Error, ValueError:
        key = b""
    if len(key) < FEWEST_KEY_BYTES:
        raise UserError(
            f"webhooks need DENOISED_WEBHOOK_SECRET to be whsec_ and at least {FEWEST_KEY_BYTES} bytes in base64, as in"
            " `export DENOISED_WEBHOOK_SECRET=whsec_$(openssl rand -base64 32)`"
        )
    return key


def signed_headers(key: bytes, message_id: str, timestamp: int, body: bytes) -> dict[str, str]:
    signature = hmac.digest(key, f"{message_id}.{timestamp}.".encode() + body, "sha256")
    return {
        "webhook-id": message_id,
        "webhook-timestamp": str(timestamp),
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }
