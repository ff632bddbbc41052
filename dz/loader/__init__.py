"""From stored rows to batches, on threads: no Dask and no worker processes."""
