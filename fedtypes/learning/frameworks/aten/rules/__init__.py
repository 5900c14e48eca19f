"""The table from ATen's operators to their native forms.

A key is an operator, such as `max`, or one overload of it, such as `max.dim`. `add` also serves `add_`.
A rule gets all the positional arguments of the operator's schema, less those about memory and `dtype`, and
its result is cast to the dtype that PyTorch gives. It may ask for that `dtype` and for random `draws`, by a
keyword-only parameter without a default. An operator that has no rule is decomposed by PyTorch, if it can be.
"""

from fedtypes.learning.frameworks.aten.rules import (
    creation,
    elementwise,
    images,
    indexing,
    losses,
    normalization,
    products,
    random,
    recurrent,
    reductions,
    shapes,
)
from fedtypes.learning.frameworks.aten.rules.base import Rule

RULES: dict[str, Rule] = {
    **creation.RULES,
    **elementwise.RULES,
    **images.RULES,
    **indexing.RULES,
    **losses.RULES,
    **normalization.RULES,
    **products.RULES,
    **random.RULES,
    **recurrent.RULES,
    **reductions.RULES,
    **shapes.RULES,
}
