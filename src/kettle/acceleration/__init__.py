"""A model goes in, and a faster model comes out. All of it needs torch, so import it lazily.

usage.py runs the user's function and undoes what that changed. survey/ finds the sites, which are
the modules, functions and expressions that could be replaced. matching.py proposes kettle's kernels
for them, problems.py makes each a problem, confirming.py asks the judge, and searching.py asks a
language model. comparing.py and timing.py hold the whole model against the original.
accelerate.py puts those steps in order, and folder.py writes the result, with a copy of runtime/.
"""
