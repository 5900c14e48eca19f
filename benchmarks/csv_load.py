"""Times `ClientData.from_csv` on a large file and on a tenth of it, beside PyArrow's plain read.

Usage: python benchmarks/csv_load.py [--rows 5000000] [--clients 100000] [--semicolons]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedtypes.simulation import ClientData

FEATURES = ["a", "b", "c", "d"]


def write_table(path, rows, clients, semicolons):
    """Rows in no order, of an id, four numbers, a category and a label."""
    random = np.random.default_rng(0)
    ids = pa.array([f"{client:07d}" for client in range(clients)])
    table = pa.table(
        {
            "user": ids.take(random.permutation(rows) % clients),
            **{name: random.normal(size=rows).round(4) for name in FEATURES},
            "city": pc.take(["Bern", "Oslo", "Rome"], random.integers(3, size=rows)),
            "label": random.integers(10, size=rows),
        }
    )
    pyarrow.csv.write_csv(table, path, pyarrow.csv.WriteOptions(quoting_style="none"))
    if semicolons:
        path.write_bytes(path.read_bytes().translate(bytes.maketrans(b",.", b";,")).replace(b"\n", b"\r\n"))


def measure(path, rows, clients, semicolons):
    """The seconds that fedtypes takes, and those that PyArrow takes."""
    write_table(path, rows, clients, semicolons)
    start = time.perf_counter()
    data = ClientData.from_csv(path, "user", label="label", categorical=["city"], scaling="standard")
    ours = time.perf_counter() - start
    assert (len(data.client_ids), data.client_sizes.sum()) == (clients, rows)
    del data
    start = time.perf_counter()
    pyarrow.csv.read_csv(
        path,
        parse_options=pyarrow.csv.ParseOptions(delimiter=";" if semicolons else ","),
        convert_options=pyarrow.csv.ConvertOptions(decimal_point="," if semicolons else "."),
    )
    return ours, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--clients", type=int, default=100_000)
    parser.add_argument("--semicolons", action="store_true", help="with decimal commas and CRLF too")
    args = parser.parse_args()
    print(f"{'rows':>10} {'clients':>8} {'fedtypes':>10} {'PyArrow':>10} {'ratio':>6}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table.csv"
        measure(path, 100, 10, args.semicolons)  # Keeps imports out of the times.
        times = []
        for rows, clients in [(args.rows // 10, args.clients // 10), (args.rows, args.clients)]:
            ours, plain = measure(path, rows, clients, args.semicolons)
            print(f"{rows:>10,} {clients:>8,} {ours:>8.2f} s {plain:>8.2f} s {ours / plain:>6.1f}")
            times.append(ours)
    print(f"A tenth of the file takes {times[0] / times[1]:.0%} of the time.")


if __name__ == "__main__":
    main()
