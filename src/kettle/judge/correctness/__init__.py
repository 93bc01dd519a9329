"""Whether a solution is right.

`trials` makes the calls, ending with the `extremes`, and each must keep the `rules`. The `checker`
holds its outputs against the reference's (`compare`, `diagnosis`), and turns to `probes` when in
doubt. `degeneracy` judges the problem; `classic` is KernelBench. `gradients` has the trials
of a backward pass, and `tie_shares` one more check of it.
"""
