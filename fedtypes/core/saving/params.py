"""How each param of an op is written, and what it may be when it is read. A param's name tells its kind."""

import math
import re
import string
from collections.abc import Callable
from typing import Any

import attrs

from fedtypes.core.errors import Code
from fedtypes.core.federated.primitives import COHORT
from fedtypes.core.graph.nodes import Op, var_type
from fedtypes.core.saving.validation import check_shape, count, expect, integer, invalid
from fedtypes.core.saving.values import Arrays, Sizes, read_dtype, write_dtype
from fedtypes.core.types import Placement, SequenceType, parse_type


@attrs.frozen
class Context:
    """What the params of one graph refer to."""

    arrays: Arrays
    sizes: Sizes


@attrs.frozen
class Codec:
    """Writes a param as JSON and reads it back. Reading refuses whatever tracing could not have made."""

    write: Callable[[Context, Any], Any]
    read: Callable[[Context, Any], Any]


def _plain(write: Callable[[Any], Any], read: Callable[[Any], Any]) -> Codec:
    return Codec(lambda _, value: write(value), lambda _, saved: read(saved))


def _tuple_of(codec: Codec) -> Codec:
    def read(context: Context, saved: Any) -> tuple[Any, ...]:
        return tuple(codec.read(context, each) for each in expect(saved, list))

    return Codec(lambda context, values: [codec.write(context, each) for each in values], read)


def _read_size(context: Context, saved: Any) -> Any:
    size = context.sizes.read(saved)
    check_shape((size,))
    return size


def _read_shape(context: Context, saved: Any) -> Any:
    shape = _SIZES.read(context, saved)
    check_shape(shape)
    return shape


def _read_template(saved: Any) -> str:
    # A field such as `{0.attribute}` would reach into Python's objects.
    for _, field, spec, conversion in string.Formatter().parse(expect(saved, str)):
        if field is not None and (conversion or not field.isdecimal() or re.search(r"\{|\d{5}", spec or "")):
            raise invalid("a printed text may have plain numbered fields only")
    return str(saved)


def _read_finite(saved: Any) -> float:
    if not math.isfinite(expect(saved, float)):
        raise invalid(f"expected a finite number, found {saved}")
    return float(saved)


def _read_sequence_type(saved: Any) -> Any:
    return var_type(expect(parse_type(saved), SequenceType))


_COUNT = _plain(int, count)
_FLAG = _plain(bool, lambda saved: expect(saved, bool))
_TEXT = _plain(str, lambda saved: expect(saved, str))
_SIZE = Codec(lambda context, size: context.sizes.write(size), _read_size)
_SIZES = _tuple_of(_SIZE)
_POSITIVE = _plain(int, lambda saved: integer(saved, 1))

FUNCTIONS = frozenset({"accumulate", "body", "condition", "if_false", "if_true", "merge"})
CODECS: dict[str, Codec] = {
    **dict.fromkeys(["axis", "batch", "carries", "groups", "sliced", "summed", "values"], _COUNT),
    **dict.fromkeys(
        ["add", "cycles", "drop_remainder", "once", "is_causal", "recompute", "reverse", "secure", "wrap"],
        _FLAG,
    ),
    **dict.fromkeys(["kind", "message", "text"], _TEXT),
    **dict.fromkeys(["length", "size"], _SIZE),
    **dict.fromkeys(["after", "before", "sizes", "starts"], _SIZES),
    **dict.fromkeys(["axes", "order"], _tuple_of(_COUNT)),
    **dict.fromkeys(["dilation", "overlap_add.sizes", "windows.sizes"], _tuple_of(_POSITIVE)),
    "clients": _plain(bool, lambda saved: COHORT if expect(saved, bool) else None),
    "code": _plain(str, lambda saved: Code(expect(saved, str)).value),
    "dtype": _plain(write_dtype, read_dtype),
    "placement": _plain(str, lambda saved: Placement(expect(saved, str))),
    "rows": _plain(lambda rows: rows or 0, lambda saved: count(saved) or None),
    "scale": _plain(float, _read_finite),
    "shape": Codec(_SIZES.write, _read_shape),
    "steps": _tuple_of(_plain(int, integer)),
    "stream": Codec(lambda c, stream: c.arrays.write_stream(stream), lambda c, x: c.arrays.read_stream(x)),
    "template": _plain(str, _read_template),
    "type": _plain(str, _read_sequence_type),
    "value": Codec(lambda c, array: c.arrays.write(array), lambda c, saved: c.arrays.read(saved)),
}


def codec_for(op: Op, name: str) -> Codec:
    codec = CODECS.get(f"{op.name}.{name}") or CODECS.get(name)
    if codec is None:
        raise invalid(f"`{op.name}` has no param {name[:40]!r} that can be stored")
    return codec
