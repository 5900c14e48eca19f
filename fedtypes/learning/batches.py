"""Where a batch keeps its inputs and its labels."""

from typing import Any

import attrs

import fedtypes as ft
from fedtypes.core.containers import build, fields_of
from fedtypes.core.errors import FedtypesTypeError
from fedtypes.core.graph.builder import is_tracing
from fedtypes.core.language.arguments import from_leaves, to_leaves
from fedtypes.core.language.values import from_vars, to_vars
from fedtypes.core.types.leaves import leaf_types, replace_leaves


def as_type(value: Any, type_: ft.Type, message: str) -> Any:
    """`value` as a computation that declares `type_` would get it, whether it is traced or not."""
    if is_tracing():
        return from_vars(type_, to_vars(value, type_, message))
    return from_leaves(type_, to_leaves(value, type_))


@attrs.frozen
class BatchLayout:
    """The type of a batch, and the positions of the inputs and the labels in it."""

    type: ft.StructType
    x: int
    y: int

    @staticmethod
    def of(input_type: Any) -> "BatchLayout":
        """The layout of a struct with the fields `x` and `y`, or of a pair."""
        type_ = ft.to_type(input_type)
        if isinstance(type_, ft.StructType) and all(_is_batched(leaf) for leaf in leaf_types(type_)):
            names = [name for name, _ in type_.items()]
            if "x" in names and "y" in names:
                return BatchLayout(type_, names.index("x"), names.index("y"))
            if len(names) == 2:
                return BatchLayout(type_, 0, 1)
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

    def inputs(self, batch: Any) -> Any:
        """The inputs of a batch."""
        return self._field(batch, self.x)

    def labels(self, batch: Any) -> Any:
        """The labels of a batch."""
        return self._field(batch, self.y)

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


def _is_batched(leaf: ft.Type) -> bool:
    return isinstance(leaf, ft.TensorType) and bool(leaf.shape)


def _any_rows(type_: ft.Type) -> ft.Type:
    def relax(leaf: Any) -> ft.Type:
        return ft.TensorType(leaf.dtype, [None, *leaf.shape[1:]])

    return replace_leaves(relax, type_)
