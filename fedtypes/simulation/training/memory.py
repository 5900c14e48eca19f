"""How much memory a run holds, to show a leak as a curve."""

import contextlib
import mmap
import sys
import tracemalloc
from pathlib import Path

import numpy as np


class MemoryMeter:
    """Measures the resident memory, and the NumPy buffers that were made since `start` and still live."""

    def __init__(self) -> None:
        self._is_tracer = False

    def start(self) -> None:
        """Call it after the first round: following the compiler's allocations would be very slow."""
        if not tracemalloc.is_tracing():
            tracemalloc.start()
            self._is_tracer = True

    def measure(self) -> dict[str, int]:
        if not tracemalloc.is_tracing():
            return _resident()
        only_numpy = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        buffers = tracemalloc.take_snapshot().filter_traces([only_numpy]).traces
        sizes = {"live_buffers": len(buffers), "live_buffer_bytes": sum(trace.size for trace in buffers)}
        return _resident() | sizes

    def close(self) -> None:
        if self._is_tracer:
            tracemalloc.stop()


def _resident() -> dict[str, int]:
    with contextlib.suppress(OSError):
        return {"resident_bytes": int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE}
    if sys.platform == "win32":
        return {}
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"peak_resident_bytes": peak if sys.platform == "darwin" else peak * 1024}
