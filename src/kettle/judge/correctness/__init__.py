"""Whether a solution is right.

`trials` makes the calls, and each must keep the `rules`. The `checker` holds its outputs against
the reference's (`compare`, `diagnosis`). `degeneracy` judges the problem; `classic` is KernelBench.
"""
