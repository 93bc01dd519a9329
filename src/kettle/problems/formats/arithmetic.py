"""The formulas in problem files, such as `2 * heads // groups`, worked out without running them."""

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Any

from kettle.common.syntax import parse

_LARGEST = 2**80
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def calculate(formula: str, values: Mapping[str, object]) -> float:
    """Raises a `ValueError` that quotes the formula, whatever is wrong with it."""
    try:
        match parse(formula.strip()).body:
            case [ast.Expr(expression)]:
                return _value(expression, values)
        raise ValueError("it is not one expression")
    except (SyntaxError, ValueError, ArithmeticError, RecursionError) as error:
        cause = error.msg if isinstance(error, SyntaxError) else error
        raise ValueError(f"{formula[:80]!r} cannot be worked out: {cause}") from None


def _value(node: ast.expr, values: Mapping[str, object]) -> float:
    value: object
    match node:
        case ast.Constant(value):
            pass
        case ast.Name(name):
            if name not in values:
                raise ValueError(f"{name} has no value")
            value = values[name]
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_value(operand, values))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            first, second = _value(left, values), _value(right, values)
            if isinstance(op, ast.Pow) and abs(first) > 1 and second > _LARGEST.bit_length():
                raise ValueError("it is too large")
            value = _OPERATORS[type(op)](first, second)
        case _:
            raise ValueError("only numbers, names, brackets and + - * / // % ** are allowed")
    if not isinstance(value, int | float):
        raise ValueError(f"{value!r:.40} is not a real number")
    if not abs(value) <= _LARGEST:
        raise ValueError("it is too large")
    return value
