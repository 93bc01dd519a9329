"""From source to a `program`: `loading`, `weights`, `random_init`, builds (`extensions`,
`jit`), and what PopcornBench's problems expect (`popcorn`, `collectives`), which exports copy.
"""
