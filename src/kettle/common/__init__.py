"""Plumbing that any package may use, and that knows nothing of kernels.

errors.py, the cache/, atomic writes (files.py), safe text and slugs (text.py), number formats
(units.py), parsing any Python (syntax.py) and the optional extras.py.
"""
