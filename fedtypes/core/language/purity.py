"""Warns of randomness and clocks in a traced function. Tracing runs it once, so they become constants.

A generator is caught by its state, which a draw changes. A clock or a source of entropy has no state to
compare, so it is caught by being named in the function, or in one of the user's that the function names.
"""

import contextlib
import dis
import functools
import inspect
import itertools
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import attrs
import numpy as np

from fedtypes.core.errors import Code, warn
from fedtypes.core.graph.builder import Scope
from fedtypes.core.graph.nodes import Graph, Node
from fedtypes.core.spans import Span, definition_span, is_installed, user_code
from fedtypes.core.tensor.operands import CONSTANT
from fedtypes.core.tensor.primitives.effects import OPAQUE

RANDOM_HINT = (
    "draw with `ft.ops.random` from a key, which `ft.federated_split_key` gives each client; "
    "if one fixed draw is meant, make it outside the computation"
)
_CLOCK_HINT = "read the clock outside the computation, and pass the time as an argument"
_TIMERS = ("time", "monotonic", "perf_counter", "process_time")
_CLOCKS = {*_TIMERS, *(f"{name}_ns" for name in _TIMERS), "date.today", "datetime.now", "datetime.utcnow"}
_ENTROPY = {"randbelow", "token_bytes", "token_hex", "urandom", "uuid4", "SystemRandom"}
_SEEDABLE = {"default_rng", "MT19937", "PCG64", "Philox", "Random", "RandomState", "SeedSequence"}
_PROVIDERS = {"datetime", "nt", "numpy", "posix", "random", "secrets", "time", "uuid"}
# A function that calls one of these reads the clock to report on its own tracing, most likely.
_REPORTING = {"print", "debug", "info", "warning", "log"}
_MISSING = object()


@attrs.frozen
class _Mention:
    """A dotted name in some code, and whether it is called without arguments."""

    path: tuple[str, ...]
    line: int
    is_bare_call: bool


@attrs.frozen
class _Suspect:
    """A clock or generator that is reached by the calls in `trail`. `state` is the generator's at first."""

    name: str
    span: Span | None
    trail: tuple[CodeType, ...] = ()
    is_clock: bool = False
    generator: Any = None
    state: bytes = b""

    @property
    def was_used(self) -> bool:
        return self.generator is None or _state_of(self.generator) != self.state


_watch = threading.local()


@contextlib.contextmanager
def watching(function: Callable[..., Any], scope: Scope) -> Iterator[None]:
    """Surrounds the tracing of `function` into `scope`. The outermost of these blocks gives the warnings."""
    suspects = list(_suspects_of(function, (), set()))
    if (outer := getattr(_watch, "suspects", None)) is not None:
        outer += suspects
        yield
        return
    # Any code may draw from NumPy's global generator. On a worker other threads may too, so it is skipped.
    if "numpy.random" in sys.modules and threading.current_thread() is threading.main_thread():
        span = definition_span(function)
        suspects.append(_Suspect("np.random", span, generator=np.random, state=_state_of(np.random)))
    _watch.suspects = suspects
    try:
        yield
    finally:
        _watch.suspects = None
    if used := [suspect for suspect in suspects if suspect.was_used]:
        _warn_of(used, list(Graph((), tuple(scope.nodes), ()).walk()))


def _warn_of(used: list[_Suspect], nodes: list[Node]) -> None:
    # Opaque code is not traced: it runs anew in each call.
    opaque = {user_code(node.params["code"].function) for node in nodes if node.op is OPAQUE}
    traced = [suspect for suspect in used if opaque.isdisjoint(suspect.trail)]
    if traced and any(node.op is CONSTANT for node in nodes):
        first = traced[0]
        what, hint = ("time", _CLOCK_HINT) if first.is_clock else ("random draw", RANDOM_HINT)
        message = f"`{first.name}` runs once, while tracing, so all clients and calls get the same {what}"
        warn(message, Code.IMPURE, hint=hint, span=first.span)


def _state_of(generator: Any) -> bytes:
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    is_new = isinstance(generator, np.random.Generator)
    return pickle.dumps(generator.bit_generator.state if is_new else generator.get_state(legacy=False))


