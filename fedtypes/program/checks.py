"""Moved."""

from fedtypes.core.checks import check_integer as check_integer
from fedtypes.core.checks import check_path as check_path
