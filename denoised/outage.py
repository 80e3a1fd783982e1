"""Say once that something is being waited for, however often it is tried."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


class Outage:
    def __init__(self, of: str) -> None:
        self._of = of
        self._kind: type[Exception] | None = None

    @property
    def is_on(self) -> bool:
        return self._kind is not None

    def note(self, error: Exception | None) -> None:
        """The result of the latest try. Another kind of error is logged anew."""
        if error and type(error) is not self._kind:
            log.warning("waiting for %s: %s", self._of, error)
        self._kind = type(error) if error else None

    @contextmanager
    def trying(self, kind: type[Exception]) -> Iterator[None]:
        """Note how the block went. An error of this kind goes no further."""
        try:
            yield
        except kind as error:
            self.note(error)
        else:
            self.note(None)
