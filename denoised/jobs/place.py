"""Where one of a job's files is kept. A file is named by its image's index, by `state_name`, or as an edit's input."""

import re
from collections.abc import Mapping
from typing import NamedTuple

REDIS_STORE = "redis"  # The id of the one store that every process can reach.
INPUT_NAMES = ("source", "mask")
STATE_PREFIX = "state:"


_PLACE = re.compile(rb"([\w-]+) ([\w-]+) (\d{1,12}) (\d{1,12})")


class Place(NamedTuple):
    store: str
    object: str
    start: int
    length: int

    def __str__(self) -> str:
        return f"{self.store} {self.object} {self.start} {self.length}"

    @property
    def end(self) -> int:
        return self.start + self.length


def parse_places[Key](texts: Mapping[Key, bytes | None]) -> dict[Key, Place]:
    """Those that are missing or damaged are left out."""
    matches = {key: _PLACE.fullmatch(text) for key, text in texts.items() if text}
    return {key: Place(m[1].decode(), m[2].decode(), int(m[3]), int(m[4])) for key, m in matches.items() if m}


def state_name(index: int) -> str:
    return f"{STATE_PREFIX}{index}"
