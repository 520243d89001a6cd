"""Read a formula's terms with formulaic, and ask it which factors lose a level."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import pandas as pd

from mlmap.errors import warn
from mlmap.regression.expressions import QUOTED

type FactorKey = tuple[str, bool]  # a factor's text, and whether it is an expression or just a name
type Term = tuple[FactorKey, ...]  # the intercept is the empty term
type Coding = tuple[tuple[FactorKey, bool], ...]  # factors, and whether each drops a level

_MARK = "quoted_"
_ALL_OTHERS = re.compile(r"(?<![\w.`])\.(?![\w.`])")


class Parsed(NamedTuple):
    """A formula's response, if it has one, and its terms."""

    response: FactorKey | None
    terms: tuple[Term, ...]
    collapsed: tuple[str, ...]  # factors raised to a power, which formula algebra ignores


def parse(formula: Any, columns: Any, argument: str = "formula") -> Parsed:
    """Parse `formula`, in which a dot stands for the rest of `columns`."""
    if not isinstance(formula, str):
        raise TypeError(f"{argument} must be text, such as 'y ~ x', not {type(formula).__name__}.")
    available = tuple(map(str, columns)) if _ALL_OTHERS.search(formula) else ()
    try:
        parsed = _parse(formula, available)
    except Exception as error:  # formulaic's own errors, and Python's for an expression
        reason = re.sub(r"\x1b\[[\d;]*m", "", str(error)).splitlines()[0]
        raise ValueError(
            f"{argument} {formula!r} cannot be read: {reason} "
            "Put backticks around a name that holds spaces or symbols: `unit price`."
        ) from error
    for name in parsed.collapsed:
        warn(
            f"In a formula, a power of {name} means just {name}. For its square write I({name}**2)."
        )
    return parsed


@lru_cache(maxsize=256)
def _parse(formula: str, available: tuple[str, ...]) -> Parsed:
    from formulaic import Formula, SimpleFormula
    from formulaic.parser.algos.tokenize import tokenize

    # Formulaic mistakes a quoted name such as `class` or `log` for code, so it never sees one.
    aliases: dict[str, str] = {}

    def hide(name: str) -> str:
        return aliases.setdefault(name, f"_{len(aliases)}_{_MARK}")

    def alias(match: re.Match[str]) -> str:
        return match[0] if match[1] is None else hide(match[1])

    formula = QUOTED.sub(alias, formula)
    others = [aliases.get(name, name) for name in available]
    names = {hidden: name for name, hidden in aliases.items()}
    parsed: Any = Formula(formula, _context={"__formulaic_variables_available__": others})
    left, right = (None, parsed) if isinstance(parsed, SimpleFormula) else (parsed.lhs, parsed.rhs)
    if not isinstance(right, SimpleFormula) or not isinstance(left, SimpleFormula | None):
        raise ValueError("It has several parts. Give further predictors in formulas=.")
    responses = [_term(term, names) for term in left or ()]
    if len(responses) > 1 or any(len(term) != 1 for term in responses):
        raise ValueError("It needs one response on the left of ~.")
    tokens = [token.token for token in tokenize(formula)]
    collapsed = [names.get(a, a) for a, b in pairwise(tokens) if b in ("**", "^") and a != ")"]
    terms = tuple(_term(term, names) for term in right)
    return Parsed(responses[0][0] if responses else None, terms, tuple(collapsed))


def _term(term: Any, names: dict[str, str]) -> Term:
    factors = []
    for factor in term.factors:
        text, method = factor.expr, factor.eval_method.value
        if method == "python":
            factors.append((re.sub(rf"_\d+_{_MARK}", lambda m: f"`{names[m[0]]}`", text), True))
        elif method == "lookup":
            factors.append((names.get(text, text), False))
        elif text != "1":
            raise ValueError(f"It has the constant {text}. To scale a column, write I(2 * x).")
    return tuple(factors)


@lru_cache(maxsize=256)
def codings(terms: tuple[Term, ...], spanning: frozenset[FactorKey]) -> list[list[Coding]]:
    """Return for each term the products of factors that code it without repeating a column.

    The `spanning` factors are those, like categories, whose columns add up to a constant.
    """
    if not any(len(term) > 1 and spanning.intersection(term) for term in terms):
        return _main_effects(terms, spanning)
    from formulaic import Formula

    # The answer depends only on the kinds of factor, so two rows of stand-ins are enough.
    keys = list(dict.fromkeys(key for term in terms for key in term))
    names = {key: f"f{i}" for i, key in enumerate(keys)}
    frame = pd.DataFrame(
        {names[k]: pd.Categorical([0, 1]) if k in spanning else [0.0, 1.0] for k in keys}
    )
    texts = [":".join(names[key] for key in term) or "1" for term in terms]
    spec: Any = Formula(texts, _ordering="none").get_model_matrix(frame, output="numpy").model_spec
    return [
        [
            tuple((keys[int(f.factor.expr[1:])], f.reduced) for f in scoped.factors)
            for scoped in row.scoped_terms
        ]
        for row in spec.structure
    ]


def _main_effects(terms: Sequence[Term], spanning: frozenset[FactorKey]) -> list[list[Coding]]:
    coded, has_constant = [], () in terms
    for term in terms:
        coded.append([tuple((key, key in spanning and has_constant) for key in term)])
        has_constant = has_constant or bool(spanning.intersection(term))
    return coded
