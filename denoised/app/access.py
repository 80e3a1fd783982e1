"""Who is calling."""

import hashlib
import hmac

from fastapi import Request
from starlette.exceptions import HTTPException

from denoised.queue.api import Caller

OPEN_OWNER = "local"


class Keys:
    def __init__(self, keys: list[str]) -> None:
        self._owners = [(hashlib.sha256(key.encode()).digest(), _owner_name(key)) for key in keys]

    def owner(self, request: Request) -> str:
        if not self._owners:
            return OPEN_OWNER
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        offered = hashlib.sha256(key.strip().encode("latin-1")).digest()
        matches = [owner for digest, owner in self._owners if hmac.compare_digest(digest, offered)]
        if scheme.lower() != "bearer" or not matches:
            fault = "the API key is not known" if scheme.lower() == "bearer" else "an API key is needed"
            raise HTTPException(401, f"{fault}; send `Authorization: Bearer <key>`", {"WWW-Authenticate": "Bearer"})
        return matches[0]

    def reader(self, request: Request) -> Caller:
        """A job's token reads that job, and can do nothing else."""
        if self._owners and request.scope["query_string"] and (token := request.query_params.get("token")):
            return Caller(token=token)
        return Caller(self.owner(request))


def _owner_name(key: str) -> str:
    """What Redis knows a key by. The hash is slow, so that a copy of Redis does not give weak keys away."""
    return hashlib.pbkdf2_hmac("sha256", key.encode(), b"denoised owner", 100_000).hex()[:16]
