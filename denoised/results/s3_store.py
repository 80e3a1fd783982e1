"""Objects under a prefix in an S3 bucket. Keys, region and endpoint come from the usual AWS_ variables."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta

from obstore.exceptions import BaseError
from obstore.store import S3Store as Bucket

from denoised.errors import UserError
from denoised.results.store import StoreRefuses, StoreUnavailable

_REFUSALS = re.compile(r"<Code>(NoSuchBucket|AccessDenied|InvalidAccessKeyId|SignatureDoesNotMatch|ExpiredToken)<")


class S3Store:
    default_budget: int | None = 2**40

    def __init__(self, bucket: str, prefix: str) -> None:
        self.id = "s3-" + hashlib.sha256(f"{bucket}/{prefix}".encode()).hexdigest()[:8]
        self._url = f"s3://{bucket}/{prefix}"
        _check_variables()
        try:
            self._bucket = Bucket(
                bucket,
                prefix=prefix or None,
                # Plain HTTP is used only with an endpoint that asks for it.
                client_options={"allow_http": True, "connect_timeout": "3s", "timeout": "30s"},
                retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=5)},
            )
        except (BaseError, ValueError) as error:
            raise UserError(f"the S3 store cannot be set up: {_summary(error)}") from error

    def check(self) -> None:
        """A server that is away is waited for, but one that says no will say so again."""
        with suppress(StoreUnavailable):
            try:
                with _reaching():
                    next(iter(self._bucket.list(prefix="nothing", chunk_size=1)), None)
            except StoreRefuses as error:
                raise UserError(
                    f"cannot use {self._url}: {error}; check that the bucket exists, and AWS_ACCESS_KEY_ID and"
                    " AWS_SECRET_ACCESS_KEY, which must be allowed to list, read, write and delete in it"
                ) from error

    def put(self, name: str, contents: bytes) -> None:
        with _reaching():
            self._bucket.put(name, contents, use_multipart=False)  # A crash would leave parts that no listing shows.

    def get(self, name: str, start: int, length: int) -> bytes:
        with _reaching(), suppress(FileNotFoundError):
            return bytes(self._bucket.get_range(name, start=start, length=length))
        return b""

    def delete(self, names: Sequence[str]) -> None:
        with _reaching():
            self._bucket.delete(list(names))

    def names(self) -> Iterator[str]:
        with _reaching():
            for page in self._bucket.list(chunk_size=1000):
                yield from (entry["path"] for entry in page)

    def room(self) -> None:
        return None


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError) as error:
        if refusal := _REFUSALS.search(str(error)):
            raise StoreRefuses(f"the server answers {refusal[1]}") from error
        raise StoreUnavailable(_summary(error)) from error


def _check_variables() -> None:
    """obstore panics at its first request on values that do not fit in one."""
    for name, value in os.environ.items():
        if name.startswith("AWS_ENDPOINT") and not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", value, re.ASCII):
            raise UserError(f"{name} must be a whole URL, such as http://127.0.0.1:9000")
        if name in ("AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION") and not re.fullmatch(r"[!-~]*", value):
            raise UserError(f"{name} has a space or another stray character in it")


def _summary(error: Exception) -> str:
    return " ".join(str(error).partition("\n\n")[0].split())
