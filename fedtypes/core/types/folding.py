"""Prints a long type on several lines, in the notation that `parse_type` reads."""

from collections.abc import Iterator

from fedtypes.core.types.classes import (
    FederatedType,
    FunctionType,
    SequenceType,
    StructType,
    Type,
    quoted_name,
)

WIDTH = 120
_INDENT = "  "


def folded(type_: Type) -> str:
    """The text of a type, in which each struct that is too long for its line has a line for each field."""
    return "\n".join(_lines(type_, "", "", ""))


def _lines(type_: Type, indent: str, before: str, after: str) -> Iterator[str]:
    whole = f"{indent}{before}{type_}{after}"
    match type_ if len(whole) > WIDTH else None:
        case StructType() as struct if len(struct):
            yield f"{indent}{before}<"
            for position, (name, field) in enumerate(struct.items(), 1):
                label = f"{quoted_name(name)}=" if name else ""
                yield from _lines(field, indent + _INDENT, label, "," * (position < len(struct)))
            yield f"{indent}>{after}"
        case SequenceType(element):
            yield from _lines(element, indent, before, f"*{after}")
        case FederatedType(member, placement, all_equal):
            opening, closing = ("", "") if all_equal else "{}"
            yield from _lines(member, indent, before + opening, f"{closing}@{placement}{after}")
        case FunctionType(None, result):
            yield from _lines(result, indent, f"{before}( -> ", f"){after}")
        case FunctionType(Type() as parameter, result):
            yield from _lines(parameter, indent, f"{before}(", "")
            yield from _lines(result, indent, "-> ", f"){after}")
        case _:
            yield whole
