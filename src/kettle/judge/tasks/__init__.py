"""What a judge can be asked to do: each task is a function and a row in `table`.

`evaluation` gives verdicts. `profile`, `binaries` and `sanitize` only look at a `specimen`.
"""
