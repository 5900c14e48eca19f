"""The models of papers, against PyTorch in all its ways. Usage: papers.py [TASK...]

Every way of PyTorch runs once. The fastest then alternates with fedtypes, each run in a process of its own.
"""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile

from paper_models import TASKS
from peers import ENVIRONMENT, HERE
from unseen_models import UNSEEN

REPEATS, ROUNDS = 3, 4


def run(script, *args, **variables):
    command = [sys.executable, HERE / script, *map(str, args)]
    output = subprocess.run(command, env=ENVIRONMENT | variables, stdout=subprocess.PIPE, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def fastest(system, name, **variables):
    """With the lowest peak of memory, since one process tries both layouts and its peak never falls."""
    results = run("run_paper_models.py", system, name, ROUNDS, **variables)
    peak = min(result["peak_mb"] for result in results)
    return min(results, key=lambda result: result["round_s"]) | {"peak_mb": peak}


def measure(name, cache):
    """The first run of fedtypes, PyTorch with threads, and for each alternation both sides."""
    cold = fastest("fedtypes", name, FEDTYPES_CACHE_DIR=cache)
    ways = {way: fastest(way, name) for way in ("torch-processes", "torch-threads", "torch-compile")}
    best = min(ways, key=lambda way: ways[way]["round_s"])
    turns = [
        (fastest("fedtypes", name, FEDTYPES_CACHE_DIR=cache), fastest(best, name)) for _ in range(REPEATS)
    ]
    for ours, theirs in turns:
        if not math.isclose(ours["moved"], theirs["moved"], rel_tol=1e-2):
            sys.exit(f"the systems did not do the same work on {name}: {ours}, {theirs}")
    return cold, ways["torch-threads"], turns


def row(name, peak):
    with tempfile.TemporaryDirectory() as cache:
        cold, threads, turns = measure(name, cache)
    ours, theirs = (
        {
            field: statistics.median(result[field] for result in side)
            for field in ("round_s", "first_round_s", "peak_mb")
        }
        for side in zip(*turns)
    )
    ratio = statistics.median(b["round_s"] / a["round_s"] for a, b in turns)
    way = turns[0][1]["system"].split("-")[1]
    (count,) = run("run_paper_models.py", "count", name)
    print(
        f"| `{name}` | {ours['round_s']:.2f} s | {theirs['round_s']:.2f} s, {way} "
        f"| {ratio:.2f} | {count['gflop'] / ours['round_s'] / peak:.0%} "
        f"| {cold['first_round_s']:.1f} s, {ours['first_round_s']:.1f} s "
        f"| {ours['peak_mb']:.0f}, {threads['peak_mb']} |",
        flush=True,
    )
    return ratio


def main(names):
    peak = max(result["gflops"] for result in run("peak.py", "torch"))
    print(f"Large float32 products reach {peak:.0f} GFLOP/s on {os.cpu_count()} cores.\n")
    print("| task | fedtypes | PyTorch's best way | times as fast | share of peak "
          "| first round: empty cache, full | peak MB: fedtypes, PyTorch with threads |")  # fmt: skip
    print("|---" * 7 + "|")
    ratios = {name: row(name, peak) for name in names}
    for title, tasks in (("papers' models", TASKS), ("unseen models", UNSEEN)):
        if own := [ratio for name, ratio in ratios.items() if name in tasks]:
            print(
                f"\nGeometric mean of {len(own)} {title}: {statistics.geometric_mean(own):.2f} times as fast."
            )


if __name__ == "__main__":
    main(sys.argv[1:] or [*TASKS, *UNSEEN])
