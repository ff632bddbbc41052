"""A build: a few flat rounds of Dask tasks that stage, fit, exchange, write and commit."""
