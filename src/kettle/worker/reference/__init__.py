"""What only the reference's worker does: drawing and surveying (`problem`), fp64 and perturbed runs
(`truth`), operation counts (`flops`), and open `choices` (`following`, `tie_search`). For a
backward pass: the `upstream` gradients, and what may differ at `kinks` or by `recomputing`.
"""
