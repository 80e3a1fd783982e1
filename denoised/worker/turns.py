"""Which of a worker's models goes next: the one that has had the least time (start-time fair queueing).

So a small model's job waits for one turn of a large model, and not for one between each two of its own steps.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence


class Turns:
    def __init__(self) -> None:
        self._seconds_had: defaultdict[Hashable, float] = defaultdict(float)
        self._clock = 0.0

    def next_of[Taker: Hashable](self, waiting: Sequence[Taker]) -> Taker:
        for taker in waiting:  # Time spent idle earns nothing.
            self._seconds_had[taker] = max(self._seconds_had[taker], self._clock)
        chosen = min(waiting, key=self._seconds_had.__getitem__)
        self._clock = self._seconds_had[chosen]
        return chosen

    def charge(self, taker: Hashable, seconds: float) -> None:
        self._seconds_had[taker] += seconds
