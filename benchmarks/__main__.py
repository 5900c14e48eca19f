"""Runs the benchmarks: all, or those named. Run nothing else meanwhile. Usage: python benchmarks [NAME...]"""

import subprocess
import sys
from pathlib import Path

NAMES = (
    "peers",
    "papers",
    "spellings",
    "lora",
    "per_example",
    "xla",
    "compile_time",
    "devices",
    "algorithms",
    "cohorts",
    "federated_gradient",
    "fed_buff",
    "dask_workers",
    "csv_load",
)

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"there is no benchmark {', '.join(unknown)}: choose from {', '.join(NAMES)}")
for name in sys.argv[1:] or NAMES:
    print(f"\n## {name}\n", flush=True)
    subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")], check=True)
