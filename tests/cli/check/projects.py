"""Writes small projects into the current folder."""

import textwrap
from pathlib import Path

HEADER = "import numpy as np\nimport fedtypes as ft\n"
SECURE_ONLY = "[tool.fedtypes]\nsecure-aggregation-only = true\n"
PLAIN = 'ft.federated_computation(lambda x: ft.federated_sum(x), "{int32}@CLIENTS")'
SECURE = 'ft.federated_computation(lambda x: ft.federated_secure_sum(x, 9), "{int32}@CLIENTS")'


def write(name, text=""):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text((HEADER if name.endswith(".py") else "") + textwrap.dedent(text), encoding="utf-8")


def marked(*names):
    """The lines that end in `# wrong`."""
    lines = {name: Path(name).read_text(encoding="utf-8").splitlines() for name in names}
    return [(name, i) for name in names for i, line in enumerate(lines[name], 1) if line.endswith("# wrong")]
