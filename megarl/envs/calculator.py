"""Maths with a calculator. Use it with `reward.fn=math`."""

import ast
import operator
from typing import Any

from megarl.envs.tools import ToolEnv

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def calculator(expression: str) -> str:
    """Evaluates arithmetic with + - * / // % ** and parentheses.

    Args:
        expression: For example, (16 - 3) * 2.5
    """
    return f"{_evaluate(ast.parse(str(expression).replace('^', '**').strip(), mode='eval').body):.15g}"


def _evaluate(node: ast.expr) -> Any:
    """Computes in floats, so that a tower of powers overflows instead of running for ever."""
    match node:
        case ast.Constant(int() | float() as value):
            return float(value)
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate(operand))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate(left), _evaluate(right))
    raise ValueError(f"{ast.unparse(node)} is not arithmetic")


class CalculatorEnv(ToolEnv):
    """A `ToolEnv` whose only tool is the calculator."""

    def __init__(self) -> None:
        super().__init__([calculator])
