"""Compares ways of doing something in one process."""

import statistics
import timeit


def alternate(ways, turns=7, calls=5):
    """The median seconds of each function in the dict `ways`.

    They take turns of several calls, as rounds follow one another. The first of a turn is not counted.
    """
    seconds = {name: [] for name in ways}
    for _ in range(turns):
        for name, way in ways.items():
            seconds[name] += timeit.repeat(way, number=1, repeat=1 + calls)[1:]
    return {name: statistics.median(times) for name, times in seconds.items()}
