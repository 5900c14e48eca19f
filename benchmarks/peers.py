"""fedtypes against hand-written JAX and PyTorch, in alternating processes. Usage: peers.py [WORKLOAD...]"""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from workloads import WORKLOADS

HERE = Path(__file__).resolve().parent
PEERS = {"jax": ["jax"], "torch": ["torch==2.13.0", "numpy"]}
PACKAGES = PEERS | {"opacus": [*PEERS["torch"], "opacus"]}  # Opacus is a peer of per_example.py alone.
REPEATS, ROUNDS = 3, 6
# Overrides of OpenBLAS's choice of kernels would slow the peers.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}


def python_of(system):
    """Each peer has an environment of its own, which is made on first use."""
    if system not in PACKAGES:
        return sys.executable
    folder = HERE.parent / f".venv-{system}"
    python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
    if not (folder / "ready").exists():
        venv.create(folder, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PACKAGES[system]], check=True)
        (folder / "ready").touch()
    return python


def run(system, script, *args, **variables):
    """The JSON lines that a script prints."""
    command = [python_of(system), HERE / script, *map(str, args)]
    output = subprocess.run(command, env=ENVIRONMENT | variables, stdout=subprocess.PIPE, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def median_by_system(results, field):
    systems = dict.fromkeys(result["system"] for result in results)
    return {name: statistics.median(r[field] for r in results if r["system"] == name) for name in systems}


def measure(name):
    with tempfile.TemporaryDirectory() as cache:
        (cold,) = run("fedtypes", "run_fedtypes.py", name, 2, FEDTYPES_CACHE_DIR=cache)
        results = [
            result
            for _ in range(REPEATS)
            for system in ("fedtypes", *PEERS)
            for result in run(system, f"run_{system}.py", name, ROUNDS, FEDTYPES_CACHE_DIR=cache)
        ]
    moved = median_by_system(results, "moved")
    # Sums in another order round differently, and a ReLU or a pool that flips makes more of that.
    if not math.isclose(min(moved.values()), max(moved.values()), rel_tol=1e-2):
        sys.exit(f"the systems did not do the same work on {name}: {moved}")
    return cold, results


def main(names):
    peak = max(result["gflops"] for system in PEERS for result in run(system, "peak.py", system))
    print(f"Large float32 products reach {peak:.0f} GFLOP/s on all cores.\n")
    print("| workload | fedtypes | JAX | PyTorch | times as fast | share of peak | first round, empty cache "
          "| full cache | peak MB, fedtypes and JAX | moved, fedtypes and peer |")  # fmt: skip
    print("|---" * 10 + "|")
    ratios = []
    for name in names:
        cold, results = measure(name)
        seconds, first, memory, moved = (
            median_by_system(results, field) for field in ("round_s", "first_round_s", "peak_mb", "moved")
        )
        own = seconds.pop("fedtypes")
        best, best_jax = (
            min(seconds, key=seconds.get),
            min((s for s in seconds if "jax" in s), key=seconds.get),
        )
        ratios.append(seconds[best] / own)
        print(
            f"| {name} | {1e3 * own:.1f} ms | {1e3 * seconds[best_jax]:.1f} ms "
            f"| {1e3 * seconds['torch']:.1f} ms "
            f"| {ratios[-1]:.1f} | {WORKLOADS[name].gflop / own / peak:.0%} | {cold['first_round_s']:.1f} s "
            f"| {first['fedtypes']:.2f} s | {memory['fedtypes']}, {memory[best_jax]} "
            f"| {moved['fedtypes']}, {moved[best]} |",
            flush=True,
        )
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.1f} times as fast as the fastest peer.")
    if "cnn" in names:
        compare_converted()


def compare_converted():
    scripts = {"fedtypes": "converted_torch.py", "torch": "run_torch.py"}
    results = [
        run(system, script, "cnn", ROUNDS)[0] for _ in range(REPEATS) for system, script in scripts.items()
    ]
    own, peer = median_by_system(results, "round_s").values()
    print(f"A PyTorch module trains `cnn` {peer / own:.1f} times as fast through fedtypes as in PyTorch.")


if __name__ == "__main__":
    main(sys.argv[1:] or list(WORKLOADS))
