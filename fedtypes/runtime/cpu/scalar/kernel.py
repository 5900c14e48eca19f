"""Names the kernels that are written in Python, without importing Numba until one must be compiled."""

import importlib
from typing import Any

import attrs
import numpy as np


@attrs.frozen
class ScalarKernel:
    """The function `name` of the module `module` here. With a dtype, that function makes the kernel."""

    module: str
    name: str
    dtype: np.dtype[Any] | None = None

    def source(self) -> str:
        from fedtypes.runtime.cpu.scalar.numba_support import llvm_source

        function = getattr(importlib.import_module(f"{__package__}.{self.module}"), self.name)
        return llvm_source(function if self.dtype is None else function(self.dtype.type))
