"""Puts a folder's kernels into one model. It imports no kettle, and each folder has a copy.

applying.py reads the folder, and installing.py changes a module. rewriting.py sends expressions of
a `forward` to the objects of dispatch.py, and logits.py lets a linear layer wait for its loss.
callees.py, reach.py and sources.py tell whether a module or function is the one that was verified.
"""
