"""Types, their notation and their relations."""

from fedtypes.core.types.classes import (
    CLIENTS,
    SERVER,
    FederatedType,
    FunctionType,
    Operations,
    Placement,
    SequenceType,
    StructType,
    TensorType,
    Type,
)
from fedtypes.core.types.conversion import to_type, type_at_clients, type_at_server
from fedtypes.core.types.folding import folded
from fedtypes.core.types.notation import parse_type
from fedtypes.core.types.relations import check_assignable, check_equivalent, differences

__all__ = [
    "CLIENTS",
    "SERVER",
    "FederatedType",
    "FunctionType",
    "Placement",
    "SequenceType",
    "StructType",
    "TensorType",
    "Type",
    "parse_type",
    "to_type",
    "type_at_clients",
    "type_at_server",
]

Operations.to_type, Operations.differences, Operations.folded = to_type, differences, folded
Operations.check_assignable, Operations.check_equivalent = check_assignable, check_equivalent
