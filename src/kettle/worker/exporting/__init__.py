"""What `kettle export` has workers do. It appends a call of these to a problem or a solution.

facts.py and reads.py describe the original, and shapes.py draws its inputs at other sizes.
stand_in.py runs a kernel as an exported folder will, and replay.py tries it in a CUDA graph.
"""
