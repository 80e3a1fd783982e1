"""Time rivals in alternation, so that a busy moment of the machine falls on all alike."""

import statistics
import time


def median_seconds(rivals, rounds=10, repeats=3, warm_ups=3):
    for run in [*rivals.values()] * warm_ups:
        run()
    times = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, run in rivals.items():
            for _ in range(repeats):
                began = time.perf_counter()
                run()
                times[name].append(time.perf_counter() - began)
    return {name: statistics.median(taken) for name, taken in times.items()}
