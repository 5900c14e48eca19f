"""The best rate of large float32 products in a peer's environment. Usage: peak.py jax|torch"""

import importlib
import json
import sys
import timeit

import numpy as np

SIZE = 2048
matrix = np.random.default_rng(0).random((SIZE, SIZE), np.float32)
peer = importlib.import_module({"jax": "jax.numpy", "torch": "torch"}[sys.argv[1]])
for x in (matrix, peer.asarray(matrix)):
    seconds = min(timeit.repeat(lambda x=x: float((x @ x)[0, 0]), number=1, repeat=12))
    print(json.dumps({"gflops": 2 * SIZE**3 / seconds / 1e9}))