@functools.lru_cache(maxsize=1024)
def _mentions(code: CodeType) -> list[_Mention]:
    steps = [
        s for s in dis.get_instructions(code) if s.opname not in ("EXTENDED_ARG", "PRECALL", "PUSH_NULL")
    ]
    found = []
    for index, step in enumerate(steps):
        if step.opname.startswith(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")):
            end = next(
                i for i in itertools.count(index + 1) if steps[i].opname not in ("LOAD_ATTR", "LOAD_METHOD")
            )
            name = step.argval[-1] if isinstance(step.argval, tuple) else step.argval
            path = (name, *(each.argval for each in steps[index + 1 : end]))
            line = (step.positions and step.positions.lineno) or code.co_firstlineno
            found.append(_Mention(path, line, (steps[end].opname, steps[end].arg) == ("CALL", 0)))
    return found


def _suspects_of(function: Any, trail: tuple[CodeType, ...], seen: set[Any]) -> Iterator[_Suspect]:
    """The clocks and generators that a user's function names, directly or through other functions."""
    args: tuple[Any, ...] = ()
    keywords = {}
    if type(function) is functools.partial:
        function, args, keywords = function.func, function.args, function.keywords
    if type(call := inspect.getattr_static(type(function), "__call__", None)) is FunctionType:
        function = MethodType(call, function)
    if type(function) is MethodType:
        function, args = function.__func__, (function.__self__, *args)
    code = user_code(function) if type(function) is FunctionType else None
    if code is None or (function, *map(id, args)) in seen or (trail and is_installed(code.co_filename)):
        return
    seen.add((function, *map(id, args)))
    parameters = code.co_varnames[: code.co_argcount]
    bound = dict(zip(parameters[::-1], (function.__defaults__ or ())[::-1]))
    bound |= {**(function.__kwdefaults__ or {}), **dict(zip(parameters, args)), **keywords}
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            bound[name] = cell.cell_contents
    yield from _suspects_in(code, bound, function.__globals__, trail, seen)


def _suspects_in(
    code: CodeType,
    bound: Mapping[str, Any],
    namespace: Mapping[str, Any],
    trail: tuple[CodeType, ...],
    seen: set[Any],
) -> Iterator[_Suspect]:
    trail, own = (*trail, code), {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    for mention in _mentions(code):
        value = (bound if mention.path[0] in own else namespace).get(mention.path[0], _MISSING)
        value = functools.reduce(_attribute, mention.path[1:], value)
        if value is not _MISSING:
            if suspect := _as_suspect(value, mention, trail):
                yield suspect
            yield from _suspects_of(value, trail, seen)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            visible = {name: bound[name] for name in inner.co_freevars if name in bound}
            yield from _suspects_in(inner, visible, namespace, trail, seen)


def _is_generator(value: Any) -> bool:
    numpys = (np.random.Generator, np.random.RandomState) if "numpy.random" in sys.modules else ()
    return issubclass(type(value), (random.Random, *numpys))


def _attribute(value: Any, name: str) -> Any:
    """`value.name`, found without running the user's code. A generator stands for its own methods."""
    if value is _MISSING or _is_generator(value):
        return value
    if type(value) is ModuleType:
        return np.random if value is np and name == "random" else vars(value).get(name, _MISSING)
    found = inspect.getattr_static(value, name, _MISSING)
    is_method = type(found) is FunctionType and inspect.getattr_static(type(value), name, None) is found
    return MethodType(found, value) if is_method else found


def _as_suspect(value: Any, mention: _Mention, trail: tuple[CodeType, ...]) -> _Suspect | None:
    found = _Suspect(".".join(mention.path), Span(trail[-1].co_filename, mention.line), trail)
    is_routine = issubclass(type(value), type) or type(value).__name__.endswith(
        ("function", "method", "descriptor")
    )
    owner = getattr(value, "__self__", None) if is_routine else value
    if issubclass(type(owner), random.SystemRandom):
        return found
    if _is_generator(owner):
        return attrs.evolve(found, generator=owner, state=_state_of(owner))
    if not is_routine:
        return None
    module = getattr(getattr(value, "__objclass__", value), "__module__", None) or ""
    name = getattr(value, "__qualname__", "") if module.partition(".")[0] in _PROVIDERS else ""
    if name in _CLOCKS and _REPORTING.isdisjoint(trail[-1].co_names):
        return attrs.evolve(found, is_clock=True)
    return found if name in _ENTROPY or (name in _SEEDABLE and mention.is_bare_call) else None
