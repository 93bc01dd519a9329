"""The split build, which gives what torch's own would in a few seconds, or else gives way to it.

build.py runs the command lines of recipes.py on the files of units.py, with the precompiled parts
of shared.py. symbols.py checks the link, and error_triage.py decides whose mistake an error is.
"""
