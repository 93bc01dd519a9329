"""How fast a correct solution is.

`benchmark` times it in turns with the `baselines`, by `statistics`; `roofline` gives its floor.
"""
