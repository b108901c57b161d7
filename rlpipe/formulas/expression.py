"""Arithmetic over a table's columns. The syntax tree is walked here, and nothing is evaluated."""

import ast
import functools
import keyword
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from rlpipe.config.data import DataSettings
from rlpipe.data.arrays import LOST, Array, Flags
from rlpipe.errors import InputError
from rlpipe.text import folded

LONGEST = 2000
SHIFTS = {"next": 1, "prev": -1, "last": -1}
OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.Mod: "remainder",
    ast.Pow: "pow",
    ast.USub: "negative",
    ast.UAdd: "positive",
    ast.Not: "logical_not",
    ast.And: "logical_and",
    ast.Or: "logical_or",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
}
FUNCTIONS: dict[str, tuple[str, int]] = {
    **{name: (name, 1) for name in ("abs", "sqrt", "exp", "log", "sign", "tanh", "sin", "cos")},
    "atan2": ("atan2", 2),
    "min": ("minimum", 2),
    "max": ("maximum", 2),
    "clip": ("clip", 3),
    "where": ("where", 3),
}
"""What each is called in NumPy and torch, and how many arguments it takes."""

Functions = Mapping[str, Callable[..., Any]]


def functions_of(library: ModuleType, as_float: Callable[[Any], Any]) -> Functions:
    """NumPy's or torch's. `as_float` makes an array of floats from a number or from any array."""
    names = [*OPERATORS.values(), *(name for name, _ in FUNCTIONS.values())]
    return {name: getattr(library, name) for name in names} | {
        "as_float": as_float,
        "equal": operator.eq,  # torch.equal compares whole tensors.
        "where": lambda test, yes, no: library.where(test != 0, yes, no),
    }


NUMPY = functions_of(np, lambda values: np.asarray(values, float))


class Variable(NamedTuple):
    column: str
    entry: int | None
    """Which value of a list."""
    text: str | None = None
    """With it, the variable is 1 where the column holds this text, and 0 elsewhere."""

    @property
    def name(self) -> str:
        return self.column if self.entry is None else f"{self.column}[{self.entry}]"


Lookup = Callable[[Variable, int], Any]
"""A variable's values this many rows later: 1 under `next`, and -1 under `prev`."""
Term = Callable[[Lookup, Functions], Any]


