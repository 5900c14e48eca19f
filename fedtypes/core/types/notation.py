"""Reads the notation in which types print."""

import json
import re

from fedtypes.core.containers import Name, suggestion
from fedtypes.core.errors import FedtypesTypeError
from fedtypes.core.types.classes import (
    DTYPES,
    PLAIN_NAME,
    FederatedType,
    FunctionType,
    Placement,
    SequenceType,
    StructType,
    TensorType,
    Type,
    beyond_limit,
    check_depth,
    invalid,
)

MAX_LENGTH = 1_000_000
_TOKEN = re.compile(rf'->|\.\.\.|{PLAIN_NAME}|"(?:[^"\\]|\\.)*+"?|\S')


def parse_type(text: str) -> Type:
    """The inverse of `str` on types, as in `parse_type("{<x=float32[?,784],y=int32[?]>*}@CLIENTS")`."""
    if not isinstance(text, str):
        raise invalid(f"parse_type takes text, found {text!r}")
    if len(text) > MAX_LENGTH:
        raise beyond_limit(f"the text of a type has at most {MAX_LENGTH:,} characters")
    parser = _Parser(text)
    parsed = parser.type(0)
    parser.expect("")
    return parsed


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.unread = ((match.group(), match.start()) for match in _TOKEN.finditer(text))
        self.tokens = [self.read(), self.read()]

    def read(self) -> tuple[str, int]:
        """The next token and its column. Past the end it is empty."""
        return next(self.unread, ("", len(self.text)))

    def peek(self, ahead: int = 0) -> str:
        return self.tokens[ahead][0]

    def take(self) -> str:
        self.tokens.append(self.read())
        return self.tokens.pop(0)[0]

    def accept(self, token: str) -> bool:
        found = self.peek() == token
        if found:
            self.take()
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.error(repr(token) if token else "the end")

    def error(self, wanted: str, hint: str | None = None) -> FedtypesTypeError:
        token, column = self.tokens[0]
        found = repr(token[:40]) if token else "the end"
        problem = f"expected {wanted} at column {column + 1}, found {found}"
        return invalid(f"cannot read the type {self.text[:200]!r}: {problem}", hint)

    def type(self, depth: int) -> Type:
        check_depth(depth)
        if self.accept("{"):
            member = self.type(depth + 1)
            self.expect("}")
            self.expect("@")
            return FederatedType(member, self.placement(), False)
        parsed = self.struct(depth) if self.accept("<") else self.function_or_tensor(depth)
        if self.accept("*"):
            parsed = SequenceType(parsed)
        return FederatedType(parsed, self.placement(), True) if self.accept("@") else parsed

    def placement(self) -> Placement:
        if self.peek() not in Placement.__members__:
            raise self.error("SERVER or CLIENTS")
        return Placement[self.take()]

    def struct(self, depth: int) -> Type:
        fields: list[tuple[Name, Type]] = []
        while not self.accept(">"):
            if fields:
                self.expect(",")
            fields.append((self.name(), self.type(depth + 1)))
        return StructType(fields)

    def name(self) -> Name:
        if self.peek(1) != "=":
            return None
        try:
            name: str = self.peek() if re.fullmatch(PLAIN_NAME, self.peek()) else json.loads(self.peek())
        except ValueError:
            raise self.error("a name") from None
        self.take()
        self.take()
        return name

    def function_or_tensor(self, depth: int) -> Type:
        if self.accept("("):
            parameter = None if self.peek() == "->" else self.type(depth + 1)
            self.expect("->")
            result = self.type(depth + 1)
            self.expect(")")
            return FunctionType(parameter, result)
        if self.peek() not in DTYPES:
            raise self.error("a type", suggestion(self.peek()[:40], DTYPES))
        return TensorType(DTYPES[self.take()], self.shape() if self.accept("[") else ())

    def shape(self) -> list[int | None] | None:
        if self.accept("..."):
            self.expect("]")
            return None
        sizes: list[int | None] = []
        while not self.accept("]"):
            if sizes:
                self.expect(",")
            if not re.fullmatch(r"\?|[0-9]{1,19}", self.peek()):
                raise self.error("a size or '?'")
            sizes.append(None if self.accept("?") else int(self.take()))
        return sizes
