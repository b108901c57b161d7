"""Arithmetic over a table's columns. The syntax tree is walked here, and nothing is evaluated."""

import ast
import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlpipe.data.arrays import Array, Flags
from rlpipe.errors import InputError

LONGEST = 2000
SHIFTS = {"next": 1, "prev": -1, "last": -1}
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Not: np.logical_not,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
FUNCTIONS: dict[str, tuple[Callable[..., Any], int]] = {
    **{name: (getattr(np, name), 1) for name in ("abs", "sqrt", "exp", "log", "sign", "tanh")},
    "sin": (np.sin, 1),
    "cos": (np.cos, 1),
    "atan2": (np.arctan2, 2),
    "min": (np.minimum, 2),
    "max": (np.maximum, 2),
    "clip": (np.clip, 3),
    "where": (np.where, 3),
}


class Variable(NamedTuple):
    column: str
    entry: int | None
    """Which value of a list."""


Lookup = Callable[[Variable, int], Array]
Term = Callable[[Lookup], Any]


class Expression:
    def __init__(self, text: str, setting: str) -> None:
        self.setting = setting
        self.variables: list[Variable] = []
        self._shifts = {0}
        self._quoted: dict[str, str] = {}
        if len(text) > LONGEST:
            raise self._refusal(f"it is longer than {LONGEST:,} characters")
        source = " ".join(re.sub(r"`([^`]+)`", self._stand_in, text).split())
        try:
            self._term = self._compile(ast.parse(source, mode="eval").body, 0)
        except (SyntaxError, ValueError, OverflowError) as error:
            raise self._refusal(f"it cannot be read ({getattr(error, 'msg', error)})") from None
        except (RecursionError, MemoryError):
            raise self._refusal("it is nested too deeply") from None

    def _stand_in(self, match: re.Match[str]) -> str:
        name = f"_quoted_{len(self._quoted)}"
        self._quoted[name] = match[1]
        return f" {name} "

    def _refusal(self, why: str) -> InputError:
        return InputError(
            f"{self.setting}: {why}. It may hold numbers, columns (in `backticks` if the name has "
            f"spaces or signs), + - * / % **, comparisons, and, or, not, and the functions "
            f"{', '.join([*SHIFTS, *FUNCTIONS])}."
        )

    def _compile(self, node: ast.expr, shift: int) -> Term:
        def apply(function: Callable[..., Any], *nodes: ast.expr) -> Term:
            return _applied(function, [self._compile(each, shift) for each in nodes])

        match node:
            case ast.Constant(value=int() | float() as value):
                number = float(value)
                return lambda _: number
            case ast.Name(id="pi"):
                return lambda _: math.pi
            case ast.Name() | ast.Attribute() | ast.Constant(value=str()):
                return self._variable(Variable(self._name(node), None), shift)
            case ast.Subscript(value=column, slice=ast.Constant(value=int() as entry)):
                return self._variable(Variable(self._name(column), entry), shift)
            case ast.UnaryOp(op=op, operand=operand) if type(op) in OPERATORS:
                return apply(OPERATORS[type(op)], operand)
            case ast.BinOp(op=op, left=left, right=right) if type(op) in OPERATORS:
                return apply(OPERATORS[type(op)], left, right)
            case ast.BoolOp(op=op, values=values):
                return apply(_folded(OPERATORS[type(op)]), *values)
            case ast.Compare(ops=ops) if all(type(op) in OPERATORS for op in ops):
                sides = [self._compile(side, shift) for side in (node.left, *node.comparators)]
                tests = [
                    _applied(OPERATORS[type(op)], sides[n : n + 2]) for n, op in enumerate(ops)
                ]
                return _applied(_folded(np.logical_and), tests)
            case ast.IfExp():
                return apply(np.where, node.test, node.body, node.orelse)
            case ast.Call(func=ast.Name(id=name), args=[inner], keywords=[]) if name in SHIFTS:
                return self._compile(inner, shift + SHIFTS[name])
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in FUNCTIONS:
                function, arity = FUNCTIONS[name]
                if name in ("min", "max") and len(arguments) > 2:
                    return apply(_folded(function), *arguments)
                if len(arguments) != arity:
                    raise self._refusal(f"{name} takes {arity} arguments, not {len(arguments)}")
                return apply(function, *arguments)
        shown = re.sub(r"_quoted_\d+", lambda m: f"`{self._quoted.get(m[0])}`", ast.unparse(node))
        raise self._refusal(f"{shown!r} is not allowed")

    def _name(self, node: ast.expr) -> str:
        match node:
            case ast.Name(id=name):
                return self._quoted.get(name, name)
            case ast.Constant(value=str() as name):
                return name
            case ast.Attribute(value=inner, attr=key):
                return f"{self._name(inner)}.{key}"
        raise self._refusal(f"{ast.unparse(node)!r} is not a column")

    def _variable(self, variable: Variable, shift: int) -> Term:
        if variable not in self.variables:
            self.variables.append(variable)
        self._shifts.add(shift)
        return lambda lookup: lookup(variable, shift)

    def evaluate(self, columns: Mapping[Variable, Array], last: Flags) -> tuple[Array, Flags]:
        """Each row's value, and whether its episode has the neighbouring rows that it needs."""
        episode: Array = np.cumsum(last) - last
        complete, spoilt = np.ones(len(last), bool), np.zeros(len(last), bool)
        for shift in self._shifts:
            rows = np.arange(len(last)) + shift
            complete &= (rows >= 0) & (rows < len(last)) & (np.roll(episode, -shift) == episode)

        def lookup(variable: Variable, shift: int) -> Array:
            values = np.roll(columns[variable], -shift)
            # A comparison would turn a missing value into a plain false.
            np.logical_or(spoilt, ~np.isfinite(values), out=spoilt)
            return values

        with np.errstate(all="ignore"):
            values = self._term(lookup)
        return np.where(spoilt, np.nan, values), complete


def _applied(function: Callable[..., Any], terms: list[Term]) -> Term:
    return lambda lookup: np.asarray(function(*(term(lookup) for term in terms)), float)


def _folded(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: functools.reduce(function, values)


def expressions_of(reward: str | None, terminal: str | None) -> dict[str, Expression]:
    texts = {"reward": reward, "terminal": terminal}
    return {name: Expression(text, f"data.{name}") for name, text in texts.items() if text}


def variables_of(expressions: Mapping[str, Expression]) -> list[Variable]:
    """In the order of a record's `extra` field."""
    return list(dict.fromkeys(each for e in expressions.values() for each in e.variables))
