"""What `kettle export` has workers do. It appends a call of these to a problem or a solution.

facts.py describes the original, with reads.py and watching.py, and shapes.py draws other inputs.
stand_in.py runs a kernel as an exported folder will, and replay.py runs it again.
"""
