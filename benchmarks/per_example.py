"""Per-example gradients, clipped and summed, against JAX and Opacus. Usage: per_example.py [WORKLOAD...]"""

import math
import sys

from peers import REPEATS, median_by_system, run

SYSTEMS = ("fedtypes", "jax", "opacus")
BATCH_SIZES = (32, 256)


def measure(name, size):
    """For each system, the seconds of its fastest way and that way's name."""
    results = [
        result
        for _ in range(REPEATS)
        for system in SYSTEMS
        for result in run(system, "run_per_example.py", system, name, size)
    ]
    norms, seconds = median_by_system(results, "norm"), median_by_system(results, "seconds")
    if not math.isclose(min(norms.values()), max(norms.values()), rel_tol=1e-3):
        sys.exit(f"the systems did not do the same work on {name}: {norms}")
    return [min((s, way) for way, s in seconds.items() if way.startswith(system)) for system in SYSTEMS]


def main(names):
    print("| workload | batch | fedtypes | JAX | Opacus | times as fast |\n" + "|---" * 6 + "|")
    for name in names:
        for size in BATCH_SIZES:
            (own, _), *peers = measure(name, size)
            cells = " | ".join(f"{1e3 * seconds:.2f} ms ({way.partition(' ')[2]})" for seconds, way in peers)
            print(
                f"| {name} | {size} | {1e3 * own:.2f} ms | {cells} | {min(peers)[0] / own:.1f} |", flush=True
            )


if __name__ == "__main__":
    main(sys.argv[1:] or ["mlp", "cnn"])
