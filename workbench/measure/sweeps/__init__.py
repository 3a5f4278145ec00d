"""Many files, faults and jobs in one table, here or on a Dask cluster."""
