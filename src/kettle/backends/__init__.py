"""The languages that a kernel can be written in. Nothing here imports torch.

`backend.py` says what a backend is, `table.py` lists them, and each has a file of its own.
"""
