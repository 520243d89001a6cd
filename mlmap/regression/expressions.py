"""Evaluate the Python-like parts of a formula, such as ``log(x + 1)``, without running code.

Only the syntax and the functions listed here exist. Each works on one row at a time or stores
what it learnt from the training rows, so a prediction never depends on its neighbours.
"""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mlmap.errors import listing

QUOTED = re.compile(r"""'[^']*'|"[^"]*"|`([^`]*)`""")  # a name in backticks, outside any string
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: np.true_divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.float_power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_LOGIC: dict[type, Callable[..., Any]] = {
    ast.BitAnd: np.logical_and,
    ast.BitOr: np.logical_or,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
    ast.Invert: np.logical_not,
    ast.Not: np.logical_not,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: np.isin,
    ast.NotIn: lambda values, options: ~np.isin(values, options),
}
_NUMPY = {
    name: getattr(np, name)
    for name in """abs arccos arccosh arcsin arcsinh arctan arctan2 arctanh cbrt ceil clip cos cosh
    deg2rad exp exp2 expm1 floor hypot log log10 log1p log2 maximum minimum power reciprocal round
    sign sin sinh sqrt square tan tanh where""".split()  # noqa: SIM905
}
_STATEFUL = ("bs", "cc", "center", "cr", "cs", "poly", "scale", "standardize")
_CONTRASTS = ("Treatment", "Sum", "Helmert", "Diff", "Poly")
_CONTR = ("treatment", "SAS", "sum", "helmert", "diff", "poly", "custom")


class Marked(NamedTuple):
    """What ``C(...)`` returns: values to be treated as levels."""

    values: Any
    contrasts: Any = None
    levels: Any = None


@cache
def _functions() -> dict[str, Any]:
    from formulaic.transforms import TRANSFORMS

    return {
        **{prefix + name: f for name, f in _NUMPY.items() for prefix in ("", "np.", "numpy.")},
        **{name: TRANSFORMS[name] for name in _STATEFUL + _CONTRASTS},
        **{f"contr.{name}": getattr(TRANSFORMS["contr"], name) for name in _CONTR},
        "C": Marked,
        "I": lambda value: value,
    }


class Expression:
    """One factor of a formula: a column's name or, if `is_code`, an expression."""

    def __init__(self, text: str, is_code: bool) -> None:
        self.text, self.is_code = text, is_code
        self._quoted: dict[str, str] = {}
        self.variables: list[str] = []
        self.learns = False  # whether it needs all the training rows at once

        def alias(match: re.Match[str]) -> str:
            if match[1] is None:
                return match[0]
            self._quoted[f"_quoted_{len(self._quoted)}"] = match[1]
            return next(reversed(self._quoted))

        if is_code:
            self.tree = ast.parse(QUOTED.sub(alias, text), mode="eval").body
        else:
            self.tree, self._quoted = ast.Name("_quoted"), {"_quoted": text}
        self._check(self.tree)

    def _column(self, node: ast.AST) -> str | None:
        """Return the name of the column that `node` stands for, if it is one."""
        if isinstance(node, ast.Call) and _dotted(node.func) == "Q" and len(node.args) == 1:
            return str(getattr(node.args[0], "value", ""))
        name = _dotted(node)
        is_value = name in ("np.pi", "np.e", *_CONTRASTS) or (name or "").startswith("contr.")
        return None if name is None or is_value else self._quoted.get(name, name)

    def _check(self, node: ast.AST) -> None:
        if (name := self._column(node)) is not None:
            self.variables += [name] * (name not in self.variables)
            return
        children = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        operators = [getattr(node, "op", None), *getattr(node, "ops", [])]
        if isinstance(node, ast.Call):
            allowed = _dotted(node.func) in _functions() and all(
                k.arg and k.arg[0] != "_" and k.arg != "out" for k in node.keywords
            )
            self.learns |= _dotted(node.func) in _STATEFUL
            children = [*node.args, *(keyword.value for keyword in node.keywords)]
        elif any(operators):
            allowed = all(type(op) in _OPERATORS or type(op) in _LOGIC for op in operators if op)
        elif _dotted(node):
            allowed, children = _dotted(node) in ("np.pi", "np.e", *_functions()), []
        else:
            allowed = isinstance(node, ast.Constant | ast.List | ast.Tuple)
        if not allowed:
            raise ValueError(
                f"The formula term {self.text} uses {ast.unparse(node)}, which is not supported. A "
                "term may hold arithmetic (** for powers), comparisons, elementwise functions such "
                f"as log and sqrt, C, I, and {listing(_STATEFUL)}, which remember their training "
                "values. For anything else add a column to the data; for an offset, pass offset=."
            )
        for child in children:
            self._check(child)

    def __call__(self, columns: Mapping[str, Any], state: dict[str, Any]) -> Any:
        """Evaluate on `columns`. Stateful transforms fill `state` the first time, then read it."""
        if not self.is_code:
            return columns[self.text]
        try:
            with np.errstate(all="ignore"):
                return self._evaluate(self.tree, columns, state)
        except (TypeError, ValueError, KeyError, IndexError) as error:
            raise ValueError(
                f"The formula term {self.text} could not be evaluated: {error}"
            ) from error

    def _evaluate(self, node: Any, columns: Mapping[str, Any], state: dict[str, Any]) -> Any:
        def value(child: Any) -> Any:
            return self._evaluate(child, columns, state)

        if (name := self._column(node)) is not None:
            return columns[name]
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.List | ast.Tuple):
            return [value(item) for item in node.elts]
        if isinstance(node, ast.Call):
            name = str(_dotted(node.func))
            function, args = _functions()[name], [value(arg) for arg in node.args]
            keywords = {str(keyword.arg): value(keyword.value) for keyword in node.keywords}
            if name in _STATEFUL:
                keywords["_state"] = state.setdefault(ast.unparse(node), {})
            if (
                isinstance(function, np.ufunc) and len(args) != function.nin
            ):  # more would be written to
                raise TypeError(f"{name} takes {function.nin} argument(s).")
            if name in _STATEFUL or (function in _NUMPY.values() and function is not np.where):
                args = [
                    _number(arg) if isinstance(arg, np.ndarray | pd.Categorical) else arg
                    for arg in args
                ]
            return function(*args, **keywords)
        if isinstance(node, ast.Compare):
            sides = [_plain(value(side)) for side in (node.left, *node.comparators)]
            return reduce(
                np.logical_and,
                [_LOGIC[type(op)](a, b) for op, a, b in zip(node.ops, sides, sides[1:])],
            )
        if isinstance(node, ast.BoolOp):
            return reduce(_LOGIC[type(node.op)], map(value, node.values))
        if isinstance(node, ast.BinOp | ast.UnaryOp):
            operands = [node.operand] if isinstance(node, ast.UnaryOp) else [node.left, node.right]
            if isinstance(node.op, ast.USub) and isinstance(node.operand, ast.Constant):
                return -value(operands[0])
            return (_OPERATORS | _LOGIC)[type(node.op)](*(_number(value(o)) for o in operands))
        return {"np.pi": np.pi, "np.e": np.e, **_functions()}[str(_dotted(node))]


@lru_cache(maxsize=4096)
def expression(text: str, is_code: bool) -> Expression:
    """Return the checked expression for a factor's text."""
    return Expression(text, is_code)


def _dotted(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute):
        base = _dotted(node.value)
        return base and f"{base}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _plain(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, pd.Categorical) else value


def _number(value: Any) -> Any:
    """Return floats, so that small integers and truth values neither wrap round nor saturate."""
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError("arithmetic needs numbers, and this is text or dates")
    return array.astype(float, copy=False)
