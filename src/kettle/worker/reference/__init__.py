"""What only the reference's worker does: drawing and surveying (`problem`), fp64 and perturbed runs
(`truth`), and operation counts (`flops`).
"""
