"""Reads C++ and CUDA without compiling it, to split a .cu file between nvcc and g++.

lexer.py, tokens.py and declarations.py read it; split.py, edits.py and launches.py rewrite it.
includes.py says which headers each half keeps, and header_names.py what a header declares.
"""
