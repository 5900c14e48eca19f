"""Where a batch keeps its inputs, its labels and its sample weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

import fedtypes as ft
from fedtypes.core.containers import build, fields_of
from fedtypes.core.errors import Code, FedtypesTypeError, warn
from fedtypes.core.graph.builder import is_tracing
from fedtypes.core.graph.nodes import Graph
from fedtypes.core.language.arguments import from_leaves, to_leaves
from fedtypes.core.language.values import from_vars, to_vars
from fedtypes.core.types.leaves import count_leaves, leaf_types, replace_leaves

# In the order of their precedence. Letter case does not matter.
_LABELS = ("y", "label", "labels", "target", "targets")
_INPUTS = ("x", "features", "inputs", "input")


def as_type(value: Any, type_: ft.Type, message: str) -> Any:
    """`value` as a computation that declares `type_` would get it, whether it is traced or not."""
    if is_tracing():
        return from_vars(type_, to_vars(value, type_, message))
    return from_leaves(type_, to_leaves(value, type_))


@attrs.frozen
class BatchLayout:
    """The type of a batch, and the positions of the inputs, the labels and any sample weights in it."""

    type: ft.StructType
    x: int
    y: int
    sample_weight: int | None = None

    @staticmethod
    def of(input_type: Any) -> "BatchLayout":
        """The layout of a struct whose fields are known by their names, or else of a pair."""
        type_ = ft.to_type(input_type)
        if isinstance(type_, ft.StructType) and all(_is_batched(leaf) for leaf in leaf_types(type_)):
            names = dict(enumerate(name or "" for name, _ in type_.items()))
            weight = _find(names, ["sample_weight"]) if len(names) > 2 else None
            others = [i for i in names if i != weight]
            x, y = _find(names, _INPUTS), _find(names, _LABELS)
            if len(others) == 2 and (x is None or y is None):
                # One field with a label's name is the labels. Otherwise the order decides.
                first, second = (names[i].lower() in _LABELS for i in others)
                x, y = reversed(others) if first and not second else others
            if x is not None and y is not None:
                return BatchLayout(type_, x, y, weight)
        raise FedtypesTypeError(
            f"a batch must be a struct of `x` and `y`, or a pair, of arrays with a batch axis: found {type_}",
            hint="give the `element_type` of a batched dataset",
        )

    @property
    def x_type(self) -> ft.Type:
        """The type of the inputs, with any number of rows."""
        return _any_rows(self.type[self.x])

    @property
    def y_type(self) -> ft.Type:
        """The type of the labels, with any number of rows."""
        return _any_rows(self.type[self.y])

    @property
    def target_types(self) -> list[ft.Type]:
        """The types of `targets`, with any number of rows."""
        return [_any_rows(self.type[i]) for i in (self.y, self.sample_weight) if i is not None]

    def inputs(self, batch: Any) -> Any:
        """The inputs of a batch."""
        return self._field(batch, self.x)

    def targets(self, batch: Any) -> list[Any]:
        """The labels of a batch, and then its sample weights if it has any."""
        return [self._field(batch, i) for i in (self.y, self.sample_weight) if i is not None]

    def replaced(self, batch: Any, position: int, value: Any) -> Any:
        """`batch` with `value` in the field at `position`."""
        fields = [value if i == position else self._field(batch, i) for i in range(len(self.type))]
        return build(self.type._container, self.type._names, fields)

    def unread_by(self, forward: Graph) -> list[str]:
        """The fields that neither the loss reads, nor a forward pass whose last parameter is the batch."""
        read = set(forward.outputs)
        for node in reversed(forward.nodes):
            if not read.isdisjoint(node.outputs):
                read.update(node.inputs)
        unread, start = [], len(forward.params) - count_leaves(self.type)
        for i, (name, type_) in enumerate(self.type.items()):
            leaves = forward.params[start : (start := start + count_leaves(type_))]
            if i not in (self.x, self.y, self.sample_weight) and read.isdisjoint(leaves):
                unread.append(name or str(i))
        return unread

    def warn_of_doubts(self) -> None:
        """Warns if the order of a pair has made labels of a field that is called like inputs."""
        if (name := self.type._names[self.y] or "").lower() in _INPUTS:
            hint = "call the labels `y`, `label` or `target`"
            warn(f"the field `{name}` is taken for the labels, since it comes second", Code.MISFIT, hint=hint)

    def conform(self, batch: Any) -> Any:
        """`batch` in the declared containers and dtypes. It may have any number of rows."""
        return as_type(batch, _any_rows(self.type), "the batch does not have the model's input type")

    def unlabelled(self, x: Any) -> Any:
        """A batch that holds the inputs `x`, and None in every other field."""
        x = as_type(x, self.x_type, "the inputs do not have the model's input type")
        fields = [x if i == self.x else None for i in range(len(self.type))]
        return build(self.type._container, self.type._names, fields)

    @staticmethod
    def _field(batch: Any, position: int) -> Any:
        return (fields_of(batch) or [])[position][1]


def _find(names: Mapping[int, str], wanted: Sequence[str]) -> int | None:
    exact = (i for word in wanted for i, name in names.items() if name == word)
    return next(
        exact, next((i for word in wanted for i, name in names.items() if name.lower() == word), None)
    )


def _is_batched(leaf: ft.Type) -> bool:
    return isinstance(leaf, ft.TensorType) and bool(leaf.shape)


def _any_rows(type_: ft.Type) -> ft.Type:
    def relax(leaf: Any) -> ft.Type:
        return ft.TensorType(leaf.dtype, [None, *leaf.shape[1:]])

    return replace_leaves(relax, type_)
