"""Plans and programs, made once for each graph and kept for as long as it lives."""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from fedtypes.core.graph.nodes import Graph
from fedtypes.runtime.cpu.lowering.programs import compile_clients, compile_local
from fedtypes.runtime.cpu.vm.program import ClientProgram, LocalProgram, Options
from fedtypes.runtime.planner.schedule import Plan, plan
from fedtypes.runtime.planner.stages import ClientStage

T = TypeVar("T")
_made: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def once(owner: Any, key: Hashable, make: Callable[[], T]) -> T:
    """What `make` gives the first time that this owner and key are asked for."""
    found: T | None = _made.get(owner, {}).get(key)
    if found is None:
        with _lock:
            known = _made.setdefault(owner, {})
            found = known[key] if key in known else known.setdefault(key, make())
    return found


def plan_of(graph: Graph) -> Plan:
    return once(graph, "plan", lambda: plan(graph))


def local_program(graph: Graph, options: Options) -> LocalProgram:
    return once(graph, options, lambda: compile_local(graph, options))


def client_program(stage: ClientStage, options: Options) -> ClientProgram:
    return once(stage, options, lambda: compile_clients(stage, options))
