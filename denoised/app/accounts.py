"""The accounts that a key can belong to: each key of DENOISED_API_KEYS, and those of the accounts file."""

import hashlib
import re
import tomllib
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, StringConstraints, ValidationError

from denoised.errors import UserError
from denoised.settings import Bytes

OPEN_OWNER = "local"

# Anything else could not be sent in a header.
Key = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[!-~]+$")]


def _listed(keys: Any) -> Any:
    return [keys] if isinstance(keys, str) else keys


class Account(NamedTuple):
    owner: str  # What Redis knows it by.
    label: str  # What metrics call it.
    sees_all_usage: bool = True
    max_queued: int | None = None
    max_stored_bytes: int | None = None


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    keys: Annotated[list[Key], BeforeValidator(_listed)] = Field(description="a list of quoted keys with no spaces")
    max_queued: PositiveInt | None = Field(None, description="a number of evaluations")
    max_stored_bytes: Bytes | None = Field(None, description='a size, such as "200GB"')
    sees_all_usage: bool = Field(False, description="true or false")


@cache
def owner_of_key(key: str) -> str:
    """For a key that is an account of its own. The hash is slow, so that a copy of Redis gives no weak key away."""
    return hashlib.pbkdf2_hmac("sha256", key.encode(), b"denoised owner", 100_000).hex()[:16]


def accounts_of_keys(keys: list[str]) -> dict[str, Account]:
    """Other callers may see a label, so it has only as much of the hash as tells the keys apart."""
    owners = {key: owner_of_key(key) for key in keys}
    length = next(n for n in range(4, 17) if len({owner[:n] for owner in owners.values()}) == len(owners))
    return {key: Account(owner, f"key-{owner[:length]}") for key, owner in owners.items()}


def parse_accounts(contents: bytes, others: dict[str, Account]) -> dict[str, Account]:
    """By key, with `others`. Raises UserError, whose message holds no key."""
    try:
        document = tomllib.loads(contents.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise UserError("it is not UTF-8 text") from error
    except tomllib.TOMLDecodeError as error:
        raise UserError(f'it is not TOML: {error}; keys and sizes need quotes, as in "200GB"') from error
    tables = document.get("accounts")
    if document.keys() != {"accounts"} or not tables or not isinstance(tables, dict):
        raise UserError('it must hold only tables such as [accounts.shop] with keys = ["…"], and at least one')
    accounts = dict(others)
    for name, table in tables.items():
        entry = _entry(name, table)
        account = Account(name, name, entry.sees_all_usage, entry.max_queued, entry.max_stored_bytes)
        for key in entry.keys:
            if accounts.setdefault(key, account) is not account:
                holder = "DENOISED_API_KEYS" if key in others else f"account {accounts[key].label}"
                raise UserError(f"account {name} has a key that is also in {holder}; keep it in one place")
    return accounts


def _entry(name: str, table: Any) -> _Entry:
    if not re.fullmatch(r"[\w.@-]{1,64}", name):
        raise UserError(f"account {name!r:.80} needs a name of up to 64 letters, digits and . _ - @")
    if re.fullmatch(rf"{OPEN_OWNER}|key-[0-9a-f]{{4,}}|[0-9a-f]{{16}}", name):
        raise UserError(f"account {name} needs another name: that kind is kept for callers who have no account")
    try:
        return _Entry.model_validate(table)
    except ValidationError as error:
        faults = dict.fromkeys(_explain(fault) for fault in error.errors())
        raise UserError(f"account {name} {'; it '.join(faults)}") from None


def _explain(fault: Mapping[str, Any]) -> str:
    field = str(fault["loc"][0]) if fault["loc"] else "keys"
    if field in _Entry.model_fields:
        return f"needs {field} to be {_Entry.model_fields[field].description}"
    if isinstance(fault["input"], dict):
        return 'has a table inside it; a name with a dot needs quotes, as in [accounts."shop.com"]'
    return f"has {field!r:.40}, which is not one of {', '.join(_Entry.model_fields)}"
