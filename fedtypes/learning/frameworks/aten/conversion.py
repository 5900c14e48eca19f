"""From a module in one mode to its forward pass in native operations."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

import fedtypes as ft
from fedtypes.core.containers import tree_like
from fedtypes.core.tensor.array import Array
from fedtypes.core.types.leaves import tensor_types
from fedtypes.learning.frameworks.aten import guards
from fedtypes.learning.frameworks.aten.export import export
from fedtypes.learning.frameworks.aten.program import Program
from fedtypes.learning.frameworks.aten.reader import read


@attrs.frozen(eq=False)
class Conversion:
    """A module in one mode, as a function of structs.

    Attributes:
        program: Its steps.
        skeleton: A struct like its result.
        breaches: The sizes for which the program may differ from the module.
    """

    program: Program
    skeleton: Any
    breaches: set[guards.Breach]

    def run(self, weights: Mapping[str, Array], x: Any, key: Array | None) -> tuple[Any, dict[str, Array]]:
        """The result, and the weights that the module wrote to."""
        outputs, written = self.program.run(weights, ft.tree_leaves(x), key)
        return tree_like(self.skeleton, outputs), written


def convert(
    module: Any, tensors: Mapping[str, Any], call: Callable[[Any], Any], x: Any, x_type: ft.Type
) -> Conversion:
    """Converts `call`, which applies `module` in its present mode to a struct of tensors such as `x`."""
    skeletons = []

    def on_leaves(leaves: Sequence[Any]) -> list[Any]:
        result = call(tree_like(x, leaves))
        skeletons.append(ft.tree_map(lambda _: 0, result))
        return ft.tree_leaves(result)

    inputs = ft.tree_leaves(x)
    exported = export(module, on_leaves, inputs, [leaf.shape or () for leaf in tensor_types(x_type)])
    program = read(exported, tensors)
    return Conversion(program, skeletons[0], guards.breaches(exported, tuple(tuple(t.shape) for t in inputs)))
