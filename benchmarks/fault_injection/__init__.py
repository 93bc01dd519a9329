"""The kernels, the mutation rules, the oracle and the written faults of faults.py."""
