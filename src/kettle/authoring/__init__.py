"""The way in and the way out: a problem from the user's module, and a module from a kernel.

new.py writes a problem, with capture/ and from_shell.py. export/ writes the best kernels of a run.
Both fill templates/ through rendering.py.
"""
