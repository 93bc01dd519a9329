"""The judge's end of the processes that run users' code.

The `pool` lends each as a `handle`, which spans all `ranks`. A `side` wraps one as the
`reference` or the `solution`, and `blame` turns its faults into verdicts.
"""
