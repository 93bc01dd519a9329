"""Runs a kernel on what it was verified on, and the original on anything else.

    kernel = Kernel("block", guard, ModelNew)  # `guard` is that of verified.json
    block.forward = kernel.around(block)
    kernel.counts

This package is copied into exported folders as `guarded`, so it imports only torch.

dispatch.py chooses for each call, and operators.py does so in compiled code. They hold trees.py's
arguments, attributes.py's modules and tensors.py's tensors against the guard, and plan.py says what
is left to do. weights.py gives the kernel its weights, and seals.py notices writes to them.
likeness.py notices that the original's own code has changed.
"""

from .kernel import Kernel
from .likeness import changed_copy, changed_import
from .loading import load

__all__ = ["Kernel", "changed_copy", "changed_import", "load"]
