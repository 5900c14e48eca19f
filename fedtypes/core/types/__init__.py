"""Types, their notation and their relations."""

from fedtypes.core.types.classes import (
    CLIENTS,
    SERVER,
    FederatedType,
    FunctionType,
    Placement,
    SequenceType,
    StructType,
    TensorType,
    Type,
)
from fedtypes.core.types.conversion import to_type, type_at_clients, type_at_server
from fedtypes.core.types.notation import parse_type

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
