"""Programs over computations: contexts, references, data sources, release managers and checkpoints."""

from fedtypes.program.contexts import (
    AsyncExecutionContext,
    FederatedContext,
    NativeFederatedContext,
    check_in_federated_context,
    contains_only_server_placed_data,
)
from fedtypes.program.references import (
    AwaitableValueReference,
    MaterializableValueReference,
    materialize_value,
)
from fedtypes.program.release import (
    FilteringReleaseManager,
    GroupingReleaseManager,
    LoggingReleaseManager,
    MemoryReleaseManager,
    PeriodicReleaseManager,
    ReleaseManager,
)
from fedtypes.program.sources import (
    ClientIdDataSource,
    DatasetDataSource,
    FederatedDataSource,
    FederatedDataSourceIterator,
)
from fedtypes.program.state import (
    FileProgramStateManager,
    ProgramStateExistsError,
    ProgramStateManager,
    ProgramStateNotFoundError,
)
from fedtypes.program.tables import CSVFileReleaseManager, CSVSaveMode
from fedtypes.program.tensorboard import TensorBoardReleaseManager

__all__ = [
    "AsyncExecutionContext",
    "AwaitableValueReference",
    "CSVFileReleaseManager",
    "CSVSaveMode",
    "ClientIdDataSource",
    "DatasetDataSource",
    "FederatedContext",
    "FederatedDataSource",
    "FederatedDataSourceIterator",
    "FileProgramStateManager",
    "FilteringReleaseManager",
    "GroupingReleaseManager",
    "LoggingReleaseManager",
    "MaterializableValueReference",
    "MemoryReleaseManager",
    "NativeFederatedContext",
    "PeriodicReleaseManager",
    "ProgramStateExistsError",
    "ProgramStateManager",
    "ProgramStateNotFoundError",
    "ReleaseManager",
    "TensorBoardReleaseManager",
    "check_in_federated_context",
    "contains_only_server_placed_data",
    "materialize_value",
]
