"""The split build, which gives what torch's own would in a few seconds, or else gives way to it.

plans.py chooses a way for each file. build.py runs the command lines of recipes.py on the texts of
units.py, with the precompiled parts of shared.py, which backlog.py makes where builds go without.
symbols.py checks the link, and error_triage.py decides whose mistake an error is.
"""
