"""Parsing Python that may be anything at all."""

import ast
import warnings


def parse(source: str) -> ast.Module:
    """The syntax tree. Whatever stops the parser is raised as a `SyntaxError`."""
    try:
        with warnings.catch_warnings():
            # Embedded C++ is full of backslashes that Python would warn of on our terminal.
            warnings.simplefilter("ignore")
            return ast.parse(source)
    except (RecursionError, MemoryError) as error:
        raise SyntaxError("the code is nested too deeply") from error
    except ValueError as error:  # NUL bytes, lone surrogates
        raise SyntaxError(str(error)) from error


def try_parse(source: str) -> ast.Module | None:
    try:
        return parse(source)
    except SyntaxError:
        return None


def last_name(node: ast.AST) -> str:
    """`jit` for `jit`, `triton.jit` and `triton.jit(...)`; empty for anything else."""
    if isinstance(node, ast.Call):
        node = node.func
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""
