"""A failed build's output, as errors at the solution's own lines.

parsing.py finds them, source_lines.py places them, hints.py adds a fix, and explain.py writes them.
"""
