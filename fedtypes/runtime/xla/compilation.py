"""Compiles functions of JAX, and keeps the programs by their text, in memory and on disk.

JAX's own cache on disk is a setting of the whole process, which is the user's to make.
"""

import collections
import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.sharding import SingleDeviceSharding

from fedtypes.runtime import cache
from fedtypes.runtime.cpu.native.target import host
from fedtypes.runtime.memo import COMPILE_LOCK
from fedtypes.runtime.xla.devices import Devices

# Otherwise XLA may skip a rounding that the program asks for, as in `x.astype("f2").astype("f4")`.
_OPTIONS = {"xla_allow_excess_precision": False}
_CPU_OPTIONS = {
    # The default list also has reductions, and that library's maximum drops NaN.
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
    ),
    "xla_cpu_enable_fast_min_max": False,
    # These two nearly halve the time to compile, and the code is as fast.
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}
_MOST_KEPT = 256
_programs: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()


class Function:
    """Like `jax.jit` in 64-bit mode. `define` takes the static arguments, and gives what to compile."""

    def __init__(
        self, define: Callable[..., Callable[..., Any]], devices: Devices, **jit_options: Any
    ) -> None:
        self._define, self._devices = define, devices
        self._options = {
            "in_shardings": devices.everywhere,
            "out_shardings": devices.everywhere,
        } | jit_options
        self._compiled: dict[Hashable, Any] = {}

    def __call__(self, static: tuple[Hashable, ...], *args: Any) -> Any:
        leaves, structure = jax.tree.flatten(args)
        signature = static, structure, tuple([(leaf.shape, leaf.dtype) for leaf in leaves])
        with jax.enable_x64(True):
            if signature not in self._compiled:
                with COMPILE_LOCK:
                    # With the unused arguments in it, a program's text tells which ones it reads.
                    lowered = jax.jit(self._define(*static), keep_unused=True, **self._options).lower(*args)
                    self._compiled[signature] = _compile(lowered, self._devices)
            return self._compiled[signature](*args)


@functools.cache
def _options(devices: Devices) -> dict[str, Any]:
    """Those that this version of XLA knows."""
    trivial = jax.jit(lambda: 0, out_shardings=SingleDeviceSharding(devices.members[0])).lower()
    known = {}
    for name, value in (_OPTIONS | (_CPU_OPTIONS if devices.is_cpu else {})).items():
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            trivial.compile({name: value})
            known[name] = value
    return known


def _compile(lowered: Any, devices: Devices) -> Any:
    client = devices.members[0].client
    machine = str(devices), [x.id for x in devices.members], client.platform_version, host()
    facts = (
        machine,
        _options(devices),
        jax.lib.__version__,
        os.environ.get("XLA_FLAGS"),
        lowered.in_tree,
        lowered.out_tree,
    )
    text = f"{facts}{lowered.as_text()}"
    name = f"xla-{hashlib.sha256(text.encode()).hexdigest()}"
    program = _programs.pop(name, None) or _loaded(name, lowered, devices)
    if program is None:
        program = lowered.compile(_options(devices))
        with contextlib.suppress(ValueError, NotImplementedError, jax.errors.JaxRuntimeError):
            cache.write(name, serialize_executable.serialize(program)[0])  # Not every platform can.
        cache.trim()
    _programs[name] = program
    if len(_programs) > _MOST_KEPT:
        _programs.popitem(last=False)
    return program


def _loaded(name: str, lowered: Any, devices: Devices) -> Any:
    if (stored := cache.read(name)) is None:
        return None
    try:
        return serialize_executable.deserialize_and_load(
            stored, lowered.in_tree, lowered.out_tree, devices.members[0].client, devices.members
        )
    except jax.errors.JaxRuntimeError:  # As after a change of driver. It costs only a compilation.
        return None
