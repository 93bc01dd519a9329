"""Many episodes in one run folder: planned from a config, run side by side, and resumed.

`toml_file` and `config` read the config, `plan` lays out its grid, `changes` refuses a change that
the folder's episodes do not fit, and `run` hands what is left to the scheduler. `regrade` does so
for stored `submissions` and `solution_files`. `popcorn` translates PopcornBench's configs.
"""
