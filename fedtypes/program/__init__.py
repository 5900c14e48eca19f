"""Programs over computations: contexts, references, data sources, release managers and checkpoints."""

from fedtypes.program.execution.contexts import (
    AsyncExecutionContext,
    FederatedContext,
    NativeFederatedContext,
    check_in_federated_context,
    contains_only_server_placed_data,
)
from fedtypes.program.execution.references import (
    AwaitableValueReference,
    MaterializableValueReference,
    materialize_value,
)
from fedtypes.program.release.managers import (
    FilteringReleaseManager,
    GroupingReleaseManager,
    LoggingReleaseManager,
    MemoryReleaseManager,
    PeriodicReleaseManager,
    ReleaseManager,
)
from fedtypes.program.release.tables import CSVFileReleaseManager, CSVSaveMode
from fedtypes.program.release.tensorboard import TensorBoardReleaseManager
from fedtypes.program.sources import (
    ClientIdDataSource,
    DatasetDataSource,
    FederatedDataSource,
    FederatedDataSourceIterator,
)
from fedtypes.program.state.managers import (
    FileProgramStateManager,
    ProgramStateExistsError,
    ProgramStateManager,
    ProgramStateNotFoundError,
)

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