class Expression:
    def __init__(self, text: str, setting: str, compares_text: bool = False) -> None:
        self.text, self.setting, self._compares_text = text, setting, compares_text
        self.reads: list[tuple[Variable, int]] = []
        """Each variable and shift that it looks up."""
        self._quoted: dict[str, str] = {}
        if len(text) > LONGEST:
            raise self._refusal(f"it is longer than {LONGEST:,} characters")
        source = " ".join(re.sub(r"`([^`]+)`", self._stand_in, text).split())
        try:
            self._tree = ast.parse(source, mode="eval").body
            self._term = self._compile(self._tree, 0)
        except (SyntaxError, ValueError, OverflowError) as error:
            raise self._refusal(f"it cannot be read ({getattr(error, 'msg', error)})") from None
        except (RecursionError, MemoryError):
            raise self._refusal("it is nested too deeply") from None
        self.variables = list(dict.fromkeys(variable for variable, _ in self.reads))

    def value(self, lookup: Lookup, functions: Functions = NUMPY) -> Any:
        """An array of floats, which has no dimensions if the expression names no column."""
        return self._term(lookup, functions)

    def terms(self) -> list["Expression"]:
        """The parts that add up to it, each with its sign."""
        return [Expression(self._written(node), self.setting) for node in _summands(self._tree)]

    def conditions(self) -> list["Expression"]:
        """The parts that `and` joins."""
        parts = map(self._written, _conjuncts(self._tree))
        return [Expression(text, self.setting, self._compares_text) for text in parts]

    def _written(self, node: ast.expr) -> str:
        return re.sub(r"_quoted_\d+", lambda m: f"`{self._quoted.get(m[0])}`", ast.unparse(node))

    def _stand_in(self, match: re.Match[str]) -> str:
        name = f"_quoted_{len(self._quoted)}"
        self._quoted[name] = match[1]
        return f" {name} "

    def _refusal(self, why: str) -> InputError:
        return InputError(
            f"{self.setting}: {why}. It may hold numbers, columns (in `backticks` if the name has "
            f"spaces or signs), + - * / % **, comparisons, in, and, or, not, and the functions "
            f"{', '.join([*SHIFTS, *FUNCTIONS])}."
        )

    def _compile(self, node: ast.expr, shift: int) -> Term:
        def compiled(*nodes: ast.expr) -> list[Term]:
            return [self._compile(each, shift) for each in nodes]

        match node:
            case ast.Constant(value=int() | float() as value):
                return _constant(float(value))
            case ast.Name(id="pi"):
                return _constant(math.pi)
            case ast.Name() | ast.Attribute() | ast.Constant(value=str()):
                return self._variable(Variable(self._name(node), None), shift)
            case ast.Subscript(value=column, slice=ast.Constant(value=int() as entry)):
                return self._variable(Variable(self._name(column), entry), shift)
            case ast.UnaryOp(op=op, operand=operand) if type(op) in OPERATORS:
                return _applied(OPERATORS[type(op)], compiled(operand))
            case ast.BinOp(op=op, left=left, right=right) if type(op) in OPERATORS:
                return _applied(OPERATORS[type(op)], compiled(left, right))
            case ast.BoolOp(op=op, values=values):
                return _folded(OPERATORS[type(op)], compiled(*values))
            case ast.Compare(
                ops=[ast.In() | ast.NotIn() as op],
                comparators=[ast.Tuple(elts=among) | ast.List(elts=among) | ast.Set(elts=among)],
            ) if among:
                equal = [ast.Compare(node.left, [ast.Eq()], [each]) for each in among]
                found = _folded("logical_or", compiled(*equal))
                return found if isinstance(op, ast.In) else _applied("logical_not", [found])
            case ast.Compare(
                ops=[ast.Eq() | ast.NotEq() as op], left=left, comparators=[right]
            ) if self._compares_text and (test := self._text_test(left, right, shift)):
                return test if isinstance(op, ast.Eq) else _applied("logical_not", [test])
            case ast.Compare(ops=ops) if all(type(op) in OPERATORS for op in ops):
                pairs = zip(ops, pairwise(compiled(node.left, *node.comparators)), strict=True)
                return _folded("logical_and", [_applied(OPERATORS[type(o)], p) for o, p in pairs])
            case ast.IfExp():
                return _applied("where", compiled(node.test, node.body, node.orelse))
            case ast.Call(func=ast.Name(id=name), args=[inner], keywords=[]) if name in SHIFTS:
                return self._compile(inner, shift + SHIFTS[name])
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in FUNCTIONS:
                function, arity = FUNCTIONS[name]
                if name in ("min", "max") and len(arguments) > 2:
                    return _folded(function, compiled(*arguments))
                if len(arguments) != arity:
                    raise self._refusal(f"{name} takes {arity} arguments, not {len(arguments)}")
                return _applied(function, compiled(*arguments))
        raise self._refusal(f"{self._written(node)!r} is not allowed")

    def _text_test(self, left: ast.expr, right: ast.expr, shift: int) -> Term | None:
        """Whether a column holds a text, if that is what the two sides are."""
        for column, other in ((left, right), (right, left)):
            match column, other:
                case ast.Call(func=ast.Name(id=name), args=[inner]), _ if name in SHIFTS:
                    return self._text_test(inner, other, shift + SHIFTS[name])
                case ast.Name() | ast.Attribute() | ast.Constant(value=str()), ast.Constant(
                    value=str() as text
                ):
                    return self._variable(Variable(self._name(column), None, folded(text)), shift)
        return None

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
        if (variable, shift) not in self.reads:
            self.reads.append((variable, shift))
        return lambda lookup, _: lookup(variable, shift)

    def evaluate(self, columns: Mapping[Variable, Array], last: Flags) -> tuple[Array, Flags]:
        """Each row's value, and whether its episode has the neighbouring rows that it needs."""
        episode: Array = np.cumsum(last) - last
        complete = np.ones(len(last), bool)
        spoilt, lost = np.zeros((2, len(last)), bool)
        for shift in {shift for _, shift in self.reads}:
            rows = np.arange(len(last)) + shift
            complete &= (rows >= 0) & (rows < len(last)) & (np.roll(episode, -shift) == episode)

        def lookup(variable: Variable, shift: int) -> Array:
            values = np.roll(columns[variable], -shift)
            # A comparison would turn a missing value into a plain false.
            np.logical_or(spoilt, ~(values < np.inf), out=spoilt)
            np.logical_or(lost, values == LOST, out=lost)
            return values

        with np.errstate(all="ignore"):
            values = self.value(lookup)
        return np.where(lost, LOST, np.where(spoilt | (values == LOST), np.nan, values)), complete

    def holds(self, columns: Mapping[Variable, Array], last: Flags) -> Flags:
        """Where it is true. It is not where a value or a neighbouring row is missing."""
        values, complete = self.evaluate(columns, last)
        return np.asarray(complete & np.isfinite(values) & (values != 0))


