"""Moved."""

from fedtypes.core.checks import check_instance as check_instance
from fedtypes.core.checks import check_integer as check_integer
from fedtypes.core.checks import check_number as check_number
from fedtypes.core.checks import integer_in as integer_in
from fedtypes.core.checks import number_in as number_in
from fedtypes.learning.optimizers import check_optimizer as check_optimizer
