"""Compares ways of doing something in one process."""

import statistics
import time


def alternate(ways, repeats=15):
    """The median seconds of each function in the dict `ways`. They take turns, after a call to compile."""
    seconds = {name: [] for name in ways}
    for _ in range(repeats + 1):
        for name, way in ways.items():
            start = time.perf_counter()
            way()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}
