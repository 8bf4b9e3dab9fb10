"""Run tasks on workers: in this process, in local processes, on a Dask cluster or in Slurm jobs."""
