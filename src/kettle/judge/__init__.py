"""The trusted process: seeds, comparison and statistics. It runs no user's code.

`judge` gives each job to one of the `tasks`, with a `context`. A task drives confined `workers`
on `draws` of inputs, checks their `correctness`, and does their `timing`.
"""
