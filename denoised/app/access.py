"""Who is calling."""

import hashlib
import logging

from fastapi import Request
from starlette.exceptions import HTTPException

from denoised.app.accounts import OPEN_OWNER, Account, accounts_of_keys, parse_accounts
from denoised.errors import UserError
from denoised.queue.api import Caller
from denoised.settings import Settings

log = logging.getLogger(__name__)

_ANYONE = Account(OPEN_OWNER, OPEN_OWNER)


class Access:
    def __init__(self, settings: Settings) -> None:
        self._is_open, self._file = not settings.needs_keys, settings.accounts_file
        self._of_settings = accounts_of_keys(settings.api_keys)
        self._use(self._of_settings)
        self._last_seen = self._read_file()
        self._load(self._last_seen)

    def reload(self) -> None:
        """A broken edit changes nothing, and is logged once."""
        seen = self._read_file()
        if seen == self._last_seen:
            return
        self._last_seen = seen
        try:
            self._load(seen)
            log.info("read %s: there are %d accounts with keys", self._file, len(self.accounts))
        except UserError as error:
            log.error("%s; the accounts stay as they were", error)

    def account(self, request: Request) -> Account:
        if self._is_open:
            return _ANYONE
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        account = self._by_digest.get(_digest(key.strip().encode("latin-1")))
        if scheme.lower() != "bearer" or not account:
            fault = "the API key is not known" if scheme.lower() == "bearer" else "an API key is needed"
            raise HTTPException(401, f"{fault}; send `Authorization: Bearer <key>`", {"WWW-Authenticate": "Bearer"})
        return account

    def owner(self, request: Request) -> Caller:
        return Caller(self.account(request).owner)

    def reader(self, request: Request) -> Caller:
        """A job's token reads that job, and can do nothing else."""
        if not self._is_open and request.scope["query_string"] and (token := request.query_params.get("token")):
            return Caller(token=token)
        return self.owner(request)

    def _read_file(self) -> bytes | str | None:
        """Its contents, or why it cannot be read. None if there is no file."""
        try:
            return self._file.expanduser().read_bytes() if self._file else None
        except OSError as error:
            return str(error.strerror)

    def _load(self, seen: bytes | str | None) -> None:
        try:
            if isinstance(seen, str):
                raise UserError(seen)
            if seen is not None:
                self._use(parse_accounts(seen, self._of_settings))
        except UserError as error:
            raise UserError(f"cannot use the accounts file {self._file}: {error}") from error

    def _use(self, by_key: dict[str, Account]) -> None:
        self._by_digest = {_digest(key.encode()): account for key, account in by_key.items()}
        self.accounts = [_ANYONE] if self._is_open else list(dict.fromkeys(by_key.values()))
        self.owners_in_file = {key: account.owner for key, account in by_key.items() if key not in self._of_settings}


def _digest(key: bytes) -> bytes:
    """Keys are looked up by it, so the time taken says nothing about them."""
    return hashlib.sha256(key).digest()
