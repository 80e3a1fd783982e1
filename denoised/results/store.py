"""The interface of a result store: named objects that are written once and read in pieces."""

from collections.abc import Iterator, Sequence
from typing import Protocol


class StoreUnavailable(Exception):
    """Waiting may mend it. The message is for the log; `public_cause` may be shown to callers."""

    public_cause = "the result store cannot be reached"


class StoreFull(StoreUnavailable):
    public_cause = "the result store is full"


class StoreRefuses(StoreUnavailable):
    public_cause = "the result store refuses this service's key or bucket"


class OtherStore(StoreUnavailable):
    public_cause = "the job's files are in another result store than the one now in DENOISED_RESULTS_URL"


class ObjectMissing(Exception):
    """The store answers, and does not have those bytes."""


class Store(Protocol):
    """Every method may block, may be called from several threads, and may raise StoreUnavailable."""

    id: str  # The same in every process that has the same store, whatever its URL there.
    default_budget: int | None  # None for a share of its room.

    def put(self, name: str, contents: bytes) -> None:
        """Once it returns, the object outlasts a power cut."""

    def get(self, name: str, start: int, length: int) -> bytes:
        """Fewer bytes, or none, if the object is short or missing."""

    def delete(self, names: Sequence[str]) -> None:
        """Those that do not exist are ignored."""

    def names(self) -> Iterator[str]: ...

    def room(self) -> int | None:
        """How many more bytes it takes, if it can tell."""
