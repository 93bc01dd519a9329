"""How fast a correct solution is.

`benchmark` times it in `rounds`, in turns with the `baselines`, and `refining` adds samples of
short calls. Each side's `series` is cleared of `load` and summed up by `statistics`. The `audit`
holds the solution's figures against `batches` that the judge's `stopwatch` times. `roofline` gives
its floor.
"""
