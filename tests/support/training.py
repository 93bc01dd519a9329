"""A problem that is a function with two sizes, and solutions with a backward pass."""

from kettle.backends.table import BACKENDS

PROBLEM = """\
# problem 1
import torch

WIDTH = 8
SIZES = {"narrow": {}, "wide": {"WIDTH": 24}}


def run(a, b):
    return (a - b) ** 2


def get_inputs():
    return [torch.randn(4, WIDTH), torch.randn(4, WIDTH)]
"""
RIGHT = BACKENDS["cpp"].with_backward.function_example
WRONG_WHEN_WIDE = RIGHT.replace("return da, db", "return da, db if a.shape[1] == 8 else da")
