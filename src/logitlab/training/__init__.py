"""Plan, run and rank trials, locally or on Dask, and evaluate and refit the best one."""
