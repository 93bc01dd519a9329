"""A live function, as the global `original_run` of a problem file."""

import inspect
from dataclasses import replace
from types import FunctionType

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from kettle.authoring.capture.code import Code, is_plain_function
from kettle.authoring.capture.definitions import find_definition, is_mere_tag
from kettle.common.errors import UsageError
from kettle.problems.formats.format import RUN


def is_function(subject: object) -> bool:
    if is_mere_tag(subject):
        return is_plain_function(subject)
    if isinstance(subject, nn.Module | type) or inspect.ismethod(subject):
        return False
    return inspect.isfunction(subject) or is_plain_function(subject)


def add_function(code: Code, function: FunctionType) -> None:
    function = getattr(function, "_torchdynamo_orig_callable", function)  # under torch.compile
    if code.import_path(function) or is_plain_function(function):
        code.statements.append(f"original_run = {code.name_of(function)}")
    else:  # a lambda or an inner function, whose closure becomes globals
        found = find_definition(inspect.unwrap(function))
        if found.name:
            code.add(replace(found, source=f"{found.source}\n\n\noriginal_run = {found.name}"))
        else:
            code.add(replace(found, source=f"original_run = {found.source}"))
    if code.bound(RUN) not in (None, function):
        raise UsageError("The function uses something else that is named run. Rename that.")
    for name, value in code.values.items():
        if any(isinstance(leaf, torch.Tensor | nn.Module) for leaf in tree_leaves(value)):
            raise UsageError(
                f"The function reads {name}, whose values a solution would never get. "
                "Pass its tensors as arguments, or make the function a module that holds them."
            )
