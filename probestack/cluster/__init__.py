"""Dask workers: on this machine, behind the user's scheduler, or in Slurm jobs."""
