"""The base class of `Dataset`, with just what tracing and binding need. This avoids an import cycle."""

from typing import Any, ClassVar

from fedtypes.core.data import primitives
from fedtypes.core.data.streams import Stream
from fedtypes.core.errors import FedtypesTypeError
from fedtypes.core.graph.builder import check_visible, emit
from fedtypes.core.graph.nodes import Var, var_type
from fedtypes.core.language.sequence_conversion import converted, from_iterable, is_ready
from fedtypes.core.tensor.refusals import untraceable
from fedtypes.core.types import SequenceType, Type


class SequenceValue:
    """A type of elements, and their source: a stream, or while tracing a variable."""

    _public_class: ClassVar[type["SequenceValue"]]  # `Dataset`, which users get for each sequence.

    __slots__ = ("__weakref__", "_element_type", "_endless", "_source")

    def __init__(self, element_type: Type, source: Stream | Var | None = None, endless: bool = False) -> None:
        if not isinstance(source, (Stream, Var)):
            raise FedtypesTypeError("make a dataset with `Dataset.from_tensor_slices` or `Dataset.range`")
        self._element_type, self._source, self._endless = element_type, source, endless

    @staticmethod
    def _annotated_type(element: Type) -> Type:
        return SequenceType(element)

    @property
    def element_type(self) -> Any:
        """The type of each element."""
        return self._element_type

    @property
    def type_signature(self) -> SequenceType:
        return SequenceType(self._element_type)

    @property
    def _variable(self) -> Var:
        if isinstance(self._source, Var):
            return self._source
        return emit(primitives.CONSTANT, [], stream=self._source, type=var_type(self.type_signature))[0]

    @property
    def _stream(self) -> Stream:
        if isinstance(self._source, Var):
            check_visible([self._source])
            raise untraceable(
                "a dataset's elements are unknown while tracing, so Python cannot loop over or count them",
                "write `dataset.reduce(initial_state, step)`",
            )
        return self._source


def to_stream(value: Any, expected: SequenceType, path: str) -> Stream:
    """A dataset, or any iterable of elements, as a stream of the declared type."""
    if not isinstance(value, SequenceValue):
        return from_iterable(value, expected, path)
    if is_ready(value._element_type, expected.element):
        return value._stream
    return converted(value._stream, value._element_type, expected.element, path)
