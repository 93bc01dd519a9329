"""The half of a problem format that needs torch: drawing its inputs, and calling its two sides.

`table` imports a problem or a solution, through the `adapter` of its format.
"""
