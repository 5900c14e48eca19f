"""The lock under which programs are compiled."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import fedtypes as ft

FORK = """
import os, signal, threading
import fedtypes as ft
from fedtypes.runtime.cpu import pipeline

def adding(number):
    return ft.numpy_computation(lambda x: x + number, "float32")

def assemble_once_a_fork_is_due(*args, assemble=pipeline.assemble):
    compiling.set()
    forking.wait()
    return assemble(*args)

assert adding(1)(1.0) == 2
compiling, forking = threading.Event(), threading.Event()
pipeline.assemble = assemble_once_a_fork_is_due
os.register_at_fork(before=forking.set)
threading.Thread(target=adding(2), args=[1.0]).start()
compiling.wait()
if not os.fork():
    signal.alarm(60)
    os._exit(int(adding(3)(1.0) != 4))
assert os.wait()[1] == 0
assert adding(4)(1.0) == 5
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_is_forked_while_a_thread_compiles_can_compile():
    subprocess.run([sys.executable, "-c", FORK], cwd=Path(ft.__file__).parents[1], check=True, timeout=300)
