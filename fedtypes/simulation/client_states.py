"""The states that clients keep between rounds, in memory up to a limit and on disk beyond it."""

import collections
import contextlib
import io
import os
import sqlite3
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import numpy as np

import fedtypes as ft
from fedtypes.core.checks import check_integer
from fedtypes.core.containers import tree_like
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError, error_prefix
from fedtypes.core.shared import find_shared, is_shared, share_like

ClientId = str | int
Leaves = list[np.ndarray]
_ARRAY_OVERHEAD = 160  # Roughly the bytes of an array object, which outweigh those of a scalar.


class ClientStateStore:
    """Client states by client id. One thread may use it at a time.

    A client that has no state yet gets `initialize_client()`. States come back read-only.

    Args:
        initialize_client: That of a process with stateful clients, or any function. It is called once.
        memory_limit: The bytes to keep in memory. Beyond them, the states that were stored first go to disk.
        directory: Where they go, in a scratch file that `close` removes. By default the temporary folder.
    """

    def __init__(
        self,
        initialize_client: Callable[[], Any],
        memory_limit: int = 2**30,
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        if not callable(initialize_client):
            hint = "pass `process.initialize_client`, which is None unless the process has stateful clients"
            raise FedtypesTypeError(f"expected a function, found {initialize_client!r}", hint=hint)
        check_integer("memory_limit", memory_limit, 0)
        first, signature = initialize_client(), getattr(initialize_client, "type_signature", None)
        self.state_type = ft.type_from_tensors(first) if signature is None else signature.result
        self._first = self._latest = _own(first, self.state_type, first)
        self._memory_limit, self._memory_used = memory_limit, 0
        self._memory: collections.OrderedDict[ClientId, Leaves] = collections.OrderedDict()
        self._disk = _Disk(directory)

    @property
    def memory_used(self) -> int:
        """The bytes of the states that are in memory."""
        return self._memory_used

    def get(self, client_ids: Iterable[ClientId]) -> list[Any]:
        """The states of a cohort, in its order."""
        return [self._state(client_id) for client_id in _to_ids(client_ids)]

    def update(self, client_ids: Iterable[ClientId], client_states: Iterable[Any]) -> None:
        """Stores a copy of each state, or of none if one is wrong. A client listed twice keeps the last."""
        ids, states = _to_ids(client_ids), list(client_states)
        if len(ids) != len(states):
            raise FedtypesValueError(f"there are {len(ids)} client ids for {len(states)} states", Code.COHORT)
        for client_id, state in zip(ids, states):
            self._check(client_id, state)
        for client_id, state in zip(ids, states):
            self._memory_used -= _size(self._memory.pop(client_id, []))
            self._latest = _own(state, self.state_type, self._latest)
            self._memory[client_id] = ft.tree_leaves(self._latest)
            self._memory_used += _size(self._memory[client_id])
        self._spill()

    def items(self) -> Iterator[tuple[ClientId, Any]]:
        """Each stored `(id, state)`, sorted by id and read only when its turn comes."""
        for client_id in sorted(self._ids(), key=lambda id_: (isinstance(id_, str), id_)):
            yield client_id, self._state(client_id)

    def clear(self) -> None:
        """Forgets every state, and removes the scratch file."""
        self._memory.clear()
        self._memory_used = 0
        self._disk.clear()

    close = clear

    def __len__(self) -> int:
        return len(self._ids())

    def __contains__(self, client_id: object) -> bool:
        return client_id in self._memory or client_id in self._disk.ids

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _copy(self) -> "ClientStateStore":
        """A store with the same states and limits, which later updates of this one leave alone."""
        other = ClientStateStore(lambda: self._first, self._memory_limit, self._disk.directory)
        other.state_type = self.state_type
        for client_id, state in self.items():
            other.update([client_id], [state])
        return other

    def _ids(self) -> set[ClientId]:
        return self._memory.keys() | self._disk.ids

    def _state(self, client_id: ClientId) -> Any:
        if client_id in self._memory:  # A copy on disk is then an older one.
            leaves = self._memory[client_id]
        else:
            leaves = (
                self._disk.read(client_id) if client_id in self._disk.ids else ft.tree_leaves(self._first)
            )
        return tree_like(self._first, (leaf[()] for leaf in leaves))

    def _check(self, client_id: ClientId, state: Any) -> None:
        with error_prefix(f"the state of client {client_id!r} has the wrong type", FedtypesTypeError):
            in_order = ft.tree_map(lambda _, leaf: leaf, self._first, state)
            self.state_type.check_assignable_from(ft.type_from_tensors(in_order))

    def _spill(self) -> None:
        while self._memory_used > self._memory_limit:
            client_id, leaves = next(iter(self._memory.items()))
            self._disk.write(client_id, leaves)  # If this fails, the state is still in memory.
            self._memory_used -= _size(self._memory.pop(client_id))


def _to_ids(client_ids: Iterable[ClientId]) -> list[ClientId]:
    ids = list(client_ids) if isinstance(client_ids, Iterable) and not isinstance(client_ids, str) else None
    if ids is None or not all(isinstance(id_, str | int | np.integer) for id_ in ids):
        raise FedtypesTypeError(f"expected a list of client ids, each a str or an int, found {client_ids!r}")
    return [str(id_) if isinstance(id_, str) else int(id_) for id_ in ids]


def _own(state: Any, state_type: ft.Type, like: Any) -> Any:
    """A read-only copy, which cannot keep a larger array alive as a view would.

    Frozen weights are shared arrays in the state `like`, and clients that have the same ones hold one copy.
    """

    def own(type_: Any, leaf: Any, other: Any) -> np.ndarray:
        array = share_like(np.asarray(leaf, type_.dtype), other)
        shared = find_shared(array)
        return _read_only(np.array(array)) if shared is None else shared

    return ft.tree_map(own, state_type, state, like)


def _read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def _size(leaves: Leaves) -> int:
    return sum(leaf.nbytes + _ARRAY_OVERHEAD for leaf in leaves if not is_shared(leaf))


class _Disk:
    """Arrays by client id, in a scratch SQLite database that is made at the first write.

    Shared arrays stay in memory, since other clients hold them too.
    """

    def __init__(self, directory: str | os.PathLike[str] | None) -> None:
        self.ids: set[ClientId] = set()
        self._shared: dict[ClientId, dict[int, np.ndarray]] = {}
        self.directory = directory
        self._database: sqlite3.Connection | None = None
        self._resources = contextlib.ExitStack()
        weakref.finalize(self, self._resources.close)

    def write(self, client_id: ClientId, leaves: Leaves) -> None:
        stream = io.BytesIO()
        for leaf in leaves:
            np.save(stream, 0 if is_shared(leaf) else leaf, allow_pickle=False)
        self._execute("REPLACE INTO states VALUES (?, ?)", ascii(client_id), stream.getbuffer())
        self.ids.add(client_id)
        if shared := {i: leaf for i, leaf in enumerate(leaves) if is_shared(leaf)}:
            self._shared[client_id] = shared
        else:
            self._shared.pop(client_id, None)

    def read(self, client_id: ClientId) -> Leaves:
        ((data,),) = self._execute("SELECT data FROM states WHERE id = ?", ascii(client_id))
        stream, leaves = io.BytesIO(data), []
        while stream.tell() < len(data):
            leaves.append(_read_only(np.load(stream, allow_pickle=False)))
        shared = self._shared.get(client_id, {})
        return [shared.get(i, leaf) for i, leaf in enumerate(leaves)]

    def clear(self) -> None:
        self._resources.close()
        self._database, self.ids, self._shared = None, set(), {}

    def _execute(self, statement: str, *values: Any) -> list[Any]:
        try:
            self._database = self._database or self._open()
            return self._database.execute(statement, values).fetchall()
        except (OSError, sqlite3.Error) as error:
            hint = "free some space, choose another `directory`, or raise `memory_limit`"
            raise FedtypesValueError(
                f"cannot keep client states on disk: {error}", Code.STORAGE, hint=hint
            ) from error

    def _open(self) -> sqlite3.Connection:
        path = ""  # SQLite's own temporary file, which is gone even after a kill.
        if self.directory is not None:
            os.makedirs(self.directory, exist_ok=True)
            folder = tempfile.TemporaryDirectory(prefix="client-states-", dir=self.directory)
            path = os.path.join(self._resources.enter_context(folder), "states.sqlite")
        database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        self._resources.callback(database.close)
        database.executescript(
            "PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF;"
            "CREATE TABLE states (id TEXT PRIMARY KEY, data BLOB)"
        )
        return database
