"""The XLA back end against a hand-vmapped JAX round, in alternating processes. Usage: xla.py [WORKLOAD...]"""

import math
import sys

from peers import median_by_system, run

REPEATS, ROUNDS = 3, 10


def main(names):
    print("| workload | fedtypes on XLA | JAX with vmap | times as fast | first round |")
    print("|---" * 5 + "|")
    for name in names:
        # Both run in this environment, and so on one version of JAX.
        results = [
            result
            for _ in range(REPEATS)
            for script in ("run_fedtypes.py", "run_jax.py")
            for result in run("fedtypes", script, name, ROUNDS, FEDTYPES_BACKEND="xla")
        ]
        seconds, first, moved = (
            median_by_system(results, field) for field in ("round_s", "first_round_s", "moved")
        )
        if not math.isclose(moved["fedtypes"], moved["jax-vmap"], rel_tol=1e-2):
            sys.exit(f"the systems did not do the same work on {name}: {moved}")
        own, peer = seconds["fedtypes"], seconds["jax-vmap"]
        print(
            f"| {name} | {1e3 * own:.1f} ms | {1e3 * peer:.1f} ms "
            f"| {peer / own:.2f} | {first['fedtypes']:.1f} s |",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:] or ["swarm", "softmax", "mlp"])
