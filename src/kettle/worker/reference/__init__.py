"""What only the reference's worker does: drawing and surveying (`problem`), fp64 and perturbed runs
(`truth`), operation counts (`flops`), and open `choices` (`following`, `tie_search`).
"""
