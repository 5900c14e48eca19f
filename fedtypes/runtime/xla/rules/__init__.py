"""Each op's meaning in JAX, by its name. An op that has none here is expanded, or else runs on the CPU."""

from fedtypes.runtime.xla.frame import Rule
from fedtypes.runtime.xla.rules import control, elementwise, indexing, layout, products

RULES: dict[str, Rule] = control.RULES | elementwise.RULES | indexing.RULES | layout.RULES | products.RULES
