"""Builds a solution's C++ and CUDA extensions, confined and cached.

builder.py is the way in. It tries fast/, and falls back on torch's own build. steps.py runs the
programs that toolchain.py finds. cxx/ reads and splits the source, diagnostics/ explains errors,
and native/ holds the headers and scripts that builds use.
"""
