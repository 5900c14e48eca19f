"""Runs client stages on the workers of a Dask cluster. Only a `DaskExecutor` imports this."""
