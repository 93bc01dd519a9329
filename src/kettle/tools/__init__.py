"""The tools that a model, a person or another program works with.

table.py lists and calls them. A tool's file holds its arguments, its function and its text:
device.py, static_check/, evaluate.py, benchmark.py, tune/, compiled_reference.py, profile.py,
disassemble.py and sanitize.py. They share workbench.py (what a tool works on), arguments.py
(reading a call) and phrases.py.
"""
