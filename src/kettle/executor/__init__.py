"""Runs jobs on judges. Nothing here or above imports torch.

grader.py is the way to have a job graded, on an `Executor` (base.py) from opening.py.
That is a pool.py of devices: local_pool.py, with one local.py and its judge processes for each
device, or dask_pool.py, whose workers run dask_worker.py and tell their offers.py.
"""
