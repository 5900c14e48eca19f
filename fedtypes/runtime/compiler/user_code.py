"""Opaque nodes."""

from collections.abc import Sequence

from fedtypes.core.graph.nodes import Node
from fedtypes.runtime.compiler.emitter import Emitter
from fedtypes.runtime.compiler.statements import Tensor


def why_not_native(node: Node) -> str | None:
    code = node.params["code"]
    return str(code.reason or f"it is a {code.kind} computation")


def call(e: Emitter, node: Node, inputs: Sequence[Tensor]) -> list[Tensor]:
    return []