def _constant(number: float) -> Term:
    return lambda _, functions: functions["as_float"](number)


def _applied(name: str, terms: Sequence[Term]) -> Term:
    return lambda lookup, functions: functions["as_float"](
        functions[name](*(term(lookup, functions) for term in terms))
    )


def _folded(name: str, terms: list[Term]) -> Term:
    return lambda lookup, functions: functions["as_float"](
        functools.reduce(functions[name], (term(lookup, functions) for term in terms))
    )


def _summands(node: ast.expr) -> list[ast.expr]:
    match node:
        case ast.BinOp(op=ast.Add(), left=left, right=right):
            return _summands(left) + _summands(right)
        case ast.BinOp(op=ast.Sub(), left=left, right=right):
            return _summands(left) + list(map(_negated, _summands(right)))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return list(map(_negated, _summands(operand)))
    return [node]


def _negated(node: ast.expr) -> ast.expr:
    match node:
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return operand
        case ast.BinOp(op=ast.Mult() | ast.Div() as op, left=left, right=right):
            return ast.BinOp(_negated(left), op, right)
    return ast.UnaryOp(ast.USub(), node)


def _conjuncts(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And):
        return [part for value in node.values for part in _conjuncts(value)]
    return [node]


def quoted(column: str) -> str:
    """As an expression spells it."""
    bare = column.isidentifier() and column.isascii() and not keyword.iskeyword(column)
    return column if bare and column != "pi" else f"`{column}`"


def expressions_of(data: DataSettings) -> dict[str, Expression]:
    texts = {"reward": data.reward, "terminal": data.terminal, "keep": data.keep}
    return {name: _parsed(name, text) for name, text in texts.items() if text}


@functools.lru_cache(maxsize=16)  # Each file of a folder asks again.
def _parsed(name: str, text: str) -> Expression:
    return Expression(text, f"data.{name}", compares_text=name == "keep")


def conditions_of(data: DataSettings | None) -> list[Expression]:
    """The parts of `data.keep`."""
    return _parsed("keep", data.keep).conditions() if data and data.keep else []


def columns_read(data: DataSettings) -> list[str]:
    """The columns that the expressions name, as they spell them."""
    return list(dict.fromkeys(each.name for each in variables_of(expressions_of(data))))


def variables_of(expressions: Mapping[str, Expression]) -> list[Variable]:
    """In the order of a record's `extra` field."""
    return list(dict.fromkeys(each for e in expressions.values() for each in e.variables))
